"""One root run's chain. It lives in the process, so taking a slot costs no round trip."""

import threading
from typing import TYPE_CHECKING, Any

from sanning_anchor._support.redaction import describe
from sanning_anchor.formats.canonical import canonical_plain
from sanning_anchor.formats.record import GENESIS, MAX_METADATA_BYTES
from sanning_anchor.formats.reference import Reference
from sanning_anchor.formats.steps import RunStatus
from sanning_anchor.formats.times import from_epoch
from sanning_anchor.recorder.outcome import Content, Outcome

if TYPE_CHECKING:
    from sanning_anchor.recorder.pipeline import Pipeline

INTERRUPTED = "the thread that made it was interrupted"

_EMPTY = Content.of(b"{}")
_MAX_LISTED_IDS = (MAX_METADATA_BYTES - 16_384) // len(canonical_plain(["0" * 36]))
_PROMISE = {"promised": True}


class RunChain:
    """Callers hold `lock` while they add. Each outcome also goes into `results`."""

    def __init__(
        self,
        pipeline: "Pipeline",
        root_id: str,
        case_id: str | None,
        actor: str | None,
        results: list[Outcome],
    ) -> None:
        self.lock = threading.Lock()
        self.root_id = root_id
        self.closed = False
        self._pipeline = pipeline
        self._case_id = case_id
        self._actor = actor
        self._results = results
        self._slots: list[Outcome] = []
        self._previous_hash = GENESIS

    def add(
        self,
        event_type: str,
        content: Content | Exception,
        metadata: dict[str, Any],
        follows: str | None = None,
    ) -> Outcome:
        """Takes the next slot, as a gap if `content` is the reason why there is none.

        `metadata` must suit `canonical_plain`; its `run` member gets the linkage.
        """
        outcome = Outcome(event_type, self.root_id, self._case_id)
        slots = self._slots
        run = metadata["run"]
        run["root_run_id"] = self.root_id
        run["seq"] = len(slots)
        run["prev_event_id"] = slots[-1].event_id if slots else None
        if slots:
            # Only now, so that a record which Ctrl-C kept from its slot is never pointed at.
            self._previous_hash = slots[-1].payload_hash or self._previous_hash
        else:
            metadata["closing"] = _PROMISE | metadata.get("closing", {})
        error = content if isinstance(content, Exception) else None
        if isinstance(content, Content):
            try:
                outcome.build(
                    self._pipeline.identity.agent_id,
                    content,
                    canonical_plain(metadata),
                    self._previous_hash,
                    self.root_id,
                    self._actor,
                    follows,
                )
            except Exception as failure:
                error = failure
        why = None if error is None else f"the record could not be built: {describe(error)}"
        try:
            self._results.append(outcome)
            slots.append(outcome)
            self._pipeline.submit(outcome, why)
        except BaseException:
            self._pipeline.submit(outcome, INTERRUPTED)
            raise
        return outcome

    def reference(self, outcome: Outcome) -> str | None:
        """A reference to one of this run's records. None if that record was never built."""
        if outcome.payload_hash is None:
            return None
        agent_id, day = self._pipeline.identity.agent_id, from_epoch(outcome.time)[:10]
        return str(Reference(agent_id, self.root_id, day, outcome.event_id, outcome.payload_hash))

    def close(
        self, event_type: str, status: RunStatus, reason: str | None, metadata: dict[str, Any]
    ) -> Outcome:
        self.closed = True
        observed = {"status": status, "reason": reason} if reason else {"status": status}
        closing: dict[str, Any] = {
            "record_count": len(self._slots),
            "outcome": {"observed": observed},
        }
        lost = [slot.event_id for slot in self._slots if slot.is_gap][:_MAX_LISTED_IDS]
        closing["lost"] = lost
        if len(self._slots) + len(lost) <= _MAX_LISTED_IDS:
            closing["record_ids"] = [slot.event_id for slot in self._slots]
        return self.add(event_type, _EMPTY, {**metadata, "closing": closing})
