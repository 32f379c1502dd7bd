"""Which records are pending, which are gaps, and who waits for them."""

import threading
from collections.abc import Callable, Iterable

from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.warning import Warnings

GAP_BUDGET_BYTES = 64 * 2**20


class Watch:
    """Calls back, once, when the last of some outcomes is settled."""

    __slots__ = ("callback", "remaining")

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback = callback
        self.remaining = 0


class Ledger:
    """The only place where a status changes, and it changes once."""

    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._lock = threading.Lock()
        self._pending: set[Outcome] = set()
        self._gaps: list[Outcome] = []
        self._gap_bytes = 0

    def admit(self, outcome: Outcome) -> None:
        with self._lock:
            if outcome._status == "pending":
                self._pending.add(outcome)

    def pending(self) -> list[Outcome]:
        with self._lock:
            return list(self._pending)

    def gaps(self) -> list[Outcome]:
        """Takes no lock, which the thread that a signal handler interrupted may hold."""
        return self._gaps.copy()

    def watch(self, outcomes: Iterable[Outcome], callback: Callable[[], object]) -> bool:
        """False, with no call back, if none of them is pending."""
        watch = Watch(callback)
        with self._lock:
            for outcome in outcomes:
                if outcome in self._pending:
                    outcome.watches += (watch,)
                    watch.remaining += 1
            return watch.remaining > 0

    def deliver(self, outcomes: Iterable[Outcome]) -> None:
        self._settle(outcomes, None)

    def fail(self, outcomes: Iterable[Outcome], error: str) -> None:
        """Makes gaps of those that are still pending."""
        self._settle(outcomes, error)

    def _settle(self, outcomes: Iterable[Outcome], error: str | None) -> None:
        finished = []
        with self._lock:
            gaps_before = len(self._gaps)
            for outcome in outcomes:
                if outcome not in self._pending:
                    continue
                self._pending.remove(outcome)
                if error is None:
                    outcome._status = "delivered"
                else:
                    self._note_gap(outcome, error)
                for watch in outcome.watches:
                    watch.remaining -= 1
                    if not watch.remaining:
                        finished.append(watch)
                outcome.watches = ()
            lost = len(self._gaps) > gaps_before
        if lost:
            self._warnings.warn(f"the trail has a gap: {error}")
        for watch in finished:
            watch.callback()

    def _note_gap(self, outcome: Outcome, error: str) -> None:
        outcome.error = error
        outcome._status = "undelivered" if outcome.envelope_bytes else "unbuilt"
        self._gap_bytes += outcome.weight
        self._gaps.append(
            outcome if self._gap_bytes <= GAP_BUDGET_BYTES else outcome.without_bytes()
        )
