"""Reads a batch in one statement, and compares its columns with its signed bytes."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from sanning_anchor import Batch, DamagedError, Depth, Entry
from sanning_anchor.formats.statement import Signed
from sanning_anchor.storage.segment import unpack_contents
from sanning_anchor_backends.postgres import columns
from sanning_anchor_backends.postgres.columns import BATCH_COLUMNS, RECORD_COLUMNS, selected

_OF_BATCH = "where writer = %(writer)s and batch = %(batch)s"
_RECORD_ROW = ("position", "envelope", "record", *RECORD_COLUMNS)


@cache
def query(schema: str, depth: Depth) -> str:
    """One row: the batch, its mentions, and an array for each column of its records."""
    arrays = ", ".join(f"array_agg({selected(column)})" for column in _RECORD_ROW)
    records = f"""
        select {arrays} from (select * from "{schema}".records {_OF_BATCH} order by position) as r
    """
    return f"""
        select {", ".join(map(selected, BATCH_COLUMNS))}, checkpoint, signature, batch_index,
            {"contents" if depth == Depth.CONTENTS else "null"}, mentioned.*, recorded.*
        from "{schema}".batches,
            (select array_agg(kind), array_agg(value) from "{schema}".mentions {_OF_BATCH})
                as mentioned,
            ({records if depth >= Depth.RECORDS else "select"}) as recorded
        {_OF_BATCH}
    """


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
    rows: list[tuple[Any, ...]], packed: bytes | None, count: int, problems: list[str]
) -> Iterator[Entry]:
    contents = {} if packed is None else dict(enumerate(unpack_contents(packed, count)))
    positions = [row[0] for row in rows]
    if len(positions) != count or positions != list(range(count)):
        problems.append(
            f"its checkpoint signs {count} records, numbered from 0, and the table records "
            f"has {len(positions)} rows, at the positions {positions!r:.200}"
        )
    for row in rows:
        entry = Entry(row[1] or b"", row[2] or b"", contents.get(row[0]))
        if row[3:] != (signed := columns.record_cells(entry)):
            place = f"its row at position {row[0]} of records"
            problems += _disagreements(place, RECORD_COLUMNS, row[3:], signed)
        yield entry


def batch_from(rows: list[tuple[Any, ...]], depth: Depth) -> Batch:
    if len(rows) != 1:
        raise DamagedError(f"it has {len(rows)} rows in the table batches")
    cells, rest = rows[0][: len(BATCH_COLUMNS)], rows[0][len(BATCH_COLUMNS) :]
    body, signature, index, packed, kinds, values, *arrays = rest
    entries: list[Entry] = []
    problems: list[str] = []
    batch = Batch(Signed(body or b"", signature or b""), index or b"", entries, problems)
    signed = columns.batch_cells(batch)
    problems += _disagreements("its row of batches", BATCH_COLUMNS, cells, signed)
    problems += _mention_problems(set(zip(kinds or (), values or (), strict=True)), batch)
    if depth >= Depth.RECORDS:
        records = list(zip(*(array or () for array in arrays), strict=True))
        packed = (packed or b"") if depth == Depth.CONTENTS else None
        entries += _entries(records, packed, batch.checkpoint.leaf_count, problems)
    return batch
