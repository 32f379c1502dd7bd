"""How much waits for a stage, and whether that stage is getting anywhere."""

import time
from collections.abc import Iterable, Sequence

from sanning_anchor.recorder.item import Item
from sanning_anchor.recorder.services import Service

SLOW_DOWN_RECORDS = 8192
SLOW_DOWN_BYTES = 64 * 2**20
BUDGET_BYTES = 256 * 2**20
STALL_SECONDS = 2.0
_SLOWEST_BYTES_A_SECOND = 10 * 2**20


class Backlog:
    """Callers wait for a stage that is behind but working. One that is stuck and full sheds.

    Threads change it with no lock. If that ever skews `_bytes`, it is right again once empty.
    """

    def __init__(self, services: Sequence[Service], timeout: float) -> None:
        self._services = services
        self._timeout = timeout
        self._weights: dict[Item, int] = {}
        self._bytes = 0
        self._bytes_in_hand = 0
        self._waiting_since = 0.0
        self._patience = STALL_SECONDS
        self._last_failed = False

    def add(self, item: Item) -> None:
        if not self._weights:
            self._waiting_since, self._bytes = time.monotonic(), 0
        self._weights[item] = weight = item.weight
        self._bytes += weight

    def remove(self, items: Iterable[Item]) -> None:
        weight = sum(self._weights.pop(item, 0) for item in items)
        self._bytes -= weight

    def began(self, weight: int) -> None:
        """The stage is writing so many bytes. A large write gets longer before it is a stall."""
        self._bytes_in_hand = weight

    def failed(self) -> None:
        self._last_failed = True

    def progressed(self, took: float) -> None:
        """A stage whose calls take long gets longer before it counts as stuck."""
        self._waiting_since = time.monotonic()
        self._patience = max(STALL_SECONDS, min(3 * took, self._timeout))
        self._last_failed = False

    def _failing(self) -> Service | None:
        return next((service for service in self._services if service.error), None)

    def _is_stuck(self) -> bool:
        patience = STALL_SECONDS if self._failing() else self._patience
        patience += self._bytes_in_hand / _SLOWEST_BYTES_A_SECOND
        return self._last_failed or time.monotonic() - self._waiting_since > patience

    def is_worth_waiting_for(self) -> bool:
        records = len(self._weights)
        behind = records > SLOW_DOWN_RECORDS or self._bytes > SLOW_DOWN_BYTES
        return behind and records > 0 and not self._is_stuck()

    def refusal(self) -> str | None:
        """Why the stage takes no more, if it does not."""
        if self._bytes > BUDGET_BYTES and self._weights and self._is_stuck():
            service = self._failing() or self._services[0]
            return f"{BUDGET_BYTES >> 20} MiB already wait for the {service.name}"
        return None
