"""What the encoder and the decoder of contents must agree on.

Each step repeats the conversation so far. A run's contents are therefore compressed as one zstd
stream, of which each batch holds a piece.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

PIECE_PREFIX = b"\xffsa2"
"""Starts each stored piece, so that a store need not try to compress it again."""

WINDOW_BYTES = 2 * 2**20
_BUDGET_BYTES = 256 * 2**20
_STREAM_BYTES = WINDOW_BYTES + 2**19
"""What a stream takes besides its sources."""

StreamId = tuple[str, str | None]
"""A run's id, or a loose record's event id, and its case."""


class OpenStreams(Generic[T]):
    """One writer's open streams, within a budget of memory. The longest unused is dropped first.

    Both sides follow this rule, so a decoder still has each stream that the encoder continued.
    """

    def __init__(self) -> None:
        self._streams: OrderedDict[StreamId, tuple[T, int]] = OrderedDict()
        self._bytes = 0

    def take(self, stream_id: StreamId) -> T | None:
        """Removes the stream and returns it, if it is open."""
        stream, size = self._streams.pop(stream_id, (None, 0))
        self._bytes -= size
        return stream

    def displaced_by(self, sources: int) -> list[T]:
        """The streams that one more, with this many bytes of sources, would push out."""
        excess, displaced = self._bytes + sources + _STREAM_BYTES - _BUDGET_BYTES, []
        for stream, size in self._streams.values():
            if excess <= 0:
                break
            excess -= size
            displaced.append(stream)
        return displaced

    def keep(self, stream_id: StreamId, stream: T, sources: int) -> None:
        """Adds a stream that is not open, as the most recently used."""
        for _ in self.displaced_by(sources):
            self.take(next(iter(self._streams)))
        self._streams[stream_id] = stream, sources + _STREAM_BYTES
        self._bytes += sources + _STREAM_BYTES
