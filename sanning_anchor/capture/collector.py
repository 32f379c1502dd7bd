"""Callbacks that arrive during garbage collection, as when an abandoned stream is finalized.

The collector can interrupt any thread at any allocation, one that holds a lock of ours too. Such
a callback must take no lock, so it is put off.
"""

import _thread
import gc
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_collecting: list[int | None] = [None]


def _note(phase: str, details: object) -> None:
    _collecting[0] = _thread.get_ident() if phase == "start" else None


gc.callbacks.append(_note)


def is_collecting() -> bool:
    return _collecting[0] == _thread.get_ident()


class PutOff:
    """Runs actions soon, in order, on a thread of their own."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()

    def add(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        # Unlike `threading`, this takes no lock. At exit Python may refuse.
        with suppress(RuntimeError):
            _thread.start_new_thread(self.catch_up, ())

    def catch_up(self) -> None:
        """Returns once every action added so far has run."""
        with self._lock:
            while self._actions:
                self._actions.popleft()()
