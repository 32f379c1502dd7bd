"""Every event id of a trail, in 16 bytes each."""

from collections import Counter
from collections.abc import Iterator
from uuid import UUID


class EventIds:
    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(256)]

    def extend(self, event_ids: list[str]) -> None:
        packed = bytes.fromhex("".join(event_ids).replace("-", ""))
        for at in range(0, len(packed), 16):
            self._buckets[packed[at]] += packed[at : at + 16]

    def review(self, wanted: set[str]) -> tuple[list[str], set[str]]:
        """The ids that occur more than once, and those of `wanted` that occur."""
        sought = {UUID(event_id).bytes: event_id for event_id in wanted}
        repeated: list[str] = []
        present: set[str] = set()
        for bucket in self._buckets:
            counts = Counter(_split(bytes(bucket)))
            if 16 * len(counts) != len(bucket):
                repeated += (str(UUID(bytes=each)) for each, count in counts.items() if count > 1)
            if sought:
                present.update(sought[each] for each in counts if each in sought)
        return repeated, present


def _split(packed: bytes) -> Iterator[bytes]:
    return (packed[at : at + 16] for at in range(0, len(packed), 16))
