"""The stage that signs envelopes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from sanning_anchor._support.retrying import Dependency
from sanning_anchor.formats.sealing import WriterIdentity
from sanning_anchor.recorder.backlog import Backlog
from sanning_anchor.recorder.ledger import Ledger
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.settings import Settings
from sanning_anchor.recorder.workers import Workers, spawn

GATHER_SECONDS = 0.2
CONCURRENT_SIGNATURES = 64
_IDLE_TICKS = 10
_STOP_SECONDS = 1
_LOCAL_SLICE = 1024


class Signing:
    """Gathers records, signs them, and passes each run's on in order, gaps included.

    `forward(outcomes, more_soon)` is called by one thread at a time.
    """

    def __init__(
        self,
        settings: Settings,
        identity: WriterIdentity,
        ledger: Ledger,
        forward: Callable[[list[Outcome], bool], None],
    ) -> None:
        self._key = key = settings.key
        self._identity = identity
        self._ledger = ledger
        self._forward = forward
        self.backlog = Backlog(Dependency("signer"), settings.timeout, can_stall=not key.in_process)
        self._lock = threading.Lock()
        self._wake = threading.Condition(self._lock)
        self._gathered: list[Outcome] = []
        self._due = 0.0
        self._parked = False
        self._stopping = False
        self._workers = Workers("signer", CONCURRENT_SIGNATURES)
        self._lanes_lock = threading.Lock()
        self._lanes: dict[str, deque[Outcome]] = {}
        self._in_flight: set[Outcome] = set()
        if not key.in_process:
            self._workers.start()
        self._thread = spawn("signing", self._run)

    def add(self, outcome: Outcome) -> None:
        if refusal := self.backlog.refusal():
            self._ledger.fail([outcome], refusal)
            outcome = outcome.without_bytes()
        with self._lock:
            if not self._gathered:
                self._due = time.monotonic() + GATHER_SECONDS
            self._gathered.append(outcome)
            self.backlog.add(outcome)
            if self._parked:
                self._wake.notify()

    def hurry(self) -> None:
        with self._lock:
            if self._gathered and self._due:
                self._due = 0.0
                self._wake.notify()

    def stop(self) -> list[Outcome]:
        """Returns what a hung signer keeps from being passed on."""
        with self._lock:
            self._stopping = True
            self._wake.notify()
        self._thread.join(_STOP_SECONDS)
        with self._lanes_lock:
            return [outcome for lane in self._lanes.values() for outcome in lane]

    def _take(self) -> list[Outcome]:
        """Polls while there is traffic, since waking this thread would cost a callback more."""
        idle_ticks = 0
        with self._lock:
            while not self._stopping:
                if self._gathered:
                    if (wait := self._due - time.monotonic()) <= 0:
                        break
                    self._wake.wait(wait)
                else:
                    idle_ticks += 1
                    self._parked = idle_ticks > _IDLE_TICKS
                    self._wake.wait(None if self._parked else GATHER_SECONDS)
                    self._parked = False
            taken, self._gathered = self._gathered, []
            return taken

    def _run(self) -> None:
        sign_all = self._sign_here if self._key.in_process else self._sign_concurrently
        while not self._stopping or self._gathered:
            sign_all(self._take())
        self._workers.stop()

    def _sign_here(self, outcomes: list[Outcome]) -> None:
        for start in range(0, len(outcomes), _LOCAL_SLICE):
            part = outcomes[start : start + _LOCAL_SLICE]
            for outcome in part:
                if outcome.event_bytes and not outcome.envelope_bytes:
                    outcome.sign(self._identity, self._key.sign)
            self._forward(part, False)
            with self._lock:
                self.backlog.remove(part)

    def _sign_concurrently(self, outcomes: list[Outcome]) -> None:
        with self._lanes_lock:
            self._in_flight.update(outcomes)
            for outcome in outcomes:
                self._lanes.setdefault(_lane(outcome), deque()).append(outcome)
        for outcome in outcomes:
            self._workers.run(partial(self._sign_remotely, outcome))

    def _sign_remotely(self, outcome: Outcome) -> None:
        if outcome.status == "pending" and not outcome.envelope_bytes:
            sign = partial(outcome.sign, self._identity, self._key.sign)
            self.backlog.attempt(outcome, sign, self._ledger)
        self._release(outcome)

    def _release(self, outcome: Outcome) -> None:
        """One run's slow signature holds up no other run."""
        with self._lanes_lock:
            self._in_flight.remove(outcome)
            lane = self._lanes[_lane(outcome)]
            ready = []
            while lane and lane[0] not in self._in_flight:
                ready.append(lane.popleft())
            if not lane:
                del self._lanes[_lane(outcome)]
            if ready:
                self._forward(ready, bool(self._in_flight))
        with self._lock:
            self.backlog.remove(ready)


def _lane(outcome: Outcome) -> str:
    return outcome.run_id or outcome.event_id
