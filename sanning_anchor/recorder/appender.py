"""Appends to a log store without trusting it to return."""

from functools import partial
from queue import Empty, SimpleQueue

from sanning_anchor.errors import StoreUnavailableError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.plugins.protocols import LogStore
from sanning_anchor.recorder.workers import Workers

_HUNG_CALLS = 8

_Answers = SimpleQueue[BaseException | None]


class Appender:
    """An attempt that takes too long is left running, and counts if it ever succeeds."""

    def __init__(self, store: LogStore, patience: float) -> None:
        self._store = store
        self._patience = patience
        self._workers = Workers("append", _HUNG_CALLS)
        self._workers.start()
        self._signature = b""
        self._answers = _Answers()

    def append(self, batch: Batch) -> None:
        """One more attempt. Not for two threads at once."""
        if batch.signed.signature != self._signature:
            self._signature, self._answers = batch.signed.signature, _Answers()
        if self._answers.empty() and self._workers.unfinished < _HUNG_CALLS:
            self._workers.run(partial(self._attempt, batch, self._answers))
        try:
            error = self._answers.get(timeout=self._patience)
        except Empty:
            raise StoreUnavailableError(f"it gave no answer in {self._patience:.3g} s") from None
        if error:
            raise error

    def _attempt(self, batch: Batch, answers: _Answers) -> None:
        try:
            self._store.append(batch)
        except BaseException as error:
            answers.put(error)
        else:
            answers.put(None)

    def stop(self) -> None:
        self._workers.stop()
