"""Copies between stores, and exports to the plain layout. Both can be run again to resume."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest
from operator import attrgetter

from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.contents import Decoder, FindKey, Hidden
from sanning_anchor.formats.links import (
    CLAIMS,
    ERASURES,
    Erasure,
    NamedLink,
    parse_link,
)
from sanning_anchor.formats.record import parse_record
from sanning_anchor.formats.statement import Signed
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import (
    BatchRef,
    ChainStore,
    Depth,
    KeyStore,
    Link,
    LogStore,
    Selection,
    StoredObject,
)
from sanning_anchor.storage import plain
from sanning_anchor.storage.chains import links_of_agent
from sanning_anchor.storage.draining import Drain, place_parked, read_whole
from sanning_anchor.storage.listing import Listing
from sanning_anchor.storage.mover import Mover, Write, size_of
from sanning_anchor.storage.mover import Transfer as Transfer
from sanning_anchor.storage.opening import OpenStore, Progress, StoreLike, open_existing
from sanning_anchor.storage.plain import PlainLayout
from sanning_anchor.storage.spool_layout import is_spool

_WITHOUT_HOLES = (*CLAIMS.values(), ERASURES)
_NAMING_BATCHES = ("heads", "acknowledgements")
_PARKED = "parked"


def _listed(mover: Mover, store: LogStore, agent: str | None = None) -> list[BatchRef]:
    """Sorted by writer and number, which puts a writer's batches ahead of its successor's."""
    with Listing(store, agent) as listing:
        refs = sorted(listing.add(), key=attrgetter("writer", "number"))
    if any(ref.absence for ref in refs):
        raise UsageError("a copy or drain into the source has not finished: finish that first")
    mover.total += len(refs)
    return refs


def _link_name(link: Link) -> str:
    return f"link {link.number} of {link.chain}"


def _copy_batches(
    mover: Mover, refs: list[BatchRef], source: LogStore, destination: LogStore, agent: str | None
) -> None:
    def held_places() -> set[tuple[str, int]]:
        since = Selection(agent, start=min(ref.start for ref in refs) or None)
        return {(ref.writer, ref.number) for ref in destination.find(since) if not ref.absence}

    def lacking() -> Iterator[BatchRef]:
        held = mover.patiently(held_places) if refs else ()
        for ref in refs:
            if (ref.writer, ref.number) in held and not ref.problem:
                mover.count(ref.name, False)
            else:
                yield ref

    mover.append(
        destination, mover.read(lacking(), partial(read_whole, source), attrgetter("name"))
    )


def _kind(link: Link) -> str:
    """The second word of its chain's name."""
    return "".join(link.chain.split("/")[1:2])


class _LinkCopier:
    """Orders the links so that a stop never reads as a removal."""

    def __init__(
        self, mover: Mover, destination: ChainStore, links: list[Link], agent: str | None
    ) -> None:
        self._mover = mover
        self._destination = destination
        # Reversed, claims of format 1 come ahead of those of format 2, which count them.
        self._links = sorted(links, key=lambda link: (link.chain, -link.number), reverse=True)
        held = mover.patiently(partial(links_of_agent, destination, agent))
        self._held = {link[:3] for link in held}
        mover.total += len(links)

    def copy_early(self) -> None:
        """An agent's claims and erasures go one at a time, since a hole there is a removal."""
        ordered = (link for link in self._links if _kind(link) in _WITHOUT_HOLES)
        by_agent = groupby(ordered, lambda link: link.chain.partition("/")[0])
        for one_of_each in zip_longest(*(list(links) for _, links in by_agent)):
            self._copy(filter(None, one_of_each))
        others = (*_WITHOUT_HOLES, *_NAMING_BATCHES, _PARKED)
        self._copy(link for link in self._links if _kind(link) not in others)

    def copy_late(self) -> None:
        """Copies the links that must not arrive ahead of the batches."""
        self._copy(link for link in self._links if _kind(link) in _NAMING_BATCHES)
        for link in self._links:
            if _kind(link) == _PARKED:
                self._copy([link])

    def _copy(self, links: Iterable[Link]) -> None:
        self._mover.write(Write(_link_name(link), partial(self._create, link)) for link in links)

    def _create(self, link: Link) -> bool:
        if link.problem:
            raise DamagedError(link.problem)
        if _kind(link) == _PARKED:
            return place_parked(self._destination, link)
        if link[:3] in self._held:
            return False
        if not loading.try_create_link(self._destination, link):
            raise DamagedError("the destination holds another link there: it has its own history")
        return True


@contextmanager
def _filling_plain(mover: Mover, destination: OpenStore) -> Iterator[PlainLayout]:
    """Records arrive in any order, so the layout says until the end that it is unfinished."""
    if (objects := loading.objects_of(destination.logs)) is None:
        raise UsageError(
            "the plain layout has no checkpoints, so only a folder or bucket can hold it"
        )
    layout = PlainLayout(objects)
    mover.patiently(layout.begin_transfer)
    yield layout
    mover.patiently(layout.end_transfer)


def _copy_plain(
    mover: Mover, origin: PlainLayout, target: PlainLayout, agent: str | None = None
) -> None:
    def read(stored: StoredObject) -> tuple[str | None, Write]:
        """Returns whose it is, if that was asked, and how to write it."""
        if stored.key.startswith(plain.ENVELOPES):
            entry, problems = origin.read(stored, Depth.CONTENTS)
            owner = parse_record(entry.record).subject.agent_id
            if problems and agent in (None, owner):
                raise DamagedError(problems[0])
            return owner, Write(stored.key, partial(target.write_entry, entry), size_of([entry]))
        data = origin.small(stored.key, stored.version) or b""
        return agent and _agent_of(stored.key, data), Write(
            stored.key, partial(target.put, stored.key, data)
        )

    def writes() -> Iterator[Write]:
        for name, (owner, write) in mover.read(listed, read, attrgetter("key")):
            if agent in (None, owner):
                yield write
            else:
                mover.count(name, None)

    if origin.is_unfinished():
        raise UsageError("an export or copy into the source has not finished: finish that first")
    folders = (plain.CHECKPOINTS, plain.LINKS, plain.ENVELOPES)
    listed = [stored for folder in folders for stored in origin.list(folder)]
    mover.total += len(listed)
    mover.write(writes())


def _agent_of(key: str, data: bytes) -> str:
    """The agent of a checkpoint or link in the plain layout."""
    if key.startswith(plain.LINKS):
        return parse_link(data)[0].agent_id
    return Batch(Signed.decode(data), b"", ()).checkpoint.agent_id


def _copy_store(mover: Mover, origin: OpenStore, target: OpenStore, agent: str | None) -> None:
    """In the order in which a writer stores things, so that a stop reads as a crash would."""
    # Links are listed before batches, so that every batch that a head names is listed too.
    links = links_of_agent(origin.chains, agent) if origin.chains is not None else []
    refs = _listed(mover, origin.logs, agent)
    if links and target.chains is not None:
        copier = _LinkCopier(mover, target.chains, links, agent)
        copier.copy_early()
        _copy_batches(mover, refs, origin.logs, target.logs, agent)
        copier.copy_late()
        return
    _copy_batches(mover, refs, origin.logs, target.logs, agent)
    if links:
        mover.result.problems.append(
            f"{len(links):,} links, since the destination has no chain store; "
            "without them, verify cannot show that no writer was removed"
        )


def copy(
    source: StoreLike,
    destination: StoreLike,
    *,
    agent: str | None = None,
    jobs: int = 32,
    timeout: float = 30,
    progress: Progress | None = None,
) -> Transfer:
    """Adds to a store what it lacks of another. A spool is drained, and so emptied.

    Args:
        source: A store's path or URL, or the store itself.
        destination: The same. It is created if need be.
        agent: Copy only what this agent recorded.
        jobs: The most writes at once. They overlap only if the destination is far.
        timeout: For how many seconds a read or write that is throttled or cut off is retried.
        progress: Called with how many items are done, and how many there are.

    Returns:
        The counts, and what was left out.

    Raises:
        UsageError: There is no store at `source`, or it is a spool and also the destination.
        StoreError: Either store failed. Call again to resume.
    """
    mover = Mover(jobs, timeout, progress)
    with (
        open_existing(source) as origin,
        open_existing(destination, may_be_empty=True) as target,
    ):
        if origin.plain is None or origin.marker is not None:
            mover.patiently(partial(loading.prepare, target.logs))
        if is_spool(origin.logs):
            if loading.is_same_place(origin.logs, target.logs):
                raise UsageError("a spool cannot be drained into itself: name its log store")
            drain = Drain(
                origin.logs,
                target.logs,
                target.chains,
                agent,
                lambda writes: mover.run_round(writes.values()),
                whole_writers_only=False,
            )
            mover.patiently(drain.run)
            return Transfer(drain.moved, 0, drain.problems)
        _copy_store(mover, origin, target, agent)
        for lost in loading.lost_batches_of(target.logs):
            mover.result.problems.append(f"{lost}: the destination lost them. Copy again")
        if origin.plain is not None:
            with _filling_plain(mover, target) as layout:
                _copy_plain(mover, origin.plain, layout, agent)
    return mover.result


def _require_no_encryption(mover: Mover, store: LogStore, refs: list[BatchRef]) -> None:
    def is_encrypted(ref: BatchRef) -> bool:
        return any(piece.key is not None for piece in store.read(ref, Depth.INDEX).index.pieces)

    if any(found for _, found in mover.read(refs, is_encrypted, attrgetter("name"))):
        raise UsageError("the store's contents are encrypted: give its key store with --key-store")


def _erased_keys(links: Iterable[Link]) -> set[str]:
    """The names of the keys that these links say were erased. No signature is checked."""
    names: set[str] = set()
    for link in links:
        with suppress(DamagedError):
            if isinstance(erasure := parse_link(link.data)[0], Erasure):
                names.update(erasure.keys)
    return names


def _decoded(
    result: Transfer, name: str, batch: Batch, decoder: Decoder, erased: set[str]
) -> Batch:
    """The batch with the contents that its records commit to, and none where that is hidden."""
    entries, causes = [], set()
    for entry, content in zip(batch.entries, decoder.contents(batch), strict=True):
        if isinstance(content, Hidden):
            if content.reason == "key_missing" and content.key in erased:
                result.without_content += 1
            else:
                causes.add(content.detail)
            content = None
        entries.append(entry._replace(content=content))
    result.problems += (f"contents of {name}: {cause}" for cause in sorted(causes))
    return replace(batch, entries=entries)


def _export_writes(
    mover: Mover,
    store: LogStore,
    refs: list[BatchRef],
    layout: PlainLayout,
    find: FindKey | None,
    erased: set[str],
) -> Iterator[Write]:
    batches = mover.read(refs, partial(read_whole, store), attrgetter("name"))
    for _, of_writer in groupby(batches, lambda named: named[1].checkpoint.writer):
        decoder = Decoder(find)
        for name, stored in of_writer:
            batch = _decoded(mover.result, name, stored, decoder, erased)
            if batch.entries or batch.checkpoint.lost:
                yield Write(name, partial(_export_batch, layout, batch), size_of(batch.entries))
            else:
                mover.count(name, None)


def _export_batch(layout: PlainLayout, batch: Batch) -> bool:
    """False if all of it was there already."""
    keeps_checkpoint = batch.checkpoint.lost or batch.checkpoint.certificate
    written = [layout.write_checkpoint(batch.signed)] if keeps_checkpoint else []
    return any([*written, *map(layout.write_entry, batch.entries)])


def _export_link(layout: PlainLayout, link: Link) -> bool | None:
    """Writes an erasure, or a named link whose record was never stored, as after a crash."""
    named, _ = parse_link(link.data)
    if isinstance(named, Erasure):
        return layout.write_link(link)
    if not isinstance(named, NamedLink):
        return None
    record = plain.ENVELOPES + named.envelope.get("payload_hash", "")
    return layout.write_link(link) if layout.small(record) is None else None


def export(
    source: StoreLike,
    destination: StoreLike,
    *,
    key_store: loading.Location | KeyStore | None = None,
    jobs: int = 8,
    timeout: float = 30,
    progress: Progress | None = None,
) -> Transfer:
    """Writes every record of a store in the plain layout, which Sanning's own tools read.

    The export is in clear, and `erase` does not reach it. The other arguments, the result and the
    errors are those of `copy`.

    Args:
        destination: A folder or bucket that holds no batches.
        key_store: Opens encrypted contents. A store that has any is refused without it.
    """
    mover = Mover(jobs, timeout, progress)
    with (
        open_existing(source) as origin,
        open_existing(destination, may_be_empty=True) as target,
        loading.key_store_at(key_store) as keys,
    ):
        if target.marker is not None:
            raise UsageError("the destination is a store of batches; export to a folder of its own")
        links = origin.chains.links() if origin.chains is not None else ()
        links = [link for link in links if _kind(link) in ("named", ERASURES)]
        refs = _listed(mover, origin.logs)
        if keys is None:
            _require_no_encryption(Mover(jobs, timeout, None), origin.logs, refs)
        find = None if keys is None else lambda name: mover.patiently(partial(keys.get, name))
        mover.total += len(links)
        with _filling_plain(mover, target) as layout:
            mover.write(_export_writes(mover, origin.logs, refs, layout, find, _erased_keys(links)))
            mover.write(
                Write(_link_name(link), partial(_export_link, layout, link)) for link in links
            )
            if origin.plain is not None:
                _copy_plain(mover, origin.plain, layout)
    return mover.result
