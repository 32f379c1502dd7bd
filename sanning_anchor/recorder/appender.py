"""Appends to a log store without trusting it to return."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from sanning_anchor.errors import StoreUnavailableError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.protocols import LogStore
from sanning_anchor.recorder.workers import Workers

_HUNG_CALLS = 4


class Appender:
    """An attempt that takes too long is left running, and counts if it ever succeeds."""

    def __init__(self, store: LogStore, patience: float) -> None:
        self._store = store
        self._patience = patience
        self._workers = Workers("append", _HUNG_CALLS)
        self._workers.start()
        self._batch: bytes | None = None
        self._attempts: set[Future[None]] = set()

    def append(self, batch: Batch) -> None:
        """One more attempt. Not for two threads at once."""
        if batch.signed.signature != self._batch:
            for attempt in self._attempts:
                attempt.cancel()
            self._batch, self._attempts = batch.signed.signature, set()
        if (
            not any(attempt.done() for attempt in self._attempts)
            and len(self._attempts) < _HUNG_CALLS
        ):
            self._attempts.add(self._workers.submit(partial(self._store.append, batch)))
        done, self._attempts = wait(self._attempts, self._patience, FIRST_COMPLETED)
        if not done:
            raise StoreUnavailableError(f"it gave no answer in {self._patience:.3g} s")
        min(done, key=lambda attempt: attempt.exception() is not None).result()

    def stop(self) -> None:
        self._workers.stop()
