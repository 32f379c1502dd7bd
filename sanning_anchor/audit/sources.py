"""Opens a store or a pack for reading."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sanning_anchor.audit.pack_files import open_pack_files
from sanning_anchor.audit.pack_source import PackSource
from sanning_anchor.audit.part import Part, Unit
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.statement import Signed
from sanning_anchor.plugins.protocols import BatchRef, Depth, LogStore, Selection, StoredObject
from sanning_anchor.storage import plain
from sanning_anchor.storage.opening import OpenStore, StoreLike, open_existing, overlooked


@dataclass(frozen=True)
class StoreSource:
    """The part of an open store that a worker process needs."""

    logs: LogStore
    plain: plain.PlainLayout | None

    def units(self, selection: Selection) -> Iterator[Unit]:
        yield from self.logs.find(selection)
        yield from self.plain_units()

    def overlooked(self, selection: Selection, units: list[Unit]) -> list[Unit]:
        return overlooked(
            self.logs, selection, (each for each in units if isinstance(each, BatchRef))
        )

    def plain_units(self) -> list[StoredObject]:
        if self.plain is None:
            return []
        return sorted((*self.plain.list(plain.LOSSES), *self.plain.list(plain.ENVELOPES)))

    def read(self, unit: Unit, depth: Depth) -> Part:
        name = unit[0]
        problems = [unit.problem] if unit.problem else []
        try:
            if isinstance(unit, BatchRef):
                if not unit.writer:
                    return Part(name, problems=problems)
                batch = self.logs.read(unit, depth)
                _ = batch.checkpoint, batch.index
                return Part(name, batch.entries, batch.signed, batch, [*problems, *batch.problems])
            assert self.plain is not None
            if name.startswith(plain.LOSSES):
                signed = Signed.decode(self.plain.small(name, unit.version) or b"")
                return Part(name, signed=signed, problems=problems)
            entry, misfiled = self.plain.read(unit, depth)
            return Part(name, [entry], problems=misfiled)
        except DamagedError as error:
            return Part(name, problems=[*problems, str(error)])


@dataclass(frozen=True)
class Opened:
    source: StoreSource | PackSource
    store: OpenStore | None
    """None for a pack."""

    def spread(self, wanted: Spread) -> Spread:
        """A pack is already in this process's memory, so it is read here."""
        return wanted if self.store else Spread(1, None, wanted.progress)


@contextmanager
def open_trail(target: StoreLike) -> Iterator[Opened]:
    """Raises `DamagedError` for a pack that cannot be opened at all."""
    with open_pack_files(target) as files:
        if files is not None:
            yield Opened(PackSource(files), None)
            return
    with open_existing(target) as store:
        yield Opened(StoreSource(store.logs, store.plain), store)
