"""Daemon threads. The standard pool refuses work at exit and joins calls that hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"sanning-anchor {name}", daemon=True)
    thread.start()
    return thread


class Workers:
    """Runs jobs on up to `limit` threads, started as they are needed."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._stopped = False
        self.unfinished = 0

    def start(self) -> None:
        """Adds a thread. One is needed before exit, when Python may refuse to start more."""
        spawn(self._name, self._work)
        self._threads += 1

    def run(self, job: Callable[[], None]) -> None:
        """`job` handles its own errors."""
        with self._lock:
            self.unfinished += 1
            if self._threads < min(self.unfinished, self._limit):
                try:
                    self.start()
                except RuntimeError:
                    if not self._threads:
                        raise
            self._jobs.put(job)
        if self._stopped:
            self.stop()

    def submit(self, action: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except BaseException as error:
                    future.set_exception(error)

        self.run(job)
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            # An idle thread must not keep a record's bytes alive.
            del job
            with self._lock:
                self.unfinished -= 1

    def stop(self) -> None:
        """Each thread ends after the jobs given so far, and so does one that a late job starts."""
        with self._lock:
            self._stopped = True
            for _ in range(self._threads):
                self._jobs.put(None)
            self._threads = 0
