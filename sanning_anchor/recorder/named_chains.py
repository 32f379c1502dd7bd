"""Chains that go on across processes. The link is taken first; then the record is stored."""

import threading
import time
from collections.abc import Callable
from functools import partial

from sanning_anchor._support.retrying import Dependency, pause, remaining, until
from sanning_anchor.errors import DamagedError, StoreUnavailableError
from sanning_anchor.formats.links import NamedLink, named_chain, parse_link
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import from_epoch
from sanning_anchor.plugins.loading import won
from sanning_anchor.plugins.protocols import ChainStore, Link
from sanning_anchor.recorder.outcome import Content, Outcome
from sanning_anchor.recorder.pipeline import Pipeline
from sanning_anchor.recorder.workers import Workers

_REMEMBERED_CHAINS = 4096
_LOCKS = 64


class NamedChains:
    def __init__(self, pipeline: Pipeline, store: ChainStore) -> None:
        self._pipeline = pipeline
        self._store = store
        self._heads: dict[str, tuple[int, str]] = {}
        # Threads of one process take turns rather than race each other at the store.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._workers = Workers("named chain", _LOCKS)

    def link(
        self, outcome: Outcome, content: Content, metadata: bytes, name: str, deadline: float
    ) -> str | None:
        """Builds and signs `outcome` as the chain's next record. Returns why not, if it cannot."""
        store = Dependency("chain store")
        attempt = self._workers.submit(
            partial(self._link, outcome, content, metadata, name, store, until(deadline))
        )
        try:
            error = attempt.exception(remaining(deadline))
        except TimeoutError:
            attempt.cancel()
            cause = "the chain store has not answered"
        else:
            if error is None:
                return None
            cause = store.explain(error)
        return f"no place on the chain {name!r}: {store.error or cause}"

    def stop(self) -> None:
        self._workers.stop()

    def _link(
        self,
        outcome: Outcome,
        content: Content,
        metadata: bytes,
        name: str,
        store: Dependency,
        wanted: Callable[[], bool],
    ) -> None:
        chain = named_chain(self._pipeline.identity.agent_id, name)
        with self._locks[hash(chain) % _LOCKS]:
            head = self._heads.pop(chain, None)
            known = races = 0
            while wanted():
                number, previous_hash = head or store.call(
                    partial(self._next, chain, known), wanted
                )
                offer = partial(
                    self._offer, outcome, content, metadata, name, number, previous_hash
                )
                link = Link(chain, number, store.call(offer, wanted))
                if store.call(partial(won, self._store, link), wanted):
                    if len(self._heads) >= _REMEMBERED_CHAINS:
                        self._heads.clear()
                    self._heads[chain] = number + 1, outcome.payload_hash or ""
                    return
                if races:
                    pause(min(races - 1, 2))
                head, known, races = None, number + 1, races + 1
            raise StoreUnavailableError("other writers kept winning the next link")

    def _next(self, chain: str, known: int) -> tuple[int, str]:
        head = self._store.head(chain, known)
        if head is None:
            return 0, GENESIS
        statement, signed = parse_link(head.data)
        if not (isinstance(statement, NamedLink) and signed.is_by(statement.public_key, "link")):
            raise DamagedError(f"link {head.number} of {chain} is damaged")
        return head.number + 1, statement.envelope["payload_hash"]

    def _offer(
        self,
        outcome: Outcome,
        content: Content,
        metadata: bytes,
        name: str,
        number: int,
        previous_hash: str,
    ) -> bytes:
        identity, key = self._pipeline.identity, self._pipeline.settings.key
        outcome.time = time.time()
        outcome.build(identity.agent_id, content, metadata, previous_hash, name)
        outcome.sign(identity, key.sign)
        statement = NamedLink(
            agent_id=identity.agent_id,
            writer=identity.writer,
            public_key=identity.public_key,
            time=from_epoch(outcome.time),
            number=number,
            chain_key=name,
            previous_hash=previous_hash,
            envelope=outcome.envelope or {},
        )
        return Signed.of("link", statement, key.sign).encode()
