"""Records many runs on one anchorer, to fill a store and to watch memory."""

from pathlib import Path

from langchain_core.utils.uuid import uuid7

from sanning_anchor import AnchorCallbackHandler
from tests.benchmarks.subject import new_anchorer
from tests.benchmarks.workloads import capture, replay


def renamed(calls):
    """The same run under new ids, made as LangChain makes them."""
    ids = {None: None}
    for name, arguments, options in calls:
        run_id = options["run_id"]
        ids[run_id] = ids.get(run_id) or uuid7()
        yield (
            name,
            arguments,
            {**options, "run_id": ids[run_id], "parent_run_id": ids[options["parent_run_id"]]},
        )


def _resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def fill(workload, runs, store):
    """A handler, a case and so a batch for each run: the layout that is slowest to read."""
    captured, memory, records = capture(workload, 50), [], 0
    with new_anchorer(store) as anchorer:
        for n in range(runs):
            with AnchorCallbackHandler(anchorer, case_id=f"case-{n}") as handler:
                replay(renamed(captured[n % 50]), handler)
            records += len(handler.results)
            if n == runs // 2:
                middle = handler.results[0].run_id
            if (n + 1) % (runs // 10) == 0:
                memory.append(_resident_mb())
        file = Path(f"{store}-file")
        file.write_bytes(b"a letter")
        anchorer.anchor(content=file.read_bytes())
    return {"records": records + 1, "run": middle, "file": str(file), "memory": memory}
