"""A run as a tree of steps, for people to read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import orjson

from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.steps import ARTIFACT, ARTIFACT_UNREADABLE, PREFIX, RUN_CLOSED
from sanning_anchor.formats.times import parse_time
from sanning_anchor.query.summary import RunSummary, tokens_of

_KINDS = {"chat": "model", "llm": "model", "tool": "tool", "retriever": "retriever"}
_MAX_ERROR_TEXT = 500


@dataclass
class RecordRef:
    event_id: str
    event_type: str
    time: str
    content_hash: str
    content_length: int
    seq: int | None = None
    case_id: str | None = None

    @classmethod
    def of(cls, parsed: CheckedRecord) -> "RecordRef":
        record, envelope = parsed.record, parsed.envelope
        return cls(
            envelope.event_id,
            record.event_type,
            envelope.signed_at,
            record.event.content_hash,
            record.event.content_length,
            parsed.linkage.seq if parsed.linkage else None,
            record.context.case_id,
        )


@dataclass
class StepFile:
    name: str
    path: str | None
    sha256: str | None
    byte_length: int | None
    unreadable: str | None


@dataclass
class Step:
    """`kind` is chain, model, tool or retriever; or hole, for records that are not there."""

    kind: str
    name: str = ""
    run_id: str | None = None
    depth: int = 0
    start: str | None = None
    end: str | None = None
    status: Literal["open", "ok", "error", "control_flow", "missing"] = "open"
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    files: list[StepFile] = field(default_factory=list)
    records: list[RecordRef] = field(default_factory=list)

    @property
    def seconds(self) -> float | None:
        return seconds_between(self.start, self.end)


@dataclass
class RunTree:
    """`steps` are in depth-first order, each with its `depth`."""

    summary: RunSummary
    steps: list[Step]

    def as_json(self) -> dict[str, Any]:
        return {**self.summary.as_json(), "steps": [asdict(step) for step in self.steps]}


def seconds_between(start: str | None, end: str | None) -> float | None:
    try:
        return (parse_time(end) - parse_time(start)).total_seconds() if start and end else None
    except DamagedError:
        return None


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _note_error(step: Step, content: bytes | None) -> None:
    step.status = "error"
    try:
        error = orjson.loads(content or b"")["error"]
        if isinstance(error, dict):
            step.status = "control_flow" if error.get("control_flow") else "error"
            error = f"{error.get('type', '')}: {error.get('message', '')}".strip(": ")
        step.error = str(error)[:_MAX_ERROR_TEXT]
    except (ValueError, TypeError, KeyError):
        step.error = "an error"


def _note(step: Step, parsed: CheckedRecord) -> None:
    record, time = parsed.record, parsed.envelope.signed_at
    step.records.append(RecordRef.of(parsed))
    step.name = (
        step.name or record.text("gen_ai", "tool", "name") or record.text("run", "name") or ""
    )
    models = (record.text("gen_ai", side, "model") for side in ("response", "request"))
    step.model = next(filter(None, models), step.model)
    given, made = tokens_of(record)
    step.input_tokens, step.output_tokens = step.input_tokens + given, step.output_tokens + made
    if record.event_type in (ARTIFACT, ARTIFACT_UNREADABLE):
        name, path = record.text("artifact", "name") or "", record.text("artifact", "path")
        if record.event_type == ARTIFACT:
            file = StepFile(
                name, path, record.event.content_hash, record.event.content_length, None
            )
        else:
            file = StepFile(
                name, path, None, None, record.text("artifact", "reason") or "unreadable"
            )
        step.files.append(file)
    elif record.event_type.endswith("_start"):
        step.start = time
    elif record.event_type.endswith("_end"):
        step.end, step.status = time, "ok"
    elif record.event_type.endswith("_error"):
        step.end = time
        _note_error(step, parsed.content)


def _hole(first: int, last: int) -> Step:
    span = f"record {first} is" if first == last else f"records {first} to {last} are"
    return Step("hole", f"{span} missing", status="missing")


def _new_step(run_id: str, event_type: str) -> Step:
    word = event_type.removeprefix(PREFIX).partition("_")[0]
    return Step(_KINDS.get(word, "chain"), run_id=run_id)


def _grow(root: str, records: list[CheckedRecord]) -> list[Step]:
    """A step whose parent is missing goes under the root, and a hole where the run went on."""
    of_root = (each for each in records if each.linkage and each.linkage.run_id == root)
    steps = {root: _new_step(root, next((each.record.event_type for each in of_root), ""))}
    children: dict[str | None, list[Step]] = defaultdict(list)
    expected = 0
    for parsed in records:
        linkage = parsed.linkage
        assert linkage is not None
        step = steps.get(linkage.run_id)
        parent = linkage.parent_run_id if linkage.parent_run_id in steps else root
        if linkage.seq > expected:
            children[linkage.run_id if step else parent].append(_hole(expected, linkage.seq - 1))
        expected = linkage.seq + 1
        if step is None:
            step = steps[linkage.run_id] = _new_step(linkage.run_id, parsed.record.event_type)
            children[parent].append(step)
        _note(step, parsed)
    ordered = list(_depth_first(steps[root], children))
    if not any(parsed.record.event_type == RUN_CLOSED for parsed in records):
        ordered.append(Step("hole", "no closing record: more may have happened", status="missing"))
    return ordered


def _depth_first(root: Step, children: dict[str | None, list[Step]]) -> Iterator[Step]:
    stack = [root]
    while stack:
        step = stack.pop()
        yield step
        for child in reversed(children[step.run_id]) if step.run_id is not None else ():
            child.depth = step.depth + 1
            stack.append(child)


class Gathering:
    """Gathers checked records into trees."""

    def __init__(self) -> None:
        self.by_run: dict[str, list[CheckedRecord]] = defaultdict(list)
        self.loose: list[RecordRef] = []

    def add(self, checked: CheckedRecord) -> None:
        if checked.run_id is None:
            self.loose.append(RecordRef.of(checked))
            return
        content = checked.content if checked.record.event_type.endswith("_error") else None
        entry = checked.entry._replace(content=None)
        self.by_run[checked.run_id].append(
            checked._replace(content=content, entry=entry, neighbours=())
        )

    def trees(self) -> list[RunTree]:
        trees = []
        for run_id, records in self.by_run.items():
            records.sort(key=lambda each: each.linkage.seq if each.linkage else 0)
            summary = RunSummary(run_id)
            for checked in records:
                summary.add(checked)
            trees.append(RunTree(summary, _grow(run_id, records)))
        return sorted(trees, key=lambda tree: tree.summary.start)
