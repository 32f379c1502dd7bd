"""Checks named chains: no fork, no hole, and a record for every link."""

import sqlite3
from collections.abc import Container

from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.inspection import Chained
from sanning_anchor.audit.writers import Writers
from sanning_anchor.formats.links import NamedLink
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.plugins.protocols import Selection


class NamedChains:
    """A chain may be as long as the store, so the joins are left to SQLite."""

    def __init__(self, scratch: sqlite3.Connection, findings: Findings) -> None:
        self._db = scratch
        self._findings = findings
        scratch.execute("create table records (chain, previous, hash, event, writer)")
        scratch.execute("create table links (chain, previous, hash, event, writer, number, time)")

    def add_records(self, records: list[Chained]) -> None:
        self._db.executemany("insert into records values (?, ?, ?, ?, ?)", records)

    def add_link(self, link: NamedLink) -> None:
        record = link.envelope.get("payload_hash"), link.envelope.get("event_id")
        row = link.chain, link.previous_hash, *record, link.writer, link.number, link.time
        self._db.execute("insert into links values (?, ?, ?, ?, ?, ?, ?)", row)

    def check_forks(self) -> None:
        for chain, event in self._db.execute(
            "select chain, max(event) from (select chain, previous, hash, event from records union "
            "select chain, previous, hash, event from links) "
            "group by chain, previous having count(distinct hash) > 1"
        ):
            self._findings.add("broken_link", f"the chain {chain} forks at {event}", None, event)

    def check_whole(
        self, selection: Selection, writers: Writers, lost: Container[str], any_loss: bool
    ) -> None:
        db, add = self._db, self._findings.add
        db.execute("create index by_record on records (hash)")
        db.execute("create index by_link on links (hash)")
        for chain, number, event, writer, time in db.execute(
            "select chain, number, event, writer, time from links "
            "where hash not in (select hash from records)"
        ):
            if selection.overlaps(time, time) and event not in lost and not writers.is_live(writer):
                kind = "missing_record" if writers.ended(writer) else "lost"
                add(kind, f"link {number} of {chain} has no record", None, event)
        for chain, event, writer in db.execute(
            "select chain, event, writer from records where hash not in (select hash from links)"
        ):
            if writers.has_links(writer) and not writers.is_live(writer):
                add("missing_link", f"record {event} has no link on {chain}", None, event)
        if selection.start or selection.end:
            return
        for chain, event in db.execute(
            "select chain, event from records where previous != ? and previous not in "
            "(select hash from records) and previous not in (select hash from links)",
            (GENESIS,),
        ):
            kind = "lost" if any_loss or writers.any_open() else "missing_record"
            add(kind, f"on {chain}, the record before {event} is missing", None, event)
