"""Overlaps the round trips of many small reads."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8
_WORTH_A_THREAD_SECONDS = 0.001


def windowed_map(
    executor: Executor, function: Callable[[T], R], items: Iterable[T], window: int
) -> Iterator[R]:
    """`executor.map` that holds at most `window` results, however many items there are."""
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) >= window:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def prefetch(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, on threads once reads turn out to wait. On a local disk threads only cost."""
    remaining = iter(items)
    slow_in_a_row = 0
    for item in remaining:
        started, computing = time.perf_counter(), time.thread_time()
        result = read(item)
        waited = time.perf_counter() - started - (time.thread_time() - computing)
        yield result
        slow_in_a_row = slow_in_a_row + 1 if waited > _WORTH_A_THREAD_SECONDS else 0
        if slow_in_a_row == 3:
            with ThreadPoolExecutor(_THREADS) as executor:
                yield from windowed_map(executor, read, remaining, _THREADS)
