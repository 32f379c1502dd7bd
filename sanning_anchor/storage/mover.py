"""Paces the reads and writes of a copy or an export, and counts them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor._support.retrying import retried
from sanning_anchor.errors import DamagedError
from sanning_anchor.storage.opening import Progress

T = TypeVar("T")
R = TypeVar("R")

_FAR_SECONDS = 0.005
_WRITES_TO_TIME = 5
_BYTES_UNDER_WAY = 128 * 2**20


@dataclass
class Transfer:
    """What a copy or export did. It counts batches, links and records of the plain layout."""

    copied: int = 0
    already_there: int = 0
    problems: list[str] = field(default_factory=list)
    """What was left out, and why. What is damaged is named here, and is not moved."""
    without_content: int = 0
    """Records that `export` wrote without their content, because it was erased."""


class Write(NamedTuple):
    name: str
    call: Callable[[], bool | None]
    """Returns False if it was there already, and None if there was nothing to write."""
    size: int = 0


class Mover:
    """Starts writes in the order given, so that a transfer that stops has written a prefix of them.

    Writes overlap only if the destination is far. Those under way are finished before any exception
    is raised, so only a kill or a failed write can leave out an earlier one.
    """

    def __init__(self, jobs: int, timeout: float, progress: Progress | None) -> None:
        self.result = Transfer()
        self.total = 0
        self._jobs = jobs
        self._timeout = timeout
        self._progress = progress
        self._done = 0
        self._waits: list[float] = []

    def patiently(self, call: Callable[[], T]) -> T:
        return retried(call, self._timeout)

    def count(self, name: str, outcome: bool | DamagedError | None) -> None:
        if isinstance(outcome, DamagedError):
            self.result.problems.append(f"{name}: {outcome}")
        self.result.copied += outcome is True
        self.result.already_there += outcome is False
        self._done += 1
        if self._progress:
            self._progress(self._done, self.total)

    def _attempt(self, call: Callable[[], T]) -> T | DamagedError:
        try:
            return self.patiently(call)
        except DamagedError as error:
            return error

    def read(
        self, items: Iterable[T], read: Callable[[T], R], name: Callable[[T], str]
    ) -> Iterator[tuple[str, R]]:
        """Yields the name and value of each item, in order. A damaged one is counted instead."""

        def attempt(item: T) -> tuple[str, R | DamagedError]:
            return name(item), self._attempt(lambda: read(item))

        for its_name, value in (map if self._jobs == 1 else prefetch)(attempt, items):
            if isinstance(value, DamagedError):
                self.count(its_name, value)
            else:
                yield its_name, value

    def write(self, writes: Iterable[Write], may_overlap: bool = True) -> None:
        remaining = iter(writes)
        while not (may_overlap and self._destination_is_far()):
            if (write := next(remaining, None)) is None:
                return
            started, computing = time.perf_counter(), time.thread_time()
            outcome = self._attempt(write.call)
            if outcome is True and len(self._waits) < _WRITES_TO_TIME:
                self._waits.append(time.perf_counter() - started - (time.thread_time() - computing))
            self.count(write.name, outcome)
        self._overlap(remaining)

    def _destination_is_far(self) -> bool:
        timed = self._jobs > 1 and len(self._waits) == _WRITES_TO_TIME
        return timed and min(self._waits) > _FAR_SECONDS

    def _overlap(self, writes: Iterable[Write]) -> None:
        under_way: deque[tuple[Write, Future[bool | DamagedError | None]]] = deque()

        def finish_oldest() -> None:
            write, future = under_way.popleft()
            self.count(write.name, future.result())

        with ThreadPoolExecutor(self._jobs) as executor:
            for write in writes:
                under_way.append((write, executor.submit(self._attempt, write.call)))
                while (
                    len(under_way) == self._jobs
                    or sum(each.size for each, _ in under_way) > _BYTES_UNDER_WAY
                ):
                    finish_oldest()
            while under_way:
                finish_oldest()
