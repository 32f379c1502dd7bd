"""What the log store and the key store share: one schema's tables, reached through a pool."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from sanning_anchor import PerProcess, UsageError
from sanning_anchor_backends.postgres.address import parse_address
from sanning_anchor_backends.postgres.pool import Parameters, Pool, Row
from sanning_anchor_backends.postgres.schema import Tables
from sanning_anchor_backends.postgres.writing import Write, Writes

_PAGE_ROWS = 1000


class Database:
    """Connects on first use. Reading creates nothing."""

    _tables: Tables

    def __init__(self, url: str) -> None:
        self._address = parse_address(url)
        self._schema = f'"{self._address.schema}"'
        self._pool = PerProcess(partial(Pool, self._address))
        self._writes = PerProcess(partial(Writes, self._address))
        self._is_writer = self._prepared = self._exists = False

    def __str__(self) -> str:
        return self._address.shown

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"

    def location(self) -> str:
        return self._address.shown

    def prepare(self) -> None:
        self._is_writer = True
        self._pool.get().run(partial(self._tables.prepare, address=self._address))
        self._prepared = self._exists = True

    def close(self) -> None:
        self._writes.discard()
        if pool := self._pool.discard():
            pool.close()

    def _existing(self) -> Pool:
        """The pool. Raises `UsageError` if there is no store."""
        pool = self._pool.get()
        if not self._exists:
            if self._is_writer:
                # The server was down when this writer started.
                self.prepare()
            elif not pool.run(partial(self._tables.version, address=self._address)):
                raise UsageError(f"there is no {self._tables.name} at {self}")
            self._exists = True
        return pool

    def _rows(self, query: str, parameters: Parameters) -> list[Row]:
        return self._existing().rows(query, parameters)

    def _pages(self, query: str, key: tuple[str, ...], given: Mapping[str, Any]) -> Iterator[Row]:
        """`query` selects the columns of `key` first. Nothing is held between pages."""
        columns, names = ", ".join(key), [f"after_{column}" for column in key]
        after = ""
        while True:
            page = self._rows(f"{query} {after} order by {columns} limit {_PAGE_ROWS}", given)
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = f"and ({columns}) > ({', '.join(f'%({name})s' for name in names)})"
            given = {**given, **dict(zip(names, page[-1], strict=False))}

    def _write(self, *writes: Write) -> list[bool | None]:
        if not self._prepared:
            self.prepare()
        return self._writes.get().make(self._pool.get(), writes)
