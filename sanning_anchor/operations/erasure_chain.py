"""Reads and extends the chains on which agents' erasures and holds are signed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor._support.retrying import retried
from sanning_anchor.checks.trust import KeyLike, Trust
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.links import CLAIMS, ERASURES, Erasure, Hold, parse_link, slug
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import now
from sanning_anchor.operations.case_survey import Survey
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import ChainStore, Link, Signer
from sanning_anchor.recorder.key import Key, key_at
from sanning_anchor.storage.chains import agent_slugs, links_of
from sanning_anchor.storage.opening import OpenStore

RETRY_SECONDS = 30


@dataclass(frozen=True)
class Unreadable:
    """A link that is missing, damaged or forged. It may have been a hold on any case."""

    chain: str
    number: int


class ErasureChain:
    """One agent's chain of erasures and holds, as far as it has been read."""

    def __init__(self, store: ChainStore, agent_slug: str) -> None:
        self.store, self.name = store, f"{agent_slug}/{ERASURES}"
        self.statements: list[Erasure | Hold | Unreadable] = []
        self.length = 0
        self.read_on()

    def read_on(self) -> None:
        for link in links_of(self.store, self.name, self.length):
            if link.number > self.length:
                self.statements.append(Unreadable(self.name, self.length))
            self.statements.append(_statement_of(link))
            self.length = link.number + 1


def _statement_of(link: Link) -> Erasure | Hold | Unreadable:
    try:
        statement, signed = parse_link(link.data)
    except DamagedError:
        return Unreadable(link.chain, link.number)
    if (
        isinstance(statement, Erasure | Hold)
        and (statement.chain, statement.number) == link[:2]
        and signed.is_by(statement.public_key, "link")
    ):
        return statement
    return Unreadable(link.chain, link.number)


class Operator:
    """Someone who signs erasures and holds, and what they take others' links to say.

    Any hold stops an erasure, whoever signed it. A release or an earlier erasure counts only under
    the operator's own key or a trusted one, and a release also under the key of its hold.
    """

    def __init__(self, key: Key, trust: Trust, stores: list[ChainStore]) -> None:
        """Links are read from all of `stores`, and added to the first."""
        self._key, self._trust, self.store = key, trust, stores[0]
        self.public_key = key.public_key
        places = [(store, agent) for store in stores for agent in agent_slugs(store)]
        chains = prefetch(lambda place: ErasureChain(*place), places)
        self._chains = {(id(chain.store), chain.name): chain for chain in chains}

    def _chain(self, agent_id: str) -> ErasureChain:
        place = id(self.store), f"{slug(agent_id)}/{ERASURES}"
        if place not in self._chains:
            self._chains[place] = ErasureChain(self.store, slug(agent_id))
        return self._chains[place]

    def _counts(self, statement: Erasure | Hold) -> bool:
        return statement.public_key == self.public_key or (
            bool(self._trust.keys)
            and not self._trust.objection(statement.public_key, statement.agent_id, statement.time)
        )

    def require_trusted(self, agent_id: str) -> None:
        """Raises `UsageError` if keys were given, and by them the signer cannot speak for it."""
        if objection := self._trust.objection(self.public_key, agent_id, now()):
            raise UsageError(f"this would not count: {objection}")

    def erasures(self) -> Iterator[Erasure]:
        for chain in self._chains.values():
            yield from (s for s in chain.statements if isinstance(s, Erasure) and self._counts(s))

    def holds_on(self, case_slug: str) -> dict[str, list[Hold | Unreadable]]:
        """What stands in the way of erasing a case, by the name of the chain."""
        holds: dict[str, list[Hold | Unreadable]] = {}
        for chain in self._chains.values():
            standing: list[Hold | Unreadable] = []
            for each in chain.statements:
                if isinstance(each, Unreadable):
                    standing.append(each)
                elif isinstance(each, Hold) and slug(each.case_id) == case_slug:
                    if not each.released:
                        standing.append(each)
                    elif self._counts(each):
                        standing = []
                    else:
                        standing = [held for held in standing if not _same_key(held, each)]
            if standing:
                holds.setdefault(chain.name, []).extend(standing)
        return holds

    def try_sign(self, kind: type[Erasure | Hold], agent_id: str, **members: Any) -> bool:
        """Adds a link. False if another came first, which has then been read."""
        chain = self._chain(agent_id)
        statement = kind(
            agent_id=agent_id,
            public_key=self.public_key,
            time=now(),
            number=chain.length,
            **members,
        )
        signed = retried(partial(Signed.of, "link", statement, self._key.sign), RETRY_SECONDS)
        link = Link(chain.name, chain.length, signed.encode())
        if retried(partial(loading.try_create_link, self.store, link), RETRY_SECONDS):
            chain.statements.append(statement)
            chain.length += 1
            return True
        chain.read_on()
        if chain.length == link.number:
            raise DamagedError(f"link {link.number} of {chain.name} exists, but is not listed")
        return False

    def sign(self, kind: type[Erasure | Hold], agent_id: str, **members: Any) -> None:
        while not self.try_sign(kind, agent_id, **members):
            pass


def _same_key(held: Hold | Unreadable, release: Hold) -> bool:
    return isinstance(held, Hold) and held.public_key == release.public_key


@contextmanager
def operating(
    store: OpenStore,
    survey: Survey,
    signer: loading.Location | Signer,
    keys: KeyLike | Iterable[KeyLike],
    chain_store: loading.Location | ChainStore | None,
) -> Iterator[Operator]:
    """Opens the signer and the chain store. Raises `UsageError` if the latter is not at hand."""
    with ExitStack() as opened:
        separate = opened.enter_context(loading.chain_store_at(chain_store))
        stores = [each for each in (separate, store.chains) if each is not None]
        if not stores or (survey.needs_chain_store and separate is None):
            raise UsageError(
                "erasures and holds are kept in the chain store, which is not at this location: "
                "give it with --chain-store"
            )
        yield Operator(opened.enter_context(key_at(signer)), Trust(keys), stores)


def agent_named(store: ChainStore, agent_slug: str) -> str | None:
    """The id of the agent with this slug, if it has a claim."""
    claim = store.head(f"{agent_slug}/{CLAIMS[2]}")
    try:
        agent_id = parse_link(claim.data)[0].agent_id if claim else None
    except DamagedError:
        return None
    return agent_id if agent_id and slug(agent_id) == agent_slug else None
