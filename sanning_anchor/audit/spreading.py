"""Shares the reading of a trail among processes or machines. Workers read the store themselves."""

import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Generic, TypeVar

from sanning_anchor._support.prefetch import windowed_map
from sanning_anchor._support.redaction import describe
from sanning_anchor.audit.part import Unit
from sanning_anchor.errors import UsageError
from sanning_anchor.plugins.loading import missing_extra
from sanning_anchor.storage.opening import Progress

R = TypeVar("R")

_TASK_SECONDS = 0.25
_WORTH_PROCESSES_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05
_MAX_TASK_UNITS = 1024
_REMOTE_WINDOW = 256


@lru_cache(maxsize=1)
def _unpickle(pickled: bytes) -> Any:
    """Once for each worker rather than each task, so that a store keeps its connections."""
    return pickle.loads(pickled)


@dataclass
class _Shipped(Generic[R]):
    work: Callable[[list[Unit]], R] | None
    pickled: bytes | None

    def __call__(self, units: list[Unit]) -> tuple[int, R]:
        work = self.work or _unpickle(self.pickled)
        return len(units), work(units)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shipped, ((None, self.pickled) if self.pickled else (self.work, None))


def _pickled(work: object) -> bytes | None:
    try:
        return pickle.dumps(work)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


@dataclass(frozen=True)
class Spread:
    """How to share work out: `jobs` processes here (all cores by default), or on `executor`."""

    jobs: int | None = None
    executor: Executor | None = None
    progress: Progress | None = None

    def map(
        self, work: Callable[[list[Unit]], R], units: Iterable[Unit], total: int
    ) -> Iterator[R]:
        """The result of `work` on each slice of `units`, in order."""
        done = 0
        for count, result in self._slices(work, iter(units), total):
            done += count
            if self.progress:
                self.progress(done, total)
            yield result

    def _slices(
        self, work: Callable[[list[Unit]], R], units: Iterator[Unit], total: int
    ) -> Iterator[tuple[int, R]]:
        """Starts here, to learn how much makes a task and whether processes would pay."""
        size, done, started = 1, 0, time.perf_counter()
        if self.executor:
            size = min(max(total // 64, 1), 64)
            yield from self._on(
                self.executor, _Shipped(work, _pickled(work)), units, size, _REMOTE_WINDOW
            )
            return
        while task := list(islice(units, size)):
            yield len(task), work(task)
            done += len(task)
            elapsed = time.perf_counter() - started
            size = min(int(_TASK_SECONDS * done / elapsed) + 1, 2 * size, _MAX_TASK_UNITS)
            left = elapsed / done * (total - done)
            if self.jobs != 1 and elapsed > _SAMPLE_SECONDS and left > _WORTH_PROCESSES_SECONDS:
                size = min(int(_TASK_SECONDS * done / elapsed) + 1, _MAX_TASK_UNITS)
                yield from self._on_processes(work, units, size)

    def _on_processes(
        self, work: Callable[[list[Unit]], R], units: Iterator[Unit], size: int
    ) -> Iterator[tuple[int, R]]:
        """Leaves `units` untouched where there is one core, or the store cannot be pickled."""
        # Unlike the standard pool, loky neither forks our threads nor reruns the caller's script.
        import loky

        jobs = self.jobs or loky.cpu_count()
        if jobs > 1 and (pickled := _pickled(work)):
            with loky.ProcessPoolExecutor(jobs) as executor:
                yield from self._on(executor, _Shipped(work, pickled), units, size, 4 * jobs)

    @staticmethod
    def _on(
        executor: Executor, work: _Shipped[R], units: Iterator[Unit], size: int, window: int
    ) -> Iterator[tuple[int, R]]:
        return windowed_map(executor, work, iter(lambda: list(islice(units, size)), []), window)


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """Dask runs a task again when its worker dies."""
    try:
        from distributed import Client
        from distributed.comm.addressing import resolve_address
    except ImportError:
        raise UsageError(missing_extra("--scheduler", "dask")) from None
    connect: Any = Client
    try:
        # Given a malformed address, a client waits for long and then prints a traceback.
        client = connect(resolve_address(address.strip().lower()), timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach the Dask scheduler: {describe(error)}") from None
    with client:
        yield client.get_executor(pure=False)
