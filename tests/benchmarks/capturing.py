"""What capturing costs: a `step`, a shared handler's memory, and a large table on the loop."""

import asyncio
import gc
import statistics
import time
from typing import Any, TypedDict
from uuid import uuid4

import numpy
import pandas
import psutil
from langgraph.graph import START, StateGraph

from sanning_anchor import AnchorCallbackHandler, recording, step
from tests.benchmarks.harness import OURS, measure, table, times
from tests.benchmarks.subject import new_anchorer
from tests.support.agents import prose

_TOOLS_IN_A_RUN = 10


def _by_callbacks(handler, value, metadata=None, tools=_TOOLS_IN_A_RUN):
    """What LangChain tells a handler, without LangChain's own cost. It makes the ids, too."""
    root = uuid4()
    handler.on_chain_start(None, value, run_id=root, tags=[], metadata=metadata, name="run")
    for _ in range(tools):
        ids = {"run_id": uuid4(), "parent_run_id": root, "tags": []}
        handler.on_tool_start({"name": "lookup"}, "", inputs=value, tool_call_id="c", **ids)
        handler.on_tool_end(value, **ids)
    handler.on_chain_end(value, run_id=root, tags=[])


def _by_steps(handler, value):
    with step("run", inputs=value) as run:
        for _ in range(_TOOLS_IN_A_RUN):
            with step("lookup", kind="tool", inputs=value, call_id="c") as tool:
                tool.outputs = value
        run.outputs = value


def step_cost(size, store):
    """Microseconds of CPU for a step, storing included. The two kinds take turns."""
    values = [{"text": prose(size, seed)} for seed in range(40)]
    spent = {_by_steps: [], _by_callbacks: []}
    with new_anchorer(store) as anchorer:
        for _ in range(15):
            for run, samples in spent.items():
                started = time.process_time()
                with recording(anchorer) as handler:
                    for value in values:
                        run(handler, value)
                samples.append((time.process_time() - started) / len(values))
    medians = (1e6 * statistics.median(each) / (_TOOLS_IN_A_RUN + 1) for each in spent.values())
    return dict(zip(("step", "langchain"), medians, strict=True))


def shared_memory(marks, store):
    """The process's megabytes after so many runs of three records, all on one handler."""
    value, sizes = {"text": prose(600, 0)}, {}
    with new_anchorer(store) as anchorer, AnchorCallbackHandler(anchorer, shared=True) as handler:
        for number in range(1, marks[-1] + 1):
            _by_callbacks(handler, value, {"case_id": number}, tools=0)
            # A server leaves the recorder time to keep up.
            if number % 200 == 0:
                assert anchorer.flush()
            if number in marks:
                gc.collect()
                sizes[str(number)] = psutil.Process().memory_info().rss / 1e6
    return sizes


class _State(TypedDict):
    table: Any


def _table(kind):
    """24 MB in memory."""
    random = numpy.random.default_rng(0)
    if kind == "numbers":
        return pandas.DataFrame(random.random((300_000, 10)))
    frame = pandas.DataFrame(random.random((300_000, 8)))
    frame.loc[::1000, 0] = float("nan")
    return frame.assign(claim=[f"c-{n:06}" for n in range(len(frame))])


def held_loop(kind, store):
    """The longest turn of the loop, and the whole run, in ms."""
    graph = StateGraph(_State).add_node("count", lambda state: {"table": len(state["table"])})
    graph, frame, lags = graph.add_edge(START, "count").compile(), _table(kind), []

    async def run(value):
        async with recording(anchorer):
            await graph.ainvoke({"table": value})

    async def main():
        await run([])
        gc.collect()
        gc.freeze()
        task, started = asyncio.create_task(run(frame)), time.perf_counter()
        while not task.done():
            before = time.perf_counter()
            await asyncio.sleep(0.002)
            lags.append(time.perf_counter() - before)
        await task
        return time.perf_counter() - started

    with new_anchorer(store) as anchorer:
        seconds = asyncio.run(main())
    return {"lag": 1000 * max(lags), "run": 1000 * seconds}


def _step_rows():
    for size in (600, 40_000):
        cost = measure(OURS, "capturing.step_cost", 1, size=size)
        yield f"{size:,} bytes", *cost.values(), times(cost["langchain"] / cost["step"])


def capturing():
    header = ("inputs and outputs", "`step`", "LangChain's callbacks", "ratio (goal 1x)")
    table("µs of CPU for one step", header, _step_rows())
    sizes = measure(OURS, "capturing.shared_memory", 1, marks=[2_000, 20_000, 100_000])
    rows = ((int(runs), size) for runs, size in sizes.items())
    table("One handler with `shared=True`", ("runs", "MB of the process"), rows)
    kinds = ("numbers", "numbers, NaN and text")
    rows = ((kind, *measure(OURS, "capturing.held_loop", 1, kind=kind).values()) for kind in kinds)
    header = ("", "longest turn of the loop, ms (goal 100)", "whole run, ms")
    table("A 24 MB DataFrame in a graph's state, under `ainvoke`", header, rows)
