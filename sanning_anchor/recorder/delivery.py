"""The stage that sends stored envelopes to the control plane."""

import threading
import time
from functools import partial

from sanning_anchor._support.retrying import Dependency
from sanning_anchor.errors import PlaneError, PlaneUnavailableError
from sanning_anchor.plane.client import CONNECTIONS, Plane, Refusal
from sanning_anchor.recorder.backlog import Backlog
from sanning_anchor.recorder.key import Key
from sanning_anchor.recorder.ledger import Ledger
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.workers import Workers

_REFUSAL_SECONDS = 1.0


class Enrolment:
    """Enrols a key once for all the threads that need it, and again if the plane forgets it."""

    def __init__(self, plane: Plane, agent_id: str, key: Key, previous: Key | None) -> None:
        self._plane = plane
        self._agent_id, self._key, self._previous = agent_id, key, previous
        self._lock = threading.Lock()
        self._times_enrolled = 0
        self._refusal: tuple[float, str] = (0.0, "")

    def submit(self, envelope: bytes, event_type: str, case_id: str | None) -> None:
        seen = self._enrol_after(0)
        try:
            self._plane.submit(envelope, event_type, case_id)
        except Refusal as refusal:
            if refusal.code != "SIGNING_KEY_NOT_ENROLLED":
                raise
            self._enrol_after(seen)
            self._plane.submit(envelope, event_type, case_id)

    def _enrol_after(self, seen: int) -> int:
        with self._lock:
            if self._times_enrolled == seen:
                stands_until, message = self._refusal
                if time.monotonic() < stands_until:
                    raise PlaneError(message)
                try:
                    self._plane.enrol(self._agent_id, self._key, self._previous)
                except PlaneError as error:
                    if not isinstance(error, PlaneUnavailableError):
                        self._refusal = (time.monotonic() + _REFUSAL_SECONDS, str(error))
                    raise
                self._times_enrolled += 1
            return self._times_enrolled


class Delivery:
    """Has threads of its own, so a slow plane never delays the log store."""

    def __init__(self, enrolment: Enrolment, ledger: Ledger, timeout: float) -> None:
        self._enrolment = enrolment
        self._ledger = ledger
        self.backlog = Backlog(Dependency("control plane"), timeout)
        self._lock = threading.Lock()
        self._workers = Workers("plane", CONNECTIONS)
        self._workers.start()

    def add(self, outcomes: list[Outcome], more_soon: bool = False) -> None:
        if refusal := self.backlog.refusal():
            self._ledger.fail(outcomes, refusal)
        for outcome in outcomes:
            if not outcome.is_gap:
                outcome.reweigh()
                with self._lock:
                    self.backlog.add(outcome)
                self._workers.run(partial(self._deliver, outcome))

    def _deliver(self, outcome: Outcome) -> None:
        if outcome.status == "pending" and outcome.envelope_bytes:
            fields = outcome.envelope_bytes, outcome.event_type, outcome.case_id
            if self.backlog.attempt(
                outcome, partial(self._enrolment.submit, *fields), self._ledger
            ):
                self._ledger.deliver([outcome])
        with self._lock:
            self.backlog.remove([outcome])

    def stop(self) -> None:
        self._workers.stop()
