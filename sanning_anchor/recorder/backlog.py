"""A stage's share of memory, and whether it is getting anywhere."""

import time
from collections.abc import Callable

from sanning_anchor._support.retrying import Dependency
from sanning_anchor.recorder.ledger import Ledger
from sanning_anchor.recorder.outcome import Outcome

SLOW_DOWN_RECORDS = 8192
SLOW_DOWN_BYTES = 64 * 2**20
BUDGET_BYTES = 256 * 2**20
STALL_SECONDS = 2.0
_SLOWEST_BYTES_A_SECOND = 10 * 2**20


class Backlog:
    """Callers wait for a stage that is behind, but never for one that is stuck.

    The stage changes this under its own lock; callers only glance at it.
    """

    def __init__(self, dependency: Dependency, timeout: float, can_stall: bool = True) -> None:
        self.dependency = dependency
        self._timeout = timeout
        self._can_stall = can_stall
        self.in_hand = 0
        """The bytes being worked on. A large write is not a stall."""
        self.records = 0
        self.bytes = 0
        self._waiting_since = 0.0
        self._patience = STALL_SECONDS
        self._last_failed = False

    def add(self, outcome: Outcome) -> None:
        if not self.records:
            self._waiting_since = time.monotonic()
        self.records += 1
        self.bytes += outcome.weight

    def remove(self, outcomes: list[Outcome]) -> None:
        self.records -= len(outcomes)
        self.bytes -= sum(outcome.weight for outcome in outcomes)

    def failed(self) -> None:
        self._last_failed = True

    def progressed(self, took: float) -> None:
        """A stage whose calls take long is given longer before it counts as stuck."""
        self._waiting_since = time.monotonic()
        self._patience = max(STALL_SECONDS, min(3 * took, self._timeout))
        self._last_failed = False

    def attempt(self, outcome: Outcome, action: Callable[[], object], ledger: Ledger) -> bool:
        """Tries `action` while `outcome` is pending, and makes a gap of it if that fails."""
        started = time.monotonic()
        try:
            self.dependency.call(action, lambda: outcome.status == "pending")
        except BaseException as error:
            ledger.fail([outcome], self.dependency.explain(error))
            self.failed()
            return False
        self.progressed(time.monotonic() - started)
        return True

    def _is_stuck(self) -> bool:
        patience = STALL_SECONDS if self.dependency.error else self._patience
        patience += self.in_hand / _SLOWEST_BYTES_A_SECOND
        overdue = time.monotonic() - self._waiting_since > patience
        return self._can_stall and self.records > 0 and (self._last_failed or overdue)

    def is_worth_waiting_for(self) -> bool:
        behind = self.records > SLOW_DOWN_RECORDS or self.bytes > SLOW_DOWN_BYTES
        return behind and not self._is_stuck()

    def refusal(self) -> str | None:
        """Why the stage takes no more, if it does not."""
        if self.bytes > BUDGET_BYTES and self._is_stuck():
            return f"{BUDGET_BYTES >> 20} MiB already wait for the {self.dependency.name}"
        return None
