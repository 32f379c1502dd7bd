"""The log store and chain store in a database."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import orjson

from sanning_anchor import (
    Batch,
    BatchRef,
    DamagedError,
    Depth,
    Link,
    Protection,
    Selection,
    StoreError,
)
from sanning_anchor.plugins import (
    LABEL_PATTERN,
    MAX_SAFE_INTEGER,
    BatchRange,
    Rounds,
    pack_contents,
)
from sanning_anchor_backends.postgres import columns, protections, reading, schema
from sanning_anchor_backends.postgres.database import Database
from sanning_anchor_backends.postgres.finding import Search, starts_with
from sanning_anchor_backends.postgres.writing import Write

_LABEL = re.compile(LABEL_PATTERN, re.ASCII)


def _appending(batch: Batch) -> Write:
    arguments = (
        *columns.batch_cells(batch),
        *batch.signed,
        batch.index_bytes,
        pack_contents(batch.entries),
        orjson.dumps(list(columns.mentions(batch))).decode(),
        orjson.dumps([columns.record_cells(entry, batch) for entry in batch.entries]).decode(),
        [entry.envelope for entry in batch.entries],
        [entry.record for entry in batch.entries],
    )
    it = batch.checkpoint
    return Write(
        "append_batch(%s, %s, %s, %s, %s, %s, %b, %b, %b, %b, %s, %s, %b, %b)",
        arguments,
        BatchRange(it.agent_id, it.writer, it.batch, it.batch, it.interval_start, it.interval_end),
    )


class PostgresStore(Database):
    _tables = schema.EVIDENCE
    _has_labels: bool | None = None

    def protections(self) -> list[Protection]:
        return protections.of_log_store(self._pool.get(), self._address)

    def _labels_are_readable(self) -> bool:
        """Not before migration 3, nor for a role that was granted other columns one by one."""
        query = f"""
            select 1 from {schema.TABLES} join pg_attribute on attrelid = tables.oid
            where attname = 'label' and has_column_privilege(attrelid, attnum, 'SELECT')
        """
        return bool(self._rows(query, {"schema": self._address.schema, "tables": ["batches"]}))

    def _ref(
        self, writer: str, number: int, start: str = "", end: str = "", label: str | None = None
    ) -> BatchRef:
        """A label that is not one is left out here, and reported when its batch is read."""
        name = f"{self._address.schema}.batches/{writer}/{number}"
        return BatchRef(
            name, writer, number, start, end, label=label if _LABEL.fullmatch(label or "") else None
        )

    def append(self, batch: Batch) -> None:
        self._append_all([batch])

    def append_rounds(self, batches: Sequence[Batch]) -> Rounds:
        """One transaction."""
        return [[partial(self._append_all, batches)]]

    def _append_all(self, batches: Sequence[Batch]) -> None:
        results = self._write(*map(_appending, batches))
        for batch, created in zip(batches, results, strict=True):
            if not created:
                self._confirm_held(batch)

    def lost_batches(self) -> Iterable[BatchRange]:
        return self._writes.get().lost

    def _confirm_held(self, batch: Batch) -> None:
        ref = self._ref(batch.checkpoint.writer, batch.checkpoint.batch)
        try:
            held = self.read(ref)
        except DamagedError:
            held = None
        if held != Batch(batch.signed, batch.index_bytes, list(batch.entries), []):
            raise StoreError(f"{self} holds something else at {ref.name}")

    def find(self, selection: Selection) -> Iterator[BatchRef]:
        self._has_labels = self._labels_are_readable()
        search = Search(self._address.schema, selection)
        for row in self._pages(
            search.batches(self._has_labels), ("writer", "batch"), search.parameters
        ):
            yield self._ref(*row)
        for writer, number, table in self._rows(search.strays(), search.parameters):
            problem = f"it has rows in the table {table}, and none in batches"
            yield self._ref(writer, number)._replace(problem=problem)

    def read(self, ref: BatchRef, depth: Depth = Depth.CONTENTS) -> Batch:
        if self._has_labels is None:
            self._has_labels = self._labels_are_readable()
        names = tuple(name for name in columns.BATCH_COLUMNS if name != "label" or self._has_labels)
        query = reading.Query(self._address.schema, names, depth)
        return query.batch_from(*self._existing().run(partial(query.fetch, ref=ref)))

    def create(self, link: Link) -> bool:
        write = Write("place_link(%s, %s, %b)", link[:3], is_claim=link.chain.endswith("/leases"))
        return self._write(write) != [None]

    def _links_where(self, condition: str) -> str:
        return f"select chain, number, data from {self._schema}.links where {condition}"

    def head(self, chain: str, known: int = 0) -> Link | None:
        last = self._rows(self._links_where("chain = %s order by number desc limit 1"), [chain])
        return Link(*last[0]) if last else None

    def links(self, prefix: str = "") -> Iterator[Link]:
        query = self._links_where(starts_with("chain", "prefix") if prefix else "true")
        return (Link(*row) for row in self._pages(query, ("chain", "number"), {"prefix": prefix}))

    def links_between(self, chain: str, first: int, last: int | None) -> Iterator[Link]:
        query = self._links_where("chain = %(chain)s and number between %(first)s and %(last)s")
        bounds = {
            "chain": chain,
            "first": first,
            "last": MAX_SAFE_INTEGER if last is None else last,
        }
        return (Link(*row) for row in self._pages(query, ("chain", "number"), bounds))

    def first_words(self) -> set[str]:
        """Skips through the index: "0" is the character after "/"."""
        query = f"""
            with recursive firsts (chain) as (
                select min(chain) from {self._schema}.links
                union all
                select (
                    select min(links.chain) from {self._schema}.links
                    where links.chain > firsts.chain and links.chain >= case
                        when firsts.chain like '%%/%%' then split_part(firsts.chain, '/', 1) || '0'
                        else '' end
                ) from firsts where chain is not null
            )
            select split_part(chain, '/', 1) from firsts where chain is not null
        """
        return {word for (word,) in self._rows(query, ())}
