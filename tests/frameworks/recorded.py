"""Reads a store back as steps and runs, in the same words for every framework."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.trail import stored_steps

COMPLETED = {"status": "completed"}
PAUSED = {"status": "unknown", "reason": "interrupted"}
_KINDS = {"chat_model_start": "model", "tool_start": "tool", "chain_start": "chain"}


@dataclass
class Step:
    kind: str
    start: object
    parent: "Step | None"
    end: object = None
    files: list = field(default_factory=list)

    @property
    def name(self):
        return self.start.metadata["run"].get("name")

    @property
    def facts(self):
        return self.end.metadata["gen_ai"]

    @property
    def status(self):
        """`ok`, `paused`, `handover`, or the type of the error."""
        metadata = self.end.metadata
        if "flow" in metadata:
            return metadata["flow"]["kind"]
        if self.end.type.endswith("_error"):
            return self.end.value["error"]["type"]
        return metadata.get("error", {"type": "ok"})["type"]

    @property
    def tool_around(self):
        """The name of the nearest tool that this step lies within."""
        if self.parent is None:
            return None
        return self.parent.name if self.parent.kind == "tool" else self.parent.tool_around


def steps_in(store, *kinds):
    steps = {}
    for record in stored_steps(store):
        event, run = record.type.removeprefix("step."), record.metadata["run"]
        if event in _KINDS:
            steps[run["run_id"]] = Step(_KINDS[event], record, steps.get(run["parent_run_id"]))
        elif event == "artifact":
            steps[run["run_id"]].files.append(record.metadata["artifact"])
        elif event.endswith(("_end", "_error")):
            steps[run["run_id"]].end = record
    return [step for step in steps.values() if not kinds or step.kind in kinds]


def runs_in(store):
    """Of each run: its ending, and all that its records list under each name."""
    runs = defaultdict(lambda: defaultdict(list))
    for record in stored_steps(store):
        run = runs[record.metadata["run"]["root_run_id"]]
        for name in ("pauses", "resumes", "decisions"):
            run[name] += record.metadata.get(name, [])
        if record.type.endswith("run_closed"):
            run["ending"] = record.metadata["closing"]["outcome"]["observed"]
    return list(runs.values())


def endings(store):
    return [run["ending"] for run in runs_in(store)]


def all_bytes(store):
    return b"".join(repr(each.record).encode() + each.content for each in stored_steps(store))
