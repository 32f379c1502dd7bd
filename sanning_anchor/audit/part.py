"""What every kind of trail is read as."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.envelope import Envelope, parse_envelope
from sanning_anchor.formats.record import Record, parse_record
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.steps import Linkage, linkage_of
from sanning_anchor.plugins.protocols import Depth, Selection

Unit = Any
"""What a source needs to read one part. Units can be hashed and pickled."""


class Parsed(NamedTuple):
    """An entry as it reads. Nothing in it has been checked."""

    entry: Entry
    envelope: Envelope
    message: bytes
    record: Record
    linkage: Linkage | None

    @classmethod
    def of(cls, entry: Entry) -> "Parsed":
        record = parse_record(entry.record)
        return cls(entry, *parse_envelope(entry.envelope), record, linkage_of(record))

    def without_content(self) -> "Parsed":
        return self._replace(entry=self.entry._replace(content=None))

    @property
    def seq(self) -> int:
        return self.linkage.seq if self.linkage else 0

    @property
    def run_id(self) -> str | None:
        return self.linkage.root_run_id if self.linkage else None

    def is_in(self, selection: Selection) -> bool:
        return is_selected(selection, self.record.subject.agent_id, self.record.context.case_id)


def is_selected(selection: Selection, agent: str, case: str | None) -> bool:
    """Asked of each record, as handlers of several agents or cases may share one run id."""
    return selection.agent in (None, agent) and selection.case in (None, case)


@dataclass(frozen=True)
class Part:
    """A batch of a store, a stamp of a pack with its events, or one file of the plain layout."""

    name: str
    entries: Iterable[Entry] = ()
    signed: Signed | None = None
    batch: Batch | None = None
    problems: Sequence[str] = ()

    def readable(self, problems: list[str]) -> Iterator[tuple[int, Parsed]]:
        """The entries that can be parsed, by position. The rest are noted in `problems`."""
        problems += (f"{self.name}: {problem}" for problem in self.problems)
        for position, entry in enumerate(self.entries):
            try:
                yield position, Parsed.of(entry)
            except DamagedError as error:
                problems.append(f"{self.name}, record {position}: {error}")


class Source(Protocol):
    def units(self, selection: Selection) -> Iterable[Unit]:
        """At least those that match."""

    def overlooked(self, selection: Selection, units: list[Unit]) -> list[Unit]:
        """Those that `units` lacks as they were written while it was being listed."""

    def read(self, unit: Unit, depth: Depth) -> Part:
        """Damage is among the part's problems, never an exception."""


def read_parts(source: Source, units: Iterable[Unit], depth: Depth) -> Iterator[tuple[Unit, Part]]:
    return prefetch(lambda unit: (unit, source.read(unit, depth)), units)
