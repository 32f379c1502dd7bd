"""Real `create_agent` agents with an instant model. The peers' benchmarks import this too."""

import random
from functools import cache
from pydoc_data.topics import topics

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

QUESTION = {"messages": [("user", "Triage claim 4471: water damage, kitchen.")]}


class Scripted(BaseChatModel):
    """Calls `tool` for `rounds` turns, `parallel` times in each, then answers."""

    rounds: int = 1
    parallel: int = 1
    tool: str = "lookup"

    @property
    def _llm_type(self):
        return "scripted"

    @property
    def _identifying_params(self):
        return {"model": "scripted"}

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        turn = sum(message.type == "ai" for message in messages)
        calls = [
            {"name": self.tool, "args": {"key": f"k{turn}-{n}"}, "id": f"call_{turn}_{n}"}
            for n in range(self.parallel if turn < self.rounds else 0)
        ]
        reply = AIMessage(
            "" if calls else "Approved.",
            tool_calls=calls,
            response_metadata={"model_name": "scripted-1", "finish_reason": "stop"},
            usage_metadata={"input_tokens": 120, "output_tokens": 9, "total_tokens": 129},
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return self._generate(messages)


@cache
def _paragraphs():
    found = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    return sorted(each for each in found if len(each) > 150 and each.isascii())


def prose(length, seed):
    """Varied English: paragraphs of Python's own reference manual, shuffled."""
    paragraphs = random.Random(seed).sample(_paragraphs(), min(length // 150 + 1, 500))
    return "\n".join(paragraphs)[:length]


def agent_with(result=lambda key: "found", rounds=1, parallel=1, artifact=False, **options):
    """An agent whose one tool, `lookup`, returns `result(key)`."""

    def lookup(key: str):
        """Looks a key up."""
        return result(key)

    shape = "content_and_artifact" if artifact else "content"
    tool = StructuredTool.from_function(lookup, response_format=shape)
    return create_agent(Scripted(rounds=rounds, parallel=parallel), [tool], **options)
