"""The log store and chain store in a database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import orjson

from sanning_anchor import (
    Batch,
    BatchRef,
    DamagedError,
    Depth,
    Link,
    PerProcess,
    Protection,
    Selection,
    StoreError,
    UsageError,
)
from sanning_anchor.plugins import pack_contents
from sanning_anchor_backends.postgres import columns, reading, schema
from sanning_anchor_backends.postgres.address import parse_address
from sanning_anchor_backends.postgres.finding import Search, starts_with
from sanning_anchor_backends.postgres.pool import Connection, Pool, Row
from sanning_anchor_backends.postgres.protections import protections

T = TypeVar("T")

_PAGE_ROWS = 1000


class PostgresStore:
    """Connects on first use. Only `prepare`, `append` and `create` make or change anything."""

    def __init__(self, url: str) -> None:
        self._address = parse_address(url)
        self._schema = f'"{self._address.schema}"'
        self._pool = PerProcess(partial(Pool, self._address))
        self._writes = self._prepared = self._exists = False

    def __str__(self) -> str:
        return self._address.shown

    def __repr__(self) -> str:
        return f"PostgresStore({self})"

    def prepare(self) -> None:
        self._writes = True
        self._pool.get().run(partial(schema.prepare, address=self._address))
        self._prepared = self._exists = True

    def protections(self) -> list[Protection]:
        return protections(self._pool.get(), self._address)

    def close(self) -> None:
        if pool := self._pool.discard():
            pool.close()

    def _run(self, action: Callable[[Connection], T]) -> T:
        pool = self._pool.get()
        if not self._exists:
            if self._writes:
                # The server was down when this writer started.
                self.prepare()
            elif not pool.run(partial(schema.version, address=self._address)):
                raise UsageError(f"there is no store at {self}")
            self._exists = True
        return pool.run(action)

    def _rows(self, query: str, parameters: Sequence[Any] | Mapping[str, Any]) -> list[Row]:
        return self._run(
            lambda connection: connection.execute(query, parameters, binary=True).fetchall()
        )

    def _pages(self, query: str, key: str, parameters: Mapping[str, Any]) -> Iterator[Row]:
        """`query` selects the two columns of `key` first. Nothing is held between pages."""
        after = ""
        while True:
            page = self._rows(f"{query} {after} order by {key} limit {_PAGE_ROWS}", parameters)
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = f"and ({key}) > (%(name)s, %(number)s)"
            parameters = {**parameters, "name": page[-1][0], "number": page[-1][1]}

    def _write(self, call: str, *arguments: Any) -> bool:
        if not self._prepared:
            self.prepare()
        return bool(self._rows(f"select {self._schema}.{call}", arguments)[0][0])

    def _ref(self, writer: str, number: int, start: str = "", end: str = "") -> BatchRef:
        name = f"{self._address.schema}.batches/{writer}/{number}"
        return BatchRef(name, writer, number, start, end)

    def append(self, batch: Batch) -> None:
        created = self._write(
            "append_batch(%s, %s, %s, %s, %s, %b, %b, %b, %b, %s, %s, %b, %b)",
            *columns.batch_cells(batch),
            *batch.signed,
            batch.index_bytes,
            pack_contents(batch.entries),
            orjson.dumps(list(columns.mentions(batch))).decode(),
            orjson.dumps(list(map(columns.record_cells, batch.entries))).decode(),
            [entry.envelope for entry in batch.entries],
            [entry.record for entry in batch.entries],
        )
        if not created:
            self._confirm_held(batch)

    def _confirm_held(self, batch: Batch) -> None:
        ref = self._ref(batch.checkpoint.writer, batch.checkpoint.batch)
        try:
            held = self.read(ref)
        except DamagedError:
            held = None
        if held != Batch(batch.signed, batch.index_bytes, list(batch.entries), []):
            raise StoreError(f"{self} holds something else at {ref.name}")

    def find(self, selection: Selection) -> Iterator[BatchRef]:
        search = Search(self._address.schema, selection)
        for row in self._pages(search.batches(), "writer, batch", search.parameters):
            yield self._ref(*row)
        for writer, number, table in self._rows(search.strays(), search.parameters):
            problem = f"it has rows in the table {table}, and none in batches"
            yield self._ref(writer, number)._replace(problem=problem)

    def read(self, ref: BatchRef, depth: Depth = Depth.CONTENTS) -> Batch:
        fetch = partial(reading.fetch, schema=self._address.schema, ref=ref, depth=depth)
        return reading.batch_from(*self._run(fetch), depth)

    def create(self, link: Link) -> bool:
        return self._write("create_link(%s, %s, %b)", link.chain, link.number, link.data)

    def _links_where(self, condition: str) -> str:
        return f"select chain, number, data from {self._schema}.links where {condition}"

    def head(self, chain: str, known: int = 0) -> Link | None:
        last = self._rows(self._links_where("chain = %s order by number desc limit 1"), [chain])
        return Link(*last[0]) if last else None

    def links(self, prefix: str = "") -> Iterator[Link]:
        query = self._links_where(starts_with("chain", "prefix") if prefix else "true")
        return (Link(*row) for row in self._pages(query, "chain, number", {"prefix": prefix}))
