"""Copies between stores, and exports to the plain layout. Both can be run again to resume."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter

from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.contents import Decoder, FindKey, Hidden
from sanning_anchor.formats.links import (
    ERASURES,
    Erasure,
    NamedLink,
    chains_prefix,
    is_parked,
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
from sanning_anchor.storage.draining import Drain, is_spool, place_parked, read_whole
from sanning_anchor.storage.layout import PLAIN_LAYOUT, PLAIN_MARKER
from sanning_anchor.storage.listing import Listing
from sanning_anchor.storage.mover import Mover, Write
from sanning_anchor.storage.mover import Transfer as Transfer
from sanning_anchor.storage.opening import OpenStore, Progress, StoreLike, open_existing
from sanning_anchor.storage.plain import PlainLayout

_NAME_BATCHES = ("heads", "acknowledgements")
"""The chains whose links name a batch, and so must not arrive ahead of it."""


def _listed(store: LogStore, agent: str | None = None) -> list[BatchRef]:
    """Sorted by writer and number, which puts a writer's batches ahead of its successor's."""
    with Listing(store, agent) as listing:
        return sorted(listing.add(), key=attrgetter("writer", "number"))


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(entry.record) + len(entry.content or b"") for entry in entries)


def _link_name(link: Link) -> str:
    return f"link {link.number} of {link.chain}"


def _batch_writes(
    mover: Mover, refs: list[BatchRef], source: LogStore, destination: LogStore, agent: str | None
) -> Iterator[Write]:
    if not refs:
        return
    since = Selection(agent, start=min(ref.start for ref in refs) or None)
    held = mover.patiently(lambda: {(ref.writer, ref.number) for ref in destination.find(since)})

    def lacking() -> Iterator[BatchRef]:
        for ref in refs:
            if (ref.writer, ref.number) in held and not ref.problem:
                mover.count(ref.name, False)
            else:
                yield ref

    def append(batch: Batch) -> bool:
        destination.append(batch)
        return True

    for name, batch in mover.read(lacking(), partial(read_whole, source), attrgetter("name")):
        yield Write(name, partial(append, batch), _size(batch.entries))


class _LinkCopier:
    def __init__(self, mover: Mover, destination: ChainStore, prefix: str) -> None:
        self._mover = mover
        self._destination = destination
        self._held = mover.patiently(lambda: {link[:3] for link in destination.links(prefix)})

    def copy(self, links: Iterable[Link], may_overlap: bool = True) -> None:
        writes = (Write(_link_name(link), partial(self._create, link)) for link in links)
        self._mover.write(writes, may_overlap)

    def _create(self, link: Link) -> bool:
        if link.problem:
            raise DamagedError(link.problem)
        if is_parked(link.chain):
            return place_parked(self._destination, link)
        if link[:3] in self._held:
            return False
        if not loading.try_create_link(self._destination, link):
            raise DamagedError("the destination holds another link there: it has its own history")
        return True


def _plain_destination(mover: Mover, destination: OpenStore) -> PlainLayout:
    if (objects := loading.objects_of(destination.logs)) is None:
        raise UsageError(
            "the plain layout has no checkpoints, so only a folder or bucket can hold it"
        )
    layout = PlainLayout(objects)
    mover.patiently(lambda: layout.objects.put_if_absent(PLAIN_LAYOUT.marker_key, PLAIN_MARKER))
    return layout


def _copy_plain(
    mover: Mover, source: OpenStore, destination: OpenStore, agent: str | None = None
) -> None:
    if source.plain is None:
        return
    origin, target = source.plain, _plain_destination(mover, destination)

    def read(stored: StoredObject) -> tuple[str | None, Write]:
        """Returns whose it is, if that was asked, and how to write it."""
        if stored.key.startswith(plain.ENVELOPES):
            entry, problems = origin.read(stored, Depth.CONTENTS)
            owner = parse_record(entry.record).subject.agent_id
            if problems and agent in (None, owner):
                raise DamagedError(problems[0])
            return owner, Write(stored.key, partial(target.write_entry, entry), _size([entry]))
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
    prefix = chains_prefix(agent)
    # Links are listed before batches, so that every batch that a head names is listed too.
    links = list(origin.chains.links(prefix)) if origin.chains is not None else []
    refs = _listed(origin.logs, agent)
    batches = _batch_writes(mover, refs, origin.logs, target.logs, agent)
    mover.total += len(refs)
    if not links or target.chains is None:
        mover.write(batches)
        if links:
            mover.result.problems.append(
                f"{len(links):,} links, since the destination has no chain store; "
                "without them, verify cannot show that no writer was removed"
            )
        return
    mover.total += len(links)
    early: list[Link] = []
    late: list[Link] = []
    parked: list[Link] = []
    for link in sorted(links, key=attrgetter("chain", "number")):
        is_late = link.chain.partition("/")[2].startswith(_NAME_BATCHES)
        (parked if is_parked(link.chain) else late if is_late else early).append(link)
    copier = _LinkCopier(mover, target.chains, prefix)
    copier.copy(early)
    mover.write(batches)
    copier.copy(late)
    copier.copy(parked, may_overlap=False)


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
            drain = Drain(origin.logs, target.logs, target.chains, agent, whole_writers_only=False)
            mover.patiently(drain.run)
            return Transfer(drain.moved, 0, drain.problems)
        _copy_store(mover, origin, target, agent)
        _copy_plain(mover, origin, target, agent)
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
            yield Write(name, partial(layout.write, batch), _size(batch.entries))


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
        links = [link for link in links if link.chain.split("/")[1:2] in (["named"], [ERASURES])]
        refs = _listed(origin.logs)
        if keys is None:
            _require_no_encryption(Mover(jobs, timeout, None), origin.logs, refs)
        find = None if keys is None else lambda name: mover.patiently(partial(keys.get, name))
        layout = _plain_destination(mover, target)
        mover.total += len(refs) + len(links)
        mover.write(_export_writes(mover, origin.logs, refs, layout, find, _erased_keys(links)))
        mover.write(Write(_link_name(link), partial(_export_link, layout, link)) for link in links)
        _copy_plain(mover, origin, target)
    return mover.result
