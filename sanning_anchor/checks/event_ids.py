"""Step 2, across the trail: no event id occurs twice."""

from collections import Counter
from collections.abc import Collection, Iterator
from uuid import UUID

_ID_BYTES = 16
_ROW_BYTES = 32
HASH_DIGITS = 2 * (_ROW_BYTES - _ID_BYTES)


class EventIds:
    """Every event id of a trail with the start of its record's hash, in 32 bytes each."""

    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(256)]

    @staticmethod
    def row(event_id: str, payload_hash: str) -> str:
        return event_id + payload_hash[:HASH_DIGITS]

    def extend(self, rows: list[str]) -> None:
        packed = bytes.fromhex("".join(rows).replace("-", ""))
        for at in range(0, len(packed), _ROW_BYTES):
            self._buckets[packed[at]] += packed[at : at + _ROW_BYTES]

    def review(self, wanted: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """Returns the repeated ids, and the start of the hash of each `wanted` one here."""
        sought = {event_id.replace("-", ""): event_id for event_id in wanted}
        repeated: list[str] = []
        present: dict[str, str] = {}
        for bucket in map(bytes, self._buckets):
            ids = list(_column(bucket, 0))
            if len(set(ids)) != len(ids):
                repeated += (str(UUID(bytes=each)) for each, n in Counter(ids).items() if n > 1)
            if sought:
                for each, digest in zip(ids, _column(bucket, _ID_BYTES), strict=True):
                    if event_id := sought.get(each.hex()):
                        present[event_id] = digest.hex()
        return repeated, present


def _column(rows: bytes, offset: int) -> Iterator[bytes]:
    return (rows[at : at + _ID_BYTES] for at in range(offset, len(rows), _ROW_BYTES))
