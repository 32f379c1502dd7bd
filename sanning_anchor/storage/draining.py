"""Moves what a spool holds to the log store, in an order that never looks like tampering."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby

from sanning_anchor.errors import ConfigurationError, DamagedError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.checkpoint import Checkpoint
from sanning_anchor.formats.links import chains_prefix, claims_chain, is_parked, parse_link
from sanning_anchor.plugins.loading import objects_of, prepare, supports, try_create_link
from sanning_anchor.plugins.protocols import (
    BatchRef,
    ChainStore,
    Drainable,
    Link,
    LogStore,
    Selection,
)
from sanning_anchor.storage.chains import links_of

_MARKER_KEY = "sanning-spool.json"
_MARKER = b'{"role":"spool"}\n'
_LINEAGE_DIGITS = 10


def writer_ids() -> Iterator[str]:
    """Ids for the writers of one anchorer in one process. They sort in order, in one lineage."""
    first = int.from_bytes(os.urandom(8)) & ~(1 << 23)
    yield from (f"{number:016x}" for number in count(first))


def lineage_of(writer: str) -> str:
    """What the writers share that a run may go on across."""
    return writer[:_LINEAGE_DIGITS]


def prepare_spool(spool: LogStore, agent_id: str) -> None:
    """Marks a store as a spool. Raises `ConfigurationError` if it is the agent's log store."""
    if supports(spool, ChainStore) and any(
        spool.head(claims_chain(agent_id, version)) for version in (1, 2)
    ):
        raise ConfigurationError("it is a log store, and draining would empty it")
    prepare(spool)
    if (objects := objects_of(spool)) is not None:
        objects.put_if_absent(_MARKER_KEY, _MARKER)


def is_spool(store: LogStore) -> bool:
    """Whether an anchorer has used it as a spool, and none as a log store."""
    objects = objects_of(store)
    if objects is None or not objects.get(_MARKER_KEY, None, 1):
        return False
    return not supports(store, ChainStore) or all(is_parked(link.chain) for link in store.links())


def read_whole(store: LogStore, ref: BatchRef) -> Batch:
    """Raises `DamagedError` on any doubt: moving a batch must not make it look sound."""
    if ref.problem:
        raise DamagedError(ref.problem)
    batch = store.read(ref)
    if batch.problems:
        raise DamagedError(batch.problems[0])
    return batch


def holds(store: LogStore, checkpoint: Checkpoint, number: int) -> bool:
    """Whether `store` lists that batch of the checkpoint's writer."""
    lease = checkpoint.lease
    start, end = (lease.start, lease.end) if lease else (None, None)
    found = store.find(Selection(checkpoint.agent_id, start=start, end=end))
    return any((ref.writer, ref.number) == (checkpoint.writer, number) for ref in found)


def place_parked(store: ChainStore, link: Link) -> bool:
    """Puts a parked link at the end of the chain that it was meant for. False if it is there."""
    chain = parse_link(link.data)[0].chain
    held = links_of(store, chain)
    if any(each.data == link.data for each in held):
        return False
    number = held[-1].number + 1 if held else 0
    while not try_create_link(store, Link(chain, number, link.data)):
        number += 1
    return True


@dataclass
class Drain:
    """One pass over a spool. Several processes may drain one spool at once.

    What the log store has taken is removed, if the spool is `Drainable`.
    """

    spool: LogStore
    store: LogStore
    chains: ChainStore | None
    """Where parked links go. With None they stay."""
    agent: str | None
    leave: Callable[[str], bool] = lambda lineage: False
    """Whether a lineage is not to be touched."""
    whole_writers_only: bool = True
    """Leaves batches whose writer's earlier ones are not in the store, which may be another."""
    moved: int = 0
    problems: list[str] = field(default_factory=list)

    def run(self) -> None:
        """Raises what the stores raise. It can then be run again."""
        self.problems.clear()
        # Read first and placed last, so that no head arrives ahead of its batch.
        links = self._parked_links()
        unfinished = set()
        for lineage, refs in groupby(self._batches(), lambda ref: lineage_of(ref.writer)):
            if self.leave(lineage) or not self._move_batches(refs):
                unfinished.add(lineage)
        for link in links:
            if lineage_of(link.chain.rpartition("/")[2]) not in unfinished:
                self._move_link(link)
        if supports(self.spool, Drainable):
            self.spool.tidy()

    def _parked_links(self) -> list[Link]:
        if self.chains is None or not supports(self.spool, ChainStore):
            return []
        links = self.spool.links(chains_prefix(self.agent))
        # A link with no bytes was removed after it was listed.
        return sorted(link for link in links if is_parked(link.chain) and link.data)

    def _list(self) -> list[BatchRef]:
        found = self.spool.find(Selection(self.agent))
        return sorted(found, key=lambda ref: (ref.writer, ref.number))

    def _batches(self) -> list[BatchRef]:
        """Lists twice: a listing made during writing can show a batch but miss an earlier one."""
        newest = {lineage_of(ref.writer): (ref.writer, ref.number) for ref in self._list()}
        refs = [
            ref
            for ref in (self._list() if newest else ())
            if (ref.writer, ref.number) <= newest.get(lineage_of(ref.writer), ("", 0))
        ]
        if refs and not supports(self.spool, Drainable):
            since = Selection(self.agent, start=min(ref.start for ref in refs) or None)
            held = {(ref.writer, ref.number) for ref in self.store.find(since)}
            return [ref for ref in refs if (ref.writer, ref.number) not in held]
        return refs

    def _move_batches(self, refs: Iterator[BatchRef]) -> bool:
        """Moves the batches of one lineage, in order. Returns whether it got to their end."""
        last_writer = None
        for ref in refs:
            is_first, last_writer = ref.writer != last_writer, ref.writer
            try:
                batch = read_whole(self.spool, ref)
            except DamagedError as error:
                if ref not in self._list():
                    # Another process is draining these.
                    return False
                self.problems.append(f"{ref.name}: {error}")
                continue
            previous = batch.checkpoint.previous if is_first and self.whole_writers_only else None
            if previous and not holds(self.store, batch.checkpoint, previous.batch):
                self.problems.append(
                    f"the log store lacks the earlier batches of writer {ref.writer}; "
                    "drain the rest into their own store with: sanning-anchor copy SPOOL STORE"
                )
                return False
            self.store.append(batch)
            self.moved += 1
            if supports(self.spool, Drainable):
                self.spool.remove_batch(ref)
        return True

    def _move_link(self, link: Link) -> None:
        assert self.chains is not None
        try:
            self.moved += place_parked(self.chains, link)
        except DamagedError as error:
            self.problems.append(f"link {link.number} of {link.chain}: {error}")
        else:
            if supports(self.spool, Drainable):
                self.spool.remove_link(link)
