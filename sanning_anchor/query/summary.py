"""A run in one line, added up from its records."""

from dataclasses import dataclass
from typing import Any

from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.formats.record import Record
from sanning_anchor.formats.steps import ARTIFACT, RUN_CLOSED


def tokens_of(record: Record) -> tuple[int, int]:
    usage = record.member("gen_ai", "usage")
    if not isinstance(usage, dict):
        return 0, 0
    given, made = usage.get("input_tokens"), usage.get("output_tokens")
    return given if type(given) is int else 0, made if type(made) is int else 0


@dataclass(slots=True)
class RunSummary:
    """What the records say, unverified. `status` is `open` while there is no closing record."""

    run_id: str
    agent_id: str = ""
    environment: str = ""
    case_id: str | None = None
    thread_id: str | None = None
    name: str | None = None
    start: str = ""
    end: str = ""
    status: str = "open"
    reason: str | None = None
    records: int = 0
    slots: int = 0
    files: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    models: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()

    @property
    def holes(self) -> int:
        return max(self.slots - self.records, 0)

    def add(self, parsed: CheckedRecord) -> None:
        record, linkage, time = parsed.record, parsed.linkage, parsed.envelope.signed_at
        assert linkage is not None
        if not self.records:
            self.agent_id, self.environment = record.subject.agent_id, parsed.envelope.environment
            self.case_id, self.start = record.context.case_id, time
        self.records += 1
        self.slots = max(self.slots, linkage.seq + 1)
        self.start, self.end = min(self.start, time), max(self.end, time)
        self.thread_id = self.thread_id or record.text("run", "thread_id")
        if linkage.seq == 0:
            self.name = record.text("run", "name")
        if record.event_type == RUN_CLOSED:
            self.status = record.text("closing", "outcome", "observed", "status") or "unknown"
            self.reason = record.text("closing", "outcome", "observed", "reason")
        self.files += record.event_type == ARTIFACT
        if "gen_ai" in record.metadata:
            given, made = tokens_of(record)
            self.input_tokens += given
            self.output_tokens += made
            asked, answered = (
                record.text("gen_ai", side, "model") for side in ("request", "response")
            )
            self.models = _with(self.models, asked, answered)
            self.tools = _with(self.tools, record.text("gen_ai", "tool", "name"))

    def merge(self, other: "RunSummary") -> None:
        for name in ("agent_id", "environment", "case_id", "thread_id", "name", "reason"):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        for name in ("records", "files", "input_tokens", "output_tokens"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.status = other.status if self.status == "open" else self.status
        self.slots = max(self.slots, other.slots)
        self.models, self.tools = _with(self.models, *other.models), _with(self.tools, *other.tools)

    def as_json(self) -> dict[str, Any]:
        names = [name for name in self.__slots__ if name != "slots"]
        return {**{name: getattr(self, name) for name in names}, "holes": self.holes}


def _with(names: tuple[str, ...], *more: str | None) -> tuple[str, ...]:
    for name in more:
        if name and name not in names:
            names += (name,)
    return names
