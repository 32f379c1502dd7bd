"""The callbacks of real runs, captured so that replaying them leaves the graph's own cost out."""

import base64
import random
import time

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from tests.support.agents import QUESTION, agent_with, prose

_CALLBACKS = [
    f"on_{step}_{moment}"
    for step in ("chain", "llm", "tool", "retriever")
    for moment in ("start", "end", "error")
] + ["on_chat_model_start"]
_PAUSES = ("on_chat_model_start", "on_tool_start")


def _foreign(length, seed):
    alphabet = [chr(code) for code in (*range(0x4E00, 0x5200), *range(0x430, 0x450), 0x1F600, 32)]
    return "".join(random.Random(seed).choices(alphabet, k=length // 3))


def _image(seed):
    data = base64.b64encode(random.Random(seed).randbytes(300_000)).decode()
    return [{"type": "image", "base64": data, "mime_type": "image/png"}]


class _Hundred(BaseRetriever):
    def _get_relevant_documents(self, query, **options):
        return [
            Document(
                prose(1000, f"{query}{n}"), metadata={"source": f"{n}.pdf", "score": 1 / (n + 1)}
            )
            for n in range(100)
        ]


# The number of tool rounds, the tool's result for a seed, and metadata for every step.
WORKLOADS = {
    "short": (2, lambda seed: prose(600, seed), {}),
    "long": (20, lambda seed: prose(4000, seed), {}),
    "long, 40 kB results": (20, lambda seed: prose(40_000, seed), {}),
    "non-English": (20, lambda seed: _foreign(4000, seed), {}),
    "images": (3, _image, {}),
    "100 documents": (2, lambda seed: _Hundred().invoke(seed)[0].page_content, {}),
    "NaN in every step": (20, lambda seed: prose(4000, seed), {"score": float("nan")}),
    "integer keys": (20, lambda seed: prose(4000, seed), {"weights": {1: "a", 2: "b"}}),
    "1,000 steps": (250, lambda seed: prose(600, seed), {}),
}


class _Capture(BaseCallbackHandler):
    def __init__(self):
        self.calls = []


def _capturing(name):
    return lambda self, *arguments, **options: self.calls.append((name, arguments, options))


for _name in _CALLBACKS:
    setattr(_Capture, _name, _capturing(_name))


def capture(workload, runs):
    """Every run has its own ids and its own text."""
    rounds, result, metadata = WORKLOADS[workload]
    captured = []
    agent = agent_with(lambda key: result(f"{len(captured)}{key}"), rounds)
    for _ in range(runs):
        handler = _Capture()
        agent.invoke(
            QUESTION, {"callbacks": [handler], "metadata": metadata, "recursion_limit": 9999}
        )
        captured.append(handler.calls)
    return captured


def replay(calls, handler, pause=None):
    """Returns the seconds spent inside callbacks. `pause` runs where a real agent would wait."""
    inside = 0
    for name, arguments, options in calls:
        callback = getattr(handler, name)
        started = time.perf_counter()
        callback(*arguments, **options)
        inside += time.perf_counter() - started
        if pause and name in _PAUSES:
            pause()
    return inside
