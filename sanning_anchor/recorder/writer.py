"""The stage that seals records into batches and stores them, one batch at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice

from sanning_anchor._support.retrying import Dependency, remaining, until
from sanning_anchor.errors import StoreUnavailableError
from sanning_anchor.formats.batch import MAX_SPAN_SECONDS, Batch, Entry
from sanning_anchor.formats.checkpoint import MAX_LOST, Owner
from sanning_anchor.formats.sealing import Tip, WriterIdentity, seal
from sanning_anchor.formats.times import from_epoch
from sanning_anchor.recorder.appender import Appender
from sanning_anchor.recorder.backlog import Backlog
from sanning_anchor.recorder.ledger import Ledger
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.publisher import Publisher
from sanning_anchor.recorder.settings import Settings
from sanning_anchor.recorder.spool import Spool
from sanning_anchor.recorder.workers import spawn

BATCH_RECORDS = 2048
BATCH_BYTES = 16 * 2**20
_LINGER_SECONDS = 0.03


class Writer:
    """Whatever arrives during one write shares the next."""

    def __init__(
        self,
        settings: Settings,
        identity: WriterIdentity,
        ledger: Ledger,
        destination: Appender | Spool,
        publisher: Publisher | None,
        forward: Callable[[list[Outcome]], None],
    ) -> None:
        self._settings = settings
        self._identity = identity
        self._ledger = ledger
        self._destination = destination
        self._publisher = publisher
        self._forward = forward
        self.store = Dependency("log store")
        self.backlog = Backlog(self.store, settings.timeout)
        self._wake = threading.Condition(threading.Lock())
        self._queue: deque[Outcome] = deque()
        self._lost: dict[str, Owner] = {}
        self._due = 0.0
        self._deadline: float | None = None
        self._number = 0
        self._previous: Tip | None = None
        self.closed = False
        self._thread = spawn("writer", self._run)

    def add(self, outcomes: list[Outcome], more_soon: bool) -> None:
        if refusal := self.backlog.refusal():
            self._ledger.fail(outcomes, refusal)
        with self._wake:
            if not more_soon:
                self._due = 0.0
            elif not self._queue:
                self._due = time.monotonic() + _LINGER_SECONDS
            for outcome in outcomes:
                if outcome.is_gap:
                    self._lose(outcome)
                else:
                    self._queue.append(outcome)
                    self.backlog.add(outcome)
            self._wake.notify()

    def close(self, strays: list[Outcome], deadline: float) -> None:
        """Writes the final checkpoint, which also lists the gaps that never got this far."""
        with self._wake:
            for outcome in strays:
                self._lose(outcome)
            self._deadline = deadline
            self._wake.notify()
        self._thread.join(remaining(deadline))

    def _lose(self, outcome: Outcome) -> None:
        self._lost[outcome.event_id] = Owner(outcome.run_id, outcome.case_id)

    def _run(self) -> None:
        while self._await_work():
            self._write_next()
        deadline = self._deadline or 0.0
        while not self.closed and remaining(deadline):
            if not self._write_next(until(deadline)):
                break

    def _await_work(self) -> bool:
        """False once it is time to close."""
        with self._wake:
            while self._deadline is None:
                if not self._queue and not self._lost:
                    self._wake.wait()
                elif wait := remaining(self._due):
                    self._wake.wait(wait)
                else:
                    return True
            return False

    def _take(self) -> list[Outcome]:
        """The records that fit the next batch. Gaps on the way become losses."""
        taken: list[Outcome] = []
        weight, earliest, latest = 0, float("inf"), 0.0
        with self._wake:
            while self._queue and len(taken) < BATCH_RECORDS:
                outcome = self._queue[0]
                if outcome.is_gap:
                    self._lose(outcome)
                    self.backlog.remove([self._queue.popleft()])
                    continue
                weight += outcome.weight
                earliest, latest = min(earliest, outcome.time), max(latest, outcome.time)
                if taken and (weight > BATCH_BYTES or latest - earliest >= MAX_SPAN_SECONDS):
                    break
                taken.append(self._queue.popleft())
            self.backlog.in_hand = sum(outcome.weight for outcome in taken)
        return taken

    def _write_next(self, closing: Callable[[], bool] | None = None) -> bool:
        outcomes = self._take()

        def wanted() -> bool:
            if outcomes:
                return any(outcome.status == "pending" for outcome in outcomes)
            # News of a loss gives way to the next batch, which repeats it.
            return closing() if closing else self._deadline is None and not self._queue

        started = time.monotonic()
        try:
            self._await_claim(wanted, bool(outcomes))
            # Were a record stored ahead of the news of a loss, a crash would look like theft.
            while (lost := self._losses()) and len(lost) == MAX_LOST:
                self._store([], lost, False, wanted)
            drained = self._store(outcomes, lost, closing is not None and not self._queue, wanted)
        except BaseException as error:
            self._give_up(outcomes, self.store.explain(error))
            return False
        for outcome in outcomes:
            outcome.content, outcome.drained = None, drained
        with self._wake:
            self.backlog.remove(outcomes)
            self.backlog.progressed(time.monotonic() - started)
        self._forward(outcomes)
        return True

    def _losses(self) -> dict[str, Owner]:
        with self._wake:
            return dict(islice(self._lost.items(), MAX_LOST))

    def _store(
        self,
        outcomes: list[Outcome],
        lost: dict[str, Owner],
        final: bool,
        wanted: Callable[[], bool],
    ) -> threading.Event | None:
        """Stores one batch. If the spool took it, returns the event of its being drained."""
        batch = self.store.call(partial(self._seal, outcomes, lost, final), wanted)
        self._number += 1
        drained = self.store.call(partial(self._destination.append, batch), wanted)
        self._previous = Tip.of(batch)
        self.closed = final
        with self._wake:
            for event_id in lost:
                del self._lost[event_id]
        if self._publisher and drained is None:
            self._publisher.stored(batch)
        return drained

    def _await_claim(self, wanted: Callable[[], bool], has_records: bool) -> None:
        """Fail-closed stores nothing as an unclaimed writer, unless a spool can hold the claim."""
        settings, publisher = self._settings, self._publisher
        parks = settings.spool is not None and settings.chain_store_place == "own"
        if publisher and settings.fail_closed and has_records and not parks:
            while not publisher.claimed.wait(0.05):
                if not wanted():
                    raise StoreUnavailableError("this writer has no number from the chain store")

    def _seal(self, outcomes: list[Outcome], lost: dict[str, Owner], final: bool) -> Batch:
        times = [outcome.time for outcome in outcomes] or [time.time()]
        return seal(
            self._identity,
            self._settings.key.sign,
            number=self._number,
            previous=self._previous,
            entries=[
                Entry(each.envelope_bytes or b"", each.event_bytes or b"", each.content)
                for each in outcomes
            ],
            owners={(outcome.run_id, outcome.case_id) for outcome in outcomes},
            period=(from_epoch(min(times)), from_epoch(max(times))),
            lost=lost,
            final=final,
        )

    def _give_up(self, outcomes: list[Outcome], error: str) -> None:
        self._ledger.fail(outcomes, error)
        with self._wake:
            for outcome in outcomes:
                self._lose(outcome)
            self.backlog.remove(outcomes)
            self.backlog.failed()
            if not outcomes:
                # Only news was refused, so there is no hurry to try again.
                self._wake.wait_for(lambda: self._queue or self._deadline is not None, 1)
