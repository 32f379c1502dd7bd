"""One writer: the stages of one anchorer in one process, wired together."""

import asyncio
import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import Dependency, remaining
from sanning_anchor.formats.lease import Lease
from sanning_anchor.formats.sealing import WriterIdentity
from sanning_anchor.formats.times import now, shifted
from sanning_anchor.recorder.appender import Appender
from sanning_anchor.recorder.backlog import Backlog
from sanning_anchor.recorder.ledger import Ledger
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.publisher import Publisher
from sanning_anchor.recorder.run_chain import RunChain
from sanning_anchor.recorder.settings import Settings
from sanning_anchor.recorder.signing import Signing
from sanning_anchor.recorder.spool import Spool
from sanning_anchor.recorder.warning import Warnings
from sanning_anchor.recorder.workers import spawn
from sanning_anchor.recorder.writer import Writer

if TYPE_CHECKING:
    from sanning_anchor.recorder.delivery import Delivery


_GRACE_SECONDS = 0.5
_OVERTIME_SECONDS = 3.0
_ROOM_POLL_SECONDS = 0.002


class Pipeline:
    """Starts its threads and claims a number at the first record: unused, it leaves nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.identity = WriterIdentity(
            settings.agent_id,
            settings.environment,
            settings.key.public_key,
            settings.chain_store_place,
            Lease(now(), shifted(now(), 3600)),
        )
        self.warnings = Warnings()
        self.ledger = Ledger(self.warnings)
        self.closed = False
        self._pid = os.getpid()
        # A gap is logged under this lock, and a logging handler may itself record.
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._signing: Signing | None = None
        self._writer: Writer | None = None
        self._destination: Appender | Spool | None = None
        self._publisher: Publisher | None = None
        self._delivery: Delivery | None = None
        self._finalizer: Any = None
        self._backlogs: list[Backlog] = []
        self._dependencies: list[Dependency] = []

    def expect(self, outcome: Outcome) -> bool:
        """Has `close` answer for a slot that leaves a trace before `submit`. False if closed."""
        with self._lock:
            if not self.closed:
                self.ledger.admit(outcome)
                if self._signing is None:
                    self._start()
            return not self.closed

    def submit(self, outcome: Outcome, error: str | None = None) -> None:
        """Hands a slot over; with `error`, as a gap, even if it was handed over. Never waits."""
        with self._lock:
            self.ledger.admit(outcome)
            if self.closed:
                if outcome.event_bytes and self.settings.key.in_process:
                    outcome.sign(self.identity, self.settings.key.sign)
                self.ledger.fail([outcome], error or "the anchorer was already closed")
                return
            if error:
                self.ledger.fail([outcome], error)
                if not outcome.is_gap:
                    return
                # A copy, as another thread may have the slot in hand.
                outcome = outcome.without_bytes()
            (self._signing or self._start()).add(outcome)

    def open_run(
        self, root_id: str, case_id: str | None, actor: str | None, results: list[Outcome]
    ) -> RunChain:
        """Starts the chain of one run. The outcome of each of its records goes into `results`."""
        return RunChain(self, root_id, case_id, actor, results)

    def report_gap(self, event_type: str, case_id: str | None, error: str) -> Outcome:
        """Reports a record that could not even be given a place in its run."""
        outcome = Outcome(event_type, None, case_id)
        self.submit(outcome, error)
        return outcome

    def _must_wait(self) -> bool:
        for backlog in self._backlogs:
            if backlog.is_worth_waiting_for():
                self._hurry()
                return True
        return False

    def make_room(self) -> None:
        """Slows the caller to the pace of the slowest stage that is healthy."""
        while self._must_wait():
            time.sleep(_ROOM_POLL_SECONDS)

    async def amake_room(self) -> None:
        while self._must_wait():
            await asyncio.sleep(_ROOM_POLL_SECONDS)

    def _hurry(self) -> None:
        if self._signing:
            self._signing.hurry()

    def _watch(self, outcomes: Sequence[Outcome], callback: Callable[[], object]) -> bool:
        """Has them written at once. False, with no call back, if none is pending."""
        watching = self.ledger.watch(outcomes, callback)
        if watching:
            self._hurry()
        return watching

    def wait(self, outcomes: Sequence[Outcome], seconds: float) -> bool:
        settled = threading.Lock()
        settled.acquire()
        return not self._watch(outcomes, settled.release) or settled.acquire(timeout=seconds)

    def settle(self, outcomes: Sequence[Outcome], seconds: float | None = None) -> None:
        """Waits until none is pending, making gaps of those that take too long."""
        if not self.wait(outcomes, self.settings.timeout if seconds is None else seconds):
            self._expire(outcomes)

    async def asettle(self, outcomes: Sequence[Outcome]) -> None:
        loop, settled = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            # The loop may have closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(settled.set)

        if self._watch(outcomes, wake):
            try:
                async with asyncio.timeout(self.settings.timeout):
                    await settled.wait()
            except TimeoutError:
                self._expire(outcomes)

    def _expire(self, outcomes: Sequence[Outcome]) -> None:
        causes = (dependency.error for dependency in self._dependencies)
        cause = next(filter(None, causes), "a store, the signer or the plane has not answered")
        self.ledger.fail(outcomes, f"not confirmed within {self.settings.timeout:g} s; {cause}")

    def _start(self) -> Signing:
        settings = self.settings
        atexit.register(self.close)
        if "multiprocessing.util" in sys.modules:
            # A multiprocessing child exits without running atexit.
            self._finalizer = sys.modules["multiprocessing.util"].Finalize(
                None, self.close, exitpriority=0
            )
        after_storing: Callable[[list[Outcome]], None] = self.ledger.deliver
        if settings.plane:
            from sanning_anchor.recorder.delivery import Delivery, Enrolment

            enrolment = Enrolment(
                settings.plane, settings.agent_id, settings.key, settings.previous_key
            )
            self._delivery = Delivery(enrolment, self.ledger, settings.timeout)
            self._backlogs.append(self._delivery.backlog)
            after_storing = self._delivery.add
        if settings.log_store is not None:
            self._writer = self._start_writer(settings, after_storing)
        after_signing = self._writer or self._delivery
        assert after_signing is not None
        self._signing = Signing(settings, self.identity, self.ledger, after_signing.add)
        self._backlogs.append(self._signing.backlog)
        self._dependencies.insert(0, self._signing.backlog.dependency)
        if self._delivery:
            self._dependencies.append(self._delivery.backlog.dependency)
        return self._signing

    def _start_writer(self, settings: Settings, forward: Callable[[list[Outcome]], None]) -> Writer:
        assert settings.log_store is not None
        if settings.chain_store is not None:
            self._publisher = Publisher(
                settings, self.identity, settings.chain_store, self.warnings
            )
        if settings.spool is None:
            self._destination = Appender(settings.log_store, settings.timeout / 3)
        else:
            self._destination = Spool(
                settings.log_store, settings.spool, settings.timeout, self._publisher, self.warnings
            )
        writer = Writer(
            settings, self.identity, self.ledger, self._destination, self._publisher, forward
        )
        self._backlogs.append(writer.backlog)
        self._dependencies.append(writer.store)
        if self._publisher:
            self._dependencies.append(self._publisher.chain_store)
        return writer

    def close(self) -> None:
        """Takes `timeout` seconds at most, and a moment more to sign for what that cost.

        The work has its own thread, so Ctrl-C cannot leave it half done, and neither a plugin
        that hangs nor a lock that a signal handler's thread holds can keep the caller.
        """
        if os.getpid() != self._pid:
            return
        try:
            closer = spawn("close", self._close)
        except RuntimeError:
            # Python may refuse a thread at exit.
            self._close()
            return
        closer.join(self.settings.timeout + _OVERTIME_SECONDS)
        if closer.is_alive():
            self.warnings.warn("closing ran out of time, and goes on in the background")

    def _close(self) -> None:
        with self._closing:
            with self._lock:
                running, self.closed = self._signing and not self.closed, True
                pending = self.ledger.pending()
            if running:
                self._shut_down(pending, time.monotonic() + self.settings.timeout)

    def _shut_down(self, pending: list[Outcome], deadline: float) -> None:
        assert self._signing is not None
        self.settle(pending, remaining(deadline))
        unstored = [each for each in pending if each.is_gap and each.content is not None]
        strays = self._signing.stop() + unstored
        if self._delivery:
            self._delivery.stop()
        if self._writer:
            self._close_writer(
                self._writer, strays, max(deadline, time.monotonic() + _GRACE_SECONDS)
            )
        atexit.unregister(self.close)
        if self._finalizer:
            self._finalizer.cancel()

    def _close_writer(self, writer: Writer, strays: list[Outcome], deadline: float) -> None:
        writer.close(strays, deadline)
        if not writer.closed:
            cause = writer.store.error or "the log store has not answered"
            self.warnings.warn(f"this writer will verify as never closed: {cause}")
        spool = self._destination if isinstance(self._destination, Spool) else None
        reachable = spool.finish_draining(deadline) if spool else writer.closed
        if self._publisher:
            # The log store's own location is not worth waiting for when it has just failed.
            hopeless = not reachable and self.settings.chain_store_place == "own"
            self._publisher.close(time.monotonic() if hopeless else deadline)
        if spool and writer.closed and self.settings.chain_store_place == "own":
            try:
                spool.park_links()
            except BaseException as error:
                self.warnings.warn(f"the spool did not take the closing head: {describe(error)}")
        if self._destination:
            self._destination.stop()
