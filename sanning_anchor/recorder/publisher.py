"""Claims the writer's number and publishes its heads, off everyone's path."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import Dependency, pause, remaining
from sanning_anchor.errors import DamagedError, WitnessError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.links import (
    Claim,
    Head,
    LeaseBounds,
    Statement,
    Timestamp,
    claims_chain,
    heads_chain,
    parked_chain,
    parse_link,
)
from sanning_anchor.formats.sealing import WriterIdentity
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import now
from sanning_anchor.plugins.loading import won
from sanning_anchor.plugins.protocols import ChainStore, Link
from sanning_anchor.recorder.settings import Settings
from sanning_anchor.recorder.warning import Warnings
from sanning_anchor.recorder.workers import Workers, spawn
from sanning_anchor.storage.chains import last_claims

HEAD_SECONDS = 10.0
_WITNESS_SECONDS = 5.0


class Publisher:
    """A head only ever names a batch that the log store holds."""

    def __init__(
        self, settings: Settings, identity: WriterIdentity, store: ChainStore, warnings: Warnings
    ) -> None:
        self._settings = settings
        self._identity = identity
        self._store = store
        self._warnings = warnings
        self.chain_store = Dependency("chain store")
        self.claimed = threading.Event()
        self._wake = threading.Condition()
        self._unpublished: Batch | None = None
        self._deadline: float | None = None
        self._heads = 0
        self._closing_head_published = False
        self._witness_calls = Workers("witness", 2)
        if settings.witness:
            self._witness_calls.start()
        self._thread = spawn("publisher", self._run)

    def stored(self, batch: Batch) -> None:
        with self._wake:
            self._unpublished = Batch(batch.signed, b"", ())
            if not self._heads or self._deadline:
                self._wake.notify()

    def close(self, deadline: float) -> None:
        with self._wake:
            self._deadline = deadline
            self._wake.notify()
        self._thread.join(remaining(deadline))

    def park(self, spool: ChainStore, final: Batch) -> None:
        """Leaves in the spool what the chain store did not take, for whoever drains it."""
        statements: list[Statement] = []
        if not self.claimed.is_set():
            statements.append(
                Claim(
                    **self._author(), number=None, previous_writer=None, lease=self._identity.lease
                )
            )
        if not self._closing_head_published:
            statements.append(self._head(final, None))
        chain = parked_chain(self._identity.agent_id, self._identity.writer)
        for number, statement in enumerate(statements):
            spool.create(Link(chain, number, self._signed(statement)))

    def _author(self) -> dict[str, Any]:
        me = self._identity
        return {
            "agent_id": me.agent_id,
            "writer": me.writer,
            "public_key": me.public_key,
            "time": now(),
            "certificate": me.certificate,
        }

    def _signed(self, statement: Statement) -> bytes:
        return Signed.of("link", statement, self._settings.key.sign).encode()

    def _open(self) -> bool:
        return self._deadline is None or remaining(self._deadline) > 0

    def _persist(self, action: Callable[[], object]) -> bool:
        """Even a refusal is tried again, slowly, while the writer lives: grants get mended."""
        while True:
            try:
                self.chain_store.call(action, self._open)
            except BaseException as error:
                self._warnings.warn(self.chain_store.explain(error))
                with self._wake:
                    if self._deadline is not None:
                        return False
                    self._wake.wait_for(lambda: self._deadline is not None, 1)
            else:
                return True

    def _run(self) -> None:
        if self._persist(partial(self._claim, {})):
            self.claimed.set()
            while batch := self._next_batch():
                head = self._head(batch, self._heads)
                if not self._persist(partial(self._publish, head)):
                    break
                self._heads += 1
                self._closing_head_published = head.final
        self._witness_calls.stop()

    def _claim(self, offered: dict[int, bytes]) -> None:
        """`offered` outlives a failed attempt, whose link may have arrived all the same."""
        chain = claims_chain(self._identity.agent_id)
        number, races = max(offered, default=0), 0
        while not (number in offered and won(self._store, Link(chain, number, offered[number]))):
            if offered:
                pause(min(races, 2))
                races += 1
            head = self._store.head(chain, number)
            number = head.number + 1 if head else 0
            offered[number] = self._signed(self._claim_after(head))

    def _claim_after(self, head: Link | None) -> Claim:
        before, lease = last_claims(self._store, head), self._identity.lease
        bounds = LeaseBounds.after(before).including(lease)
        known = max((claim.format_1_claims for claim in before), default=0)
        old = self._store.head(claims_chain(self._identity.agent_id, 1), known)
        return Claim(
            **self._author(),
            number=head.number + 1 if head else 0,
            previous_writer=_writer_of(head),
            lease=lease,
            horizon=bounds.horizon,
            lag=bounds.lag,
            parked_writers=tuple(claim.writer for claim in before if claim.number is None),
            format_1_claims=max(known, old.number + 1 if old else 0),
        )

    def _publish(self, head: Head) -> None:
        """Ed25519 is deterministic, so a retry offers the same bytes."""
        chain = heads_chain(head.agent_id, head.writer)
        if not won(self._store, Link(chain, self._heads, self._signed(head))):
            self._warnings.warn(
                f"the chain store already holds another link {self._heads} of {chain}"
            )

    def _next_batch(self) -> Batch | None:
        due = time.monotonic() + (HEAD_SECONDS if self._heads else 0)
        with self._wake:
            while self._deadline is None and (remaining(due) or not self._unpublished):
                self._wake.wait(remaining(due) or HEAD_SECONDS)
            batch, self._unpublished = self._unpublished, None
            return batch

    def _head(self, batch: Batch, number: int | None) -> Head:
        return Head(
            **self._author(),
            number=number,
            checkpoint=batch.mark,
            final=batch.checkpoint.final,
            witness=self._timestamp(batch) if number is not None else None,
        )

    def _timestamp(self, batch: Batch) -> Timestamp | None:
        witness = self._settings.witness
        if witness is None:
            return None
        patience = min(_WITNESS_SECONDS, self._settings.timeout / 4)
        if self._deadline is not None:
            patience = min(patience, remaining(self._deadline) / 2)
        call = self._witness_calls.submit(partial(witness.timestamp, batch.signed.body))
        try:
            token = call.result(patience)
            if not isinstance(token, bytes):
                raise WitnessError("timestamp() must give bytes")
            return Timestamp(witness.kind, token)
        except BaseException as error:
            call.cancel()
            self._warnings.warn(
                f"a head has no timestamp, as the witness failed: {describe(error)}"
            )
            return None


def _writer_of(claim: Link | None) -> str | None:
    """A damaged claim is for `verify` to report; it must not keep a new writer out."""
    try:
        return parse_link(claim.data)[0].writer if claim else None
    except DamagedError:
        return None
