"""One verification, as a list of steps."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain

from sanning_anchor.audit.chain_links import ChainLinks
from sanning_anchor.audit.edges import lacks_only_earlier, read_checkpoints
from sanning_anchor.audit.event_ids import EventIds
from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.heads import HeadsLike, read_expected
from sanning_anchor.audit.inspection import Inspector, Tally, losses
from sanning_anchor.audit.listing import Listing
from sanning_anchor.audit.named import NamedChains
from sanning_anchor.audit.pack_source import PackSource
from sanning_anchor.audit.part import Parsed, Unit
from sanning_anchor.audit.search import Found
from sanning_anchor.audit.sources import Opened, StoreSource
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.store_files import check_store_files
from sanning_anchor.audit.trails import Excuses, Trails
from sanning_anchor.audit.trust import Trust
from sanning_anchor.audit.verification import Verification
from sanning_anchor.audit.witnessing import Stamps, Witnessing, bridge, timestamps_of
from sanning_anchor.audit.writers import Writers
from sanning_anchor.errors import UsageError
from sanning_anchor.formats.links import chains_prefix
from sanning_anchor.plugins.protocols import ChainStore, Selection


class Audit:
    """Call one of `whole_store` and `chosen_runs`, once."""

    def __init__(
        self,
        opened: Opened,
        trust: Trust,
        selection: Selection,
        spread: Spread,
        chain_store: ChainStore | None = None,
        witness_roots: bytes | None = None,
    ) -> None:
        self._opened = opened
        self._trust = trust
        self._selection = selection
        self._spread = spread
        self._separate = chain_store
        own = opened.store.chains if opened.store else None
        self._chain_stores = [each for each in (own, chain_store) if each is not None]
        self._findings = Findings()
        self._scratch = sqlite3.connect("")
        self._trails = Trails(self._findings)
        self._named = NamedChains(self._scratch, self._findings)
        self._witnessing = (
            None if witness_roots is None else Witnessing(witness_roots, trust, self._findings)
        )
        self._tally = Tally()
        self._event_ids = EventIds()
        self._lost: dict[str, str | None] = {}
        self._excused: set[str] = set()
        self._notes: list[str] = []
        self.matches: list[Parsed] = []

    def close(self) -> None:
        self._scratch.close()

    def whole_store(self, expect: HeadsLike | None) -> Verification:
        """Every writer, so that a removed run, batch or writer shows."""
        store, source, selection = self._opened.store, self._opened.source, self._selection
        assert store is not None
        assert isinstance(source, StoreSource)
        writers = Writers(selection, self._findings)
        if expect is not None:
            writers.expect(read_expected(expect, self._findings))
            self._notes.append("Writers that are still open were judged as of the expected heads.")
        # Before the batches are listed, or a live writer's new head would point past them.
        stamps = self._read_chain_stores(writers)
        listing = Listing(store.logs, selection, self._scratch)
        check_store_files(store, len(listing) > 0, self._findings)
        plain = source.plain_units()
        inspector = Inspector(source, self._trust, selection)
        self._inspect(inspector, chain(listing, plain), len(listing) + len(plain), writers)
        self._read_successors(source, listing, writers)

        writers.finish()
        absent = self._judge_records(writers.starts_earlier, writers.goes_on)
        self._named.check_whole(selection, writers, self._lost, bool(absent or self._excused))
        if selection.end and self._witnessing:
            stamps += self._bridge(self._witnessing)
        if writers.unchecked_chain_store():
            self._notes.append(
                "Claims and heads are in a separate chain store, which was not given."
            )
        if expect is None and self._separate is None and len(listing):
            self._notes.append(
                "A store alone cannot show that its newest writer was removed whole: "
                "expected heads or a separate chain store can."
            )
        return self._conclude(stamps, needs_checkpoints=True)

    def chosen_runs(
        self, found: Found | None, needs_checkpoints: bool, hashes: frozenset[str] = frozenset()
    ) -> Verification:
        """Only the runs and loose records in `found`, or all of a pack."""
        source, start = self._opened.source, self._selection.start
        units = found.units() if found else list(source.units(Selection()))
        only = frozenset((*found.runs, *found.loose)) if found else None
        inspector = Inspector(source, self._trust, self._selection, only, hashes)
        self._inspect(inspector, units, len(units), None)
        if start and isinstance(source, StoreSource):
            self._judge_records(cache(partial(lacks_only_earlier, source, self._trust, start)))
        else:
            self._judge_records()
        stamps: Stamps = []
        if isinstance(source, PackSource):
            stamps = list(source.timestamps())
            self._notes.append("A pack cannot show that a run was left out of it.")
        else:
            stamps = self._bridge(self._witnessing) if self._witnessing else []
            self._notes.append("Only the selected runs were judged, not whether a run was removed.")
        return self._conclude(stamps, needs_checkpoints)

    def _read_chain_stores(self, writers: Writers) -> Stamps:
        prefix = chains_prefix(self._selection.agent)
        writers.checks_separate_chain_store = self._separate is not None
        stamps: Stamps = []
        for store in self._chain_stores:
            links = ChainLinks.read(
                store, prefix, self._trust, self._findings, self._named.add_link
            )
            writers.know_links(links)
            stamps += timestamps_of(links.heads)
        return stamps

    def _inspect(
        self, inspector: Inspector, units: Iterable[Unit], total: int, writers: Writers | None
    ) -> None:
        for result in self._spread.map(inspector, units, total):
            self._findings.merge(result.findings)
            self._tally.merge(result.tally)
            self._trails.merge(result.trails)
            self._event_ids.extend(result.event_ids)
            self._named.add_records(result.chained)
            self._lost |= result.lost
            self._excused |= result.excused
            self.matches += result.matches
            for sealed in result.sealed:
                if writers:
                    writers.add(sealed)
                if self._witnessing:
                    self._witnessing.add(sealed)

    def _read_successors(self, source: StoreSource, listing: Listing, writers: Writers) -> None:
        """The first checkpoint after the period shows what was cut from its end, or lost there."""
        for sealed, batch in read_checkpoints(
            source, listing.successors, self._trust, self._findings
        ):
            if self._selection.agent in (None, batch.checkpoint.agent_id):
                writers.add(sealed, after_period=True)
                self._lost |= {event_id: owner.run_id for event_id, owner in losses(batch)}

    def _judge_records(
        self,
        starts_earlier: Callable[[str | None], bool] = lambda _: False,
        goes_on: Callable[[str | None], bool] = lambda _: False,
    ) -> set[str]:
        """Returns the events that were reported lost and are indeed absent."""
        repeated, present = self._event_ids.review(set(self._lost))
        for event_id in repeated:
            self._findings.add(
                "duplicate", f"event {event_id} occurs more than once", None, event_id
            )
        lost = self._excused.union(self._lost)
        self._trails.finish(Excuses(lost, starts_earlier, goes_on), set(repeated))
        self._named.check_forks()
        absent = self._lost.keys() - present
        by_run = defaultdict(list)
        for event_id in sorted(absent):
            by_run[self._lost[event_id]].append(event_id)
        for run_id, event_ids in by_run.items():
            if run_id not in self._trails.with_holes:
                message = f"the writer signed that it lost {len(event_ids)} record(s)"
                self._findings.add("lost", message, run_id, event_ids[0])
        return absent

    def _bridge(self, witnessing: Witnessing) -> Stamps:
        assert self._opened.store is not None
        checkpoints = list(witnessing.checkpoints.values())
        between, stamps = bridge(self._opened.store.logs, self._chain_stores, checkpoints)
        witnessing.add_between(between)
        return stamps

    def _conclude(self, stamps: Stamps, needs_checkpoints: bool) -> Verification:
        tally, findings, notes = self._tally, self._findings, self._notes
        if not tally.records and not findings.sorted():
            raise UsageError("no record matches, so there is nothing to verify")
        keys, agents, environments = (
            sorted({each[at] for each in tally.signers}) for at in range(3)
        )
        if tally.without_checkpoint and needs_checkpoints:
            message = "records are under no signed checkpoint, so a removed run would not show"
            findings.add("no_checkpoints", f"{tally.without_checkpoint} {message}")
        if not self._trust.keys:
            findings.add("no_key", "no key was given, and anyone can sign with a key of their own")
        if "dev" in environments:
            notes.insert(0, "Records of the dev environment are not production evidence.")
        if self._trails.partly_read:
            notes.append(f"{self._trails.partly_read} run(s) reach beyond what was judged.")
        if stamps and not self._witnessing:
            notes.append("There are timestamps, which were not checked: give the witness's root.")
        if self._witnessing and tally.without_checkpoint and any(map(self._trust.retired_at, keys)):
            message = "a key was retired, and no timestamp can cover records under no checkpoint"
            findings.add("not_witnessed", message)
        witnessed = self._witnessing.finish(stamps) if self._witnessing else None
        return Verification(
            findings=findings.sorted(),
            records=tally.records,
            runs=self._trails.runs,
            start=tally.start if tally.records else None,
            end=tally.end or None,
            environments=environments,
            agents=agents,
            keys=keys,
            trusted_keys=self._trust.keys,
            notes=notes,
            witnessed=witnessed,
        )
