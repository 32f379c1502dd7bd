"""The key store in a database."""

from collections.abc import Iterator

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.postgres import protections, schema
from sanning_anchor_backends.postgres.database import Database
from sanning_anchor_backends.postgres.finding import starts_with
from sanning_anchor_backends.postgres.writing import Write


class PostgresKeyStore(Database):
    _tables = schema.KEYS

    def protections(self) -> list[Protection]:
        return protections.of_key_store(self._pool.get(), self._address)

    def put(self, name: str, key: bytes) -> None:
        self._write(Write("put_key(%s, %b)", (name, key)))

    def get(self, name: str) -> bytes | None:
        rows = self._rows(f"select key from {self._schema}.keys where name = %s", [name])
        return rows[0][0] if rows else None

    def names(self, prefix: str) -> Iterator[str]:
        query = f"select name from {self._schema}.keys where {starts_with('name', 'prefix')}"
        return (name for (name,) in self._pages(query, ("name",), {"prefix": prefix}))

    def delete(self, name: str) -> None:
        self._existing()
        self._write(Write("delete_key(%s)", (name,)))
        if self._rows(f"select 1 from {self._schema}.keys where name = %s", [name]):
            raise StoreError(f"{self} still holds the key {name}: a trigger or policy keeps it")
