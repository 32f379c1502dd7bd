"""Reads a batch, and compares its columns with its signed bytes."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from sanning_anchor import Batch, BatchRef, DamagedError, Depth, Entry
from sanning_anchor.plugins import Signed, unpack_contents
from sanning_anchor_backends.postgres import columns
from sanning_anchor_backends.postgres.columns import RECORD_COLUMNS, selected
from sanning_anchor_backends.postgres.pool import Connection, Row


def _disagreements(
    place: str, names: Sequence[str], held: Sequence[Any], signed: Sequence[Any]
) -> Iterator[str]:
    for name, cell, wanted in zip(names, held, signed, strict=True):
        if cell != wanted:
            yield (
                f"the column {name} of {place} holds {cell!r:.80}, "
                f"and the signed bytes say {wanted!r:.80}"
            )


def _mention_problems(held: set[tuple[str, str | None]], batch: Batch) -> Iterator[str]:
    signed = columns.mentions(batch)
    for pair in sorted(held - signed, key=str):
        yield f"the table mentions has a row {pair!r:.160}, which its index does not"
    for pair in sorted(signed - held, key=str):
        yield f"the table mentions lacks the row {pair!r:.160}, which its index has"


def _entries(
    rows: list[Row], packed: bytes | None, batch: Batch, problems: list[str]
) -> Iterator[Entry]:
    count = batch.checkpoint.leaf_count
    contents = {} if packed is None else dict(enumerate(unpack_contents(packed, count)))
    positions = [row[0] for row in rows]
    if len(positions) != count or positions != list(range(count)):
        problems.append(
            f"its checkpoint signs {count} records, numbered from 0, and the table records "
            f"has {len(positions)} rows, at the positions {positions!r:.200}"
        )
    for row in rows:
        entry = Entry(row[1] or b"", row[2] or b"", contents.get(row[0]))
        if row[3:] != (signed := columns.record_cells(entry, batch)):
            place = f"its row at position {row[0]} of records"
            problems += _disagreements(place, RECORD_COLUMNS, row[3:], signed)
        yield entry


class Query(NamedTuple):
    """How to read a batch."""

    schema: str
    batch_columns: tuple[str, ...]
    """Those of `BATCH_COLUMNS` that can be read."""
    depth: Depth

    def fetch(self, connection: Connection, ref: BatchRef) -> tuple[list[Row], list[Row]]:
        """The batch's rows in `batches` and in `records`."""
        batch_sql, records_sql = _sql(self)
        run = partial(connection.execute, params=ref._asdict(), binary=True)
        # Not pipelined: psycopg then logs a warning of its own beside each error.
        batches = run(batch_sql).fetchall()
        return batches, run(records_sql).fetchall() if self.depth >= Depth.RECORDS else []

    def batch_from(self, rows: list[Row], records: list[Row]) -> Batch:
        if len(rows) != 1:
            raise DamagedError(f"it has {len(rows)} rows in the table batches")
        *cells, body, signature, index, packed, kinds, values = rows[0]
        entries: list[Entry] = []
        problems: list[str] = []
        batch = Batch(Signed(body or b"", signature or b""), index or b"", entries, problems)
        signed = columns.batch_cells(batch)[: len(cells)]
        problems += _disagreements("its row of batches", self.batch_columns, cells, signed)
        problems += _mention_problems(set(zip(kinds or (), values or (), strict=True)), batch)
        if self.depth >= Depth.RECORDS:
            packed = (packed or b"") if self.depth == Depth.CONTENTS else None
            entries += _entries(records, packed, batch, problems)
        return batch


@cache
def _sql(query: Query) -> tuple[str, str]:
    schema, batch_columns, depth = query
    of_batch = "where writer = %(writer)s and batch = %(number)s"
    batch = f"""
        select {", ".join(map(selected, batch_columns))}, checkpoint, signature, batch_index,
            {"contents" if depth == Depth.CONTENTS else "null"}, kinds, names
        from "{schema}".batches, (
            select array_agg(kind) as kinds, array_agg(value) as names
            from "{schema}".mentions {of_batch}
        ) as mentioned
        {of_batch}
    """
    records = f"""
        select position, envelope, record, {", ".join(map(selected, RECORD_COLUMNS))}
        from "{schema}".records {of_batch} order by position
    """
    return batch, records
