"""A second store that takes batches while the log store will not."""

import threading
from collections import deque
from typing import NamedTuple

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import is_lasting, pause, remaining
from sanning_anchor.errors import StoreError, StoreUnavailableError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.plugins.loading import chain_store_beside
from sanning_anchor.plugins.protocols import BatchRef, LogStore, Selection
from sanning_anchor.recorder.appender import Appender
from sanning_anchor.recorder.publisher import Publisher
from sanning_anchor.recorder.warning import Warnings
from sanning_anchor.recorder.workers import spawn
from sanning_anchor.storage.transfer import copy

_STORE_PATIENCE_SECONDS = 2.0
_CATCH_UP_SECONDS = 0.5
_RETRY_LEFTOVERS_SECONDS = 5.0


class _Spooled(NamedTuple):
    writer: str
    number: int
    start: str
    drained: threading.Event


class Spool:
    """Once a batch is spooled, later ones queue behind it until it is drained.

    The log store thus always holds an unbroken start of the writer's chain, and an undrained
    spool reads as a writer that has not closed.
    """

    def __init__(
        self,
        store: LogStore,
        spool: LogStore,
        timeout: float,
        publisher: Publisher | None,
        warnings: Warnings,
    ) -> None:
        self._store = Appender(store, min(_STORE_PATIENCE_SECONDS, timeout / 4))
        self._spool = spool
        self._spool_appender = Appender(spool, timeout / 2)
        self._publisher = publisher
        self._warnings = warnings
        self._changed = threading.Condition()
        self._waiting: deque[_Spooled] = deque()
        self._refs: dict[int, BatchRef] = {}
        self._drained = 0
        self._failures = 0
        self._store_is_back = False
        self._stopping = False
        self._final: Batch | None = None
        spawn("spool", self._drain)

    def append(self, batch: Batch) -> threading.Event | None:
        """None if the log store took it; else an event that is set once it has."""
        checkpoint = batch.checkpoint
        if checkpoint.final:
            self._final = batch
        self._let_drain_gain()
        refused = False
        if not self._waiting:
            try:
                self._store.append(batch)
            except BaseException as error:
                self._warnings.warn(f"spooling, as the log store failed: {describe(error)}")
                self._store_is_back, refused = False, is_lasting(error)
            else:
                return None
        try:
            self._spool_appender.append(batch)
        except BaseException as error:
            # The batch is given up only when both have refused for good.
            kind = StoreError if refused and is_lasting(error) else StoreUnavailableError
            raise kind(f"and so did the spool: {describe(error)}") from None
        drained = threading.Event()
        with self._changed:
            self._waiting.append(
                _Spooled(checkpoint.writer, checkpoint.batch, checkpoint.interval_start, drained)
            )
            self._changed.notify_all()
        return drained

    def _let_drain_gain(self) -> None:
        """Two out for each one in, or a busy writer would never leave the spool."""
        with self._changed:
            target = self._drained + 2
            self._changed.wait_for(
                lambda: not (self._waiting and self._store_is_back) or self._drained >= target,
                _CATCH_UP_SECONDS,
            )

    def _drain(self) -> None:
        failures_in_a_row = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._stopping)
                if self._stopping:
                    return
            try:
                self._drain_one(self._waiting[0])
                failures_in_a_row = 0
            except BaseException as error:
                self._warnings.warn(f"the spool is not drained yet: {describe(error)}")
                with self._changed:
                    self._store_is_back = False
                    self._failures += 1
                    self._changed.notify_all()
                pause(failures_in_a_row)
                failures_in_a_row += 1

    def _drain_one(self, spooled: _Spooled) -> None:
        if spooled.number not in self._refs:
            found = self._spool.find(Selection(start=spooled.start))
            self._refs = {ref.number: ref for ref in found if ref.writer == spooled.writer}
        batch = self._spool.read(self._refs[spooled.number])
        if batch.problems:
            raise StoreError(f"the spool is damaged: {batch.problems[0]}")
        self._store.append(batch)
        if self._publisher:
            self._publisher.stored(batch)
        spooled.drained.set()
        with self._changed:
            self._waiting.popleft()
            self._drained += 1
            self._store_is_back = True
            self._changed.notify_all()

    def finish_draining(self, deadline: float) -> bool:
        """Whether all is drained. Stops waiting once a fresh attempt has failed."""
        with self._changed:
            enough = self._failures + 2
            self._changed.wait_for(
                lambda: not self._waiting or self._failures >= enough, remaining(deadline)
            )
            if self._waiting:
                self._warnings.warn(
                    f"{len(self._waiting)} batches stay in the spool; the next anchorer on it "
                    "drains them, and so does: sanning-anchor copy SPOOL STORE"
                )
            return not self._waiting

    def park_links(self) -> None:
        chains = chain_store_beside(self._spool, None)
        if self._publisher and self._final and chains:
            self._publisher.park(chains, self._final)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._store.stop()
        self._spool_appender.stop()


class Leftovers:
    """Drains what earlier processes left in the spool, in the background."""

    def __init__(self, store: LogStore, spool: LogStore, agent_id: str, warnings: Warnings) -> None:
        self._closing = threading.Event()

        def drain() -> None:
            last_try = False
            while not last_try:
                last_try = self._closing.is_set()
                try:
                    for problem in copy(spool, store, agent=agent_id, jobs=1, timeout=0).problems:
                        warnings.warn(f"the spool is damaged: {problem}")
                    return
                except BaseException as error:
                    warnings.warn(f"the spool is not drained yet: {describe(error)}")
                self._closing.wait(_RETRY_LEFTOVERS_SECONDS)

        self._thread = spawn("leftovers", drain)

    def close(self, deadline: float) -> None:
        self._closing.set()
        self._thread.join(remaining(deadline))
