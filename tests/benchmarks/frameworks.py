"""The CPU that the two framework packages add to a real run with an instant model."""

import asyncio
import statistics
import time

from tests.benchmarks.harness import OURS, measure, table
from tests.benchmarks.subject import new_anchorer, sdk
from tests.benchmarks.workloads import WORKLOADS

PROMPT = "Triage claim 4471: water damage, kitchen."
RUNS = {"short": 15, "long": 1}

# Each of these returns what makes one run, which calls `lookup` for `rounds` turns.


def _agents_sdk(lookup, rounds):
    import agents
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

    class Scripted(agents.Model):
        model, stream_response = "scripted", None

        async def get_response(self, system_instructions, input, *arguments, **options):
            turn = len(input) // 2
            if turn < rounds:
                call = {"name": "lookup", "arguments": '{"key": "k"}', "call_id": f"call_{turn}"}
                reply = ResponseFunctionToolCall(type="function_call", **call)
            else:
                text = [{"type": "output_text", "text": "Approved.", "annotations": []}]
                reply = ResponseOutputMessage(
                    id="m", type="message", role="assistant", status="completed", content=text
                )
            return agents.ModelResponse([reply], agents.Usage(1, 120, output_tokens=9), None)

    agents.set_tracing_disabled(True)
    agent = agents.Agent("clerk", model=Scripted(), tools=[agents.function_tool(lookup)])
    return lambda: agents.Runner.run(agent, PROMPT, max_turns=rounds + 1)


def _pydantic_ai(lookup, rounds):
    import pydantic_ai as ai
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages, info):
        call = ai.ToolCallPart("lookup", '{"key": "k"}')
        part = call if len(messages) // 2 < rounds else ai.TextPart("Approved.")
        return ai.ModelResponse([part], usage=ai.RequestUsage(input_tokens=120, output_tokens=9))

    agent = ai.Agent(FunctionModel(reply), name="clerk", tools=[lookup])
    return lambda: agent.run(PROMPT, usage_limits=ai.UsageLimits(request_limit=None))


FRAMEWORKS = {"OpenAI Agents SDK": _agents_sdk, "Pydantic AI": _pydantic_ai}


def added(framework, store, turns=9):
    """For each workload, milliseconds of CPU for a bare run and what recording adds to it."""
    figures = {}
    with new_anchorer(store) as anchorer:
        for workload, runs in RUNS.items():
            rounds, result, _ = WORKLOADS[workload]
            pairs = asyncio.run(_take_turns(framework, anchorer, rounds, result, runs, turns))
            figures[f"{workload} bare"] = statistics.median(bare for bare, _ in pairs)
            figures[f"{workload} added"] = statistics.median(ours - bare for bare, ours in pairs)
    assert sdk.verify(store, anchorer.public_key).runs == (turns + 1) * sum(RUNS.values())
    return figures


async def _take_turns(framework, anchorer, rounds, result, runs, turns):
    """Milliseconds for a bare and a recorded run, in each turn but the first, which warms up."""
    texts, unused = [result(seed) for seed in range(runs * rounds)], []

    async def lookup(key: str) -> str:
        """Looks a key up."""
        return unused.pop()

    async def milliseconds():
        unused[:], started = texts, time.process_time()
        for _ in range(runs):
            await run()
        anchorer.flush()
        assert not unused
        return 1000 * (time.process_time() - started) / runs

    run, pairs = FRAMEWORKS[framework](lookup, rounds), []
    for _ in range(turns + 1):
        bare = await milliseconds()
        async with sdk.recording(anchorer):
            pairs.append((bare, await milliseconds()))
    return pairs[1:]


def _rows():
    for framework in FRAMEWORKS:
        figures = measure(OURS, "frameworks.added", repeats=1, framework=framework)
        for workload in RUNS:
            bare, more = figures[f"{workload} bare"], figures[f"{workload} added"]
            yield f"{framework}, {workload}", bare, more, f"{more / bare:.0%}"


def frameworks():
    header = ("", "bare run", "added", "added / bare")
    table("CPU added to a run of another framework, ms", header, _rows())
