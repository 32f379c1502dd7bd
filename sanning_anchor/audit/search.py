"""Finds runs by reading records, never contents."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from sanning_anchor.audit.filters import Filters
from sanning_anchor.audit.inspection import losses
from sanning_anchor.audit.part import Parsed, Part, Source, Unit, is_selected, read_parts
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.summary import RunSummary
from sanning_anchor.errors import AnchorError, DamagedError, UsageError
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection

_MAX_RUNS_IN_A_LOOKUP = 64


@dataclass
class Found:
    selection: Selection = field(default_factory=Selection)
    runs: dict[str, RunSummary] = field(default_factory=dict)
    loose: dict[str, Unit] = field(default_factory=dict)
    """Records outside any run, lost ones too, by event id."""
    context: list[Unit] = field(default_factory=list)
    """Parts that may matter to any run: damaged or suspect ones, and checkpoints with no index."""
    problems: list[str] = field(default_factory=list)

    def merge(self, other: "Found") -> None:
        for run in other.runs.values():
            if (known := self.runs.setdefault(run.run_id, run)) is not run:
                known.merge(run)
        self.loose |= other.loose
        self.context += other.context
        self.problems += other.problems

    def units(self) -> list[Unit]:
        of_runs = (unit for run in self.runs.values() for unit in run.units)
        units = {*self.context, *self.loose.values(), *of_runs}
        return sorted(units, key=_writing_order)

    @property
    def records(self) -> int:
        return len(self.loose) + sum(run.records for run in self.runs.values())

    def nothing(self, message: str) -> AnchorError:
        """The error for a search that found nothing, which damage may explain."""
        return (
            DamagedError(f"{message}, but {self.problems[0]}")
            if self.problems
            else UsageError(message)
        )

    def wants(self, parsed: Parsed) -> bool:
        if parsed.run_id is None:
            return parsed.envelope.event_id in self.loose
        return parsed.run_id in self.runs and parsed.is_in(self.selection)


def _writing_order(unit: Unit) -> tuple[object, ...]:
    if isinstance(unit, BatchRef):
        return 0, unit.writer, unit.number, unit.name
    return 1, unit if isinstance(unit, int) else unit.key


@dataclass(frozen=True)
class _Scan:
    source: Source
    selection: Selection
    keeps_loose: bool
    hashes: frozenset[str] = frozenset()

    def __call__(self, units: list[Unit]) -> Found:
        found = Found()
        for unit, part in read_parts(self.source, units, Depth.RECORDS):
            problems: list[str] = []
            suspect = part.signed is not None and part.batch is None
            if self._may_match(part):
                here = self._read(unit, part, problems)
                found.merge(here)
                # Its index names the run or case, so records that do not may have been changed.
                by_index = part.batch and (self.selection.runs or self.selection.case)
                suspect |= bool(by_index) and not (here.runs or here.loose)
            if problems or suspect:
                found.context.append(unit)
            found.problems += problems
        return found

    def _may_match(self, part: Part) -> bool:
        if part.problems or not part.batch:
            return True
        if self.hashes:
            records = b"".join([entry.record for entry in part.entries])
            return any(digest.encode() in records for digest in self.hashes)
        index, runs = part.batch.index, self.selection.runs
        has_run = not runs or any(run.startswith(runs) for run in index.runs)
        return has_run and self.selection.case in (None, *index.cases)

    def _matches(self, agent: str, run_id: str | None, case: str | None) -> bool:
        selection = self.selection
        has_run = not selection.runs or (run_id or "").startswith(selection.runs)
        return has_run and is_selected(selection, agent, case)

    def _read(self, unit: Unit, part: Part, problems: list[str]) -> Found:
        here = Found()
        for _, parsed in part.readable(problems):
            record, run_id, envelope = parsed.record, parsed.run_id, parsed.envelope
            if not self._matches(record.subject.agent_id, run_id, record.context.case_id):
                continue
            if self.hashes and record.event.content_hash not in self.hashes:
                continue
            if run_id is not None:
                if run_id not in here.runs:
                    here.runs[run_id] = RunSummary(run_id, units=[unit])
                here.runs[run_id].add(parsed)
            elif self.keeps_loose and self.selection.overlaps(
                envelope.signed_at, envelope.signed_at
            ):
                here.loose[envelope.event_id] = unit
        if part.batch and not self.hashes:
            said = part.batch.checkpoint
            for event_id, owner in losses(part.batch):
                if not self._matches(said.agent_id, owner.run_id, owner.case_id):
                    continue
                if owner.run_id is None:
                    here.loose |= {event_id: unit} if self.keeps_loose else {}
                elif owner.run_id not in here.runs:
                    here.runs[owner.run_id] = RunSummary(
                        owner.run_id,
                        said.agent_id,
                        said.environment,
                        owner.case_id,
                        start=said.interval_start,
                        units=[unit],
                    )
        return here


def _scan(scan: _Scan, spread: Spread) -> Found:
    units, found = list(scan.source.units(scan.selection)), Found(scan.selection)
    for each in spread.map(scan, units, len(units)):
        found.merge(each)
    if any(run.holes for run in found.runs.values()):
        found.merge(scan(scan.source.overlooked(scan.selection, units)))
    return found


def _read_whole(source: Source, found: Found, run_ids: Iterable[str], spread: Spread) -> None:
    """Replaces these runs, seen in part, with all that there is of them."""
    wanted = tuple(run_ids)
    if wanted:
        runs = wanted if len(wanted) <= _MAX_RUNS_IN_A_LOOKUP else ()
        selection = replace(found.selection, runs=runs, start=None, end=None)
        whole = _scan(_Scan(source, selection, keeps_loose=False), spread)
        found.runs |= {run_id: whole.runs[run_id] for run_id in wanted if run_id in whole.runs}
        found.context += whole.context
        found.problems = list(dict.fromkeys(found.problems + whole.problems))


def _passes(run: RunSummary, filters: Filters) -> bool:
    return (
        filters.thread in (None, run.thread_id)
        and filters.model in (None, *run.models)
        and filters.tool in (None, *run.tools)
    )


def search(
    source: Source,
    filters: Filters,
    spread: Spread,
    keeps_loose: bool = True,
    hashes: frozenset[str] = frozenset(),
) -> Found:
    """The runs that match and touch the period, each whole, oldest first.

    With `hashes`, only the runs and loose records that commit to one of them.
    """
    selection = filters.selection()
    keeps_loose = keeps_loose and not (filters.thread or filters.model or filters.tool)
    found = _scan(_Scan(source, selection, keeps_loose, hashes), spread)
    if selection.start or selection.end or hashes:
        cut = (run for run in found.runs.values() if hashes or run.status == "open" or run.holes)
        _read_whole(source, found, (run.run_id for run in cut), spread)
    runs = [
        run
        for run in found.runs.values()
        if _passes(run, filters) and selection.overlaps(run.start, run.end or run.start)
    ]
    runs = [run for run in runs if run.run_id == filters.run] or runs
    if filters.run and len(runs) > 1:
        some = ", ".join(sorted(run.run_id for run in runs)[:3])
        raise UsageError(f"{len(runs)} runs start with {filters.run}; give more of the id: {some}")
    runs.sort(key=lambda run: (run.start, run.run_id))
    return replace(found, runs={run.run_id: run for run in runs})
