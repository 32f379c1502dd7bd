"""Finds what a store holds of some cases and runs, for `erase` and `hold`. Checks no signature."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor.errors import ArchivedError, DamagedError, UsageError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.contents import key_name
from sanning_anchor.formats.envelope import parse_envelope
from sanning_anchor.formats.record import Record, checked_name, parse_record
from sanning_anchor.formats.steps import event_of, linkage_of
from sanning_anchor.formats.times import now
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection
from sanning_anchor.storage.opening import OpenStore
from sanning_anchor.storage.plain import ENVELOPES, PlainLayout

Names = str | int | Iterable[str | int]


def names_from(given: Names, what: str) -> list[str]:
    """One id or several, without repeats."""
    each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(checked_name(name, what) for name in each))


@dataclass
class Stored:
    """What the store holds of one run, or of one loose record."""

    cases: set[str | None] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    in_clear: bool = False
    closed: bool = False
    lease_end: str = ""

    @property
    def may_go_on(self) -> bool:
        return not self.closed and self.lease_end >= now()


class Survey:
    """The runs and loose records of `cases`, and the runs whose ids start with one of `runs`."""

    def __init__(self, store: OpenStore, cases: Sequence[str], runs: Sequence[str] = ()) -> None:
        self._cases, self._runs = set(cases), tuple(runs)
        self.owners: dict[str, Stored] = {}
        """By run id, or by a loose record's event id."""
        self.agents: dict[str, set[str | None]] = {}
        """The cases that each agent has among these."""
        self.needs_chain_store = False
        self.problems: list[str] = []

        def read(ref: BatchRef) -> Batch | None:
            try:
                return store.logs.read(ref, Depth.RECORDS)
            except (DamagedError, ArchivedError) as error:
                self._unreadable(ref.name, error)
                return None

        selections = [Selection(case=case) for case in cases]
        selections += [Selection(runs=self._runs)] if runs else []
        refs = list(dict.fromkeys(ref for each in selections for ref in store.logs.find(each)))
        for ref, batch in zip(refs, prefetch(read, refs), strict=True):
            try:
                if batch:
                    self._add_batch(batch)
            except DamagedError as error:
                self._unreadable(ref.name, error)
        if store.plain:
            self._add_plain(store.plain)

    def _unreadable(self, name: str, error: Exception) -> None:
        self.problems.append(f"{name} cannot be read, and may hold contents in clear: {error}")

    def _add_batch(self, batch: Batch) -> None:
        checkpoint, not_kept = batch.checkpoint, set(batch.index.without_content)
        keys = {
            at: key_name(batch, piece) for piece in batch.index.pieces for at in piece.positions
        }
        for at, entry in enumerate(batch.entries):
            if stored := self._add(entry):
                self.needs_chain_store |= checkpoint.chain_store == "separate"
                if checkpoint.lease:
                    stored.lease_end = max(stored.lease_end, checkpoint.lease.end)
                if key := keys.get(at):
                    stored.keys.add(str(key))
                elif at not in not_kept:
                    stored.in_clear = True

    def _add_plain(self, plain: PlainLayout) -> None:
        for each in plain.list(ENVELOPES):
            try:
                if stored := self._add(plain.read(each, Depth.RECORDS)[0]):
                    stored.in_clear = True
            except DamagedError as error:
                self._unreadable(each.key, error)

    def _add(self, entry: Entry) -> Stored | None:
        """Notes a record, if it is one of those asked for."""
        record: Record = parse_record(entry.record)
        linkage, case = linkage_of(record), record.context.case_id
        if case not in self._cases and not (linkage and linkage.root_run_id.startswith(self._runs)):
            return None
        owner = linkage.root_run_id if linkage else parse_envelope(entry.envelope)[0].event_id
        stored = self.owners.setdefault(owner, Stored())
        stored.cases.add(case)
        stored.closed |= linkage is None or event_of(record) == "run_closed"
        self.agents.setdefault(record.subject.agent_id, set()).add(case)
        return stored

    def run_id(self, prefix: str) -> str:
        """The one run that `prefix` stands for. If the store has none, `prefix` itself."""
        found = [owner for owner in self.owners if owner.startswith(prefix)]
        if len(found) > 1 and prefix not in found:
            raise UsageError(f"{len(found)} runs start with {prefix}: give more of the id")
        return found[0] if len(found) == 1 else prefix
