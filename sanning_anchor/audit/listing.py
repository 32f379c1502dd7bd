"""The batches of a store in writing order. A store of a million batches is sorted on disk."""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sanning_anchor.plugins.protocols import BatchRef, LogStore, Selection


class Listing:
    """For each writer, an unbroken stretch that covers the period, and the batch after it."""

    def __init__(self, store: LogStore, selection: Selection, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        scratch.execute("create table refs (writer, number, start, ref)")
        self._add(store.find(replace(selection, end=None)))
        scratch.execute("create unique index in_order on refs (writer, number, ref)")
        self._fill_holes(store, selection)
        self.successors: list[BatchRef] = []
        if selection.end:
            self._cut_after(selection.end)

    def _add(self, refs: Iterable[BatchRef]) -> None:
        rows = ((ref.writer, ref.number, ref.start, marshal.dumps(tuple(ref), 2)) for ref in refs)
        self._db.executemany("insert or ignore into refs values (?, ?, ?, ?)", rows)

    def _fill_holes(self, store: LogStore, selection: Selection) -> None:
        """A listing can miss a batch written meanwhile, or one whose clock puts it outside."""
        spans = self._db.execute(
            "select writer, case when ? then min(number) else 0 end as low, max(number) from refs "
            "where writer != '' group by writer having max(number) - low >= count(*)",
            (selection.start is not None,),
        )
        if holed := {writer: range(low, high) for writer, low, high in spans}:
            again = store.find(Selection(agent=selection.agent))
            self._add(ref for ref in again if ref.number in holed.get(ref.writer, ()))

    def _cut_after(self, end: str) -> None:
        lasts = self._db.execute(
            "select writer, coalesce(max(case when start <= ? then number end), -1) from refs "
            "group by writer",
            (end,),
        )
        later = "from refs where writer = ? and number > ?"
        for last in lasts.fetchall():
            self.successors += self._refs(f"select ref {later} order by number limit 1", last)
            self._db.execute(f"delete {later}", last)

    def _refs(self, query: str, arguments: tuple[object, ...] = ()) -> Iterator[BatchRef]:
        return (BatchRef(*marshal.loads(ref)) for (ref,) in self._db.execute(query, arguments))

    def __iter__(self) -> Iterator[BatchRef]:
        return self._refs("select ref from refs order by writer, number, ref")

    def __len__(self) -> int:
        return int(self._db.execute("select count(*) from refs").fetchone()[0])
