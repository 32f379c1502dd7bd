"""Turns the contents that a batch stores back into the contents that its records commit to."""

import io
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import zstandard

from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.batch import Batch, content_limit
from sanning_anchor.formats.canonical import sha256
from sanning_anchor.formats.checkpoint import Piece
from sanning_anchor.formats.keys import KeyName, decrypt
from sanning_anchor.formats.streams import MAX_WINDOW_BYTES, PIECE_PREFIX, OpenStreams

_KEYS_KEPT = 4096
_FEED_BYTES = 1024
"""zstd unpacks this much to 32 MiB at most, which bounds what a hostile piece can take."""

FindKey = Callable[[str], bytes | None]
"""Gives the key with this name, or None if there is none. `KeyStore.get` is one."""


class Hidden(NamedTuple):
    """Stands for a content that the batch holds but that was not decoded.

    Unless it is `damaged`, its stored bytes match the hash in the index.
    """

    reason: Literal["skipped", "base_missing", "damaged", "encrypted", "key_missing", "wrong_key"]
    """`base_missing`: it builds on an earlier batch that was not decoded. `encrypted`: the decoder
    has no key store. `key_missing`: the key store lacks its key."""
    detail: str = ""
    key: str | None = None
    """The name of its key, if it is encrypted."""


class _Stream(NamedTuple):
    decompressor: "zstandard.ZstdDecompressionObj"
    window: int
    last_batch: int


def key_name(batch: Batch, piece: Piece) -> str | None:
    """The name of the key that encrypts a piece of this batch, if one does."""
    if piece.key is None:
        return None
    checkpoint = batch.checkpoint
    return str(
        KeyName.of(piece.case_id, piece.owner, checkpoint.agent_id, checkpoint.writer, piece.key)
    )


class Decoder:
    """Decodes the batches of one writer, given in order. `find_key` opens encrypted contents."""

    def __init__(self, find_key: FindKey | None = None) -> None:
        self._find_key = lru_cache(_KEYS_KEPT)(find_key) if find_key else None
        self._streams: OpenStreams[_Stream] = OpenStreams()
        self._one_shot = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)

    def contents(
        self, batch: Batch, runs: Container[str] | None = None
    ) -> Iterator[bytes | Hidden | None]:
        """The content of each entry, or None if none was kept.

        With `runs`, which holds run ids and the event ids of loose records, others may be skipped.
        The batch must have been read with its contents. Raises `DamagedError` if its checkpoint or
        index cannot be parsed, and whatever `find_key` raises.
        """
        contents: list[bytes | Hidden | None] = [entry.content for entry in batch.entries]
        pieces = batch.index.pieces
        if problem := _problem_with(pieces, len(contents)):
            return iter([Hidden("damaged", problem)] * len(contents))
        for piece in pieces:
            decoded = self._decode(batch, piece, runs is None or piece.owner in runs)
            for nth, at in enumerate(piece.positions):
                contents[at] = decoded if isinstance(decoded, Hidden) else decoded[nth]
        return iter(contents)

    def _decode(self, batch: Batch, piece: Piece, wanted: bool) -> list[bytes] | Hidden:
        stream_id, number = (piece.owner, piece.case_id), batch.checkpoint.batch
        stream = self._streams.take(stream_id)
        if stream and stream.last_batch != piece.base:
            stream = None
        name = key_name(batch, piece)

        stored, *others = (batch.entries[at].content for at in piece.positions)
        if stored is None or sha256(stored) != piece.hash or others.count(None) != len(others):
            return Hidden("damaged", "its stored content does not match the signed index", name)
        if not wanted:
            return Hidden("skipped", key=name)

        data = memoryview(stored)[len(PIECE_PREFIX) :]
        if name:
            if self._find_key is None:
                return Hidden("encrypted", key=name)
            if (key := self._find_key(name)) is None:
                return Hidden("key_missing", f"the key store has no key {name}", name)
            try:
                data = memoryview(decrypt(key, name, number, data))
            except DamagedError as error:
                return Hidden("wrong_key", str(error), name)
        if stream is None and piece.base is not None:
            return Hidden("base_missing", f"its content builds on batch {piece.base}", name)

        try:
            stream = stream or self._new_stream(data, piece.last)
            contents = _unpack(stream.decompressor, data, piece.lengths)
        except (zstandard.ZstdError, DamagedError) as error:
            return Hidden("damaged", f"its content cannot be unpacked ({error})", name)
        if not piece.last:
            self._streams.keep(stream_id, stream._replace(last_batch=number), stream.window)
        return contents

    def _new_stream(self, start: memoryview, last: bool) -> _Stream:
        if last:
            return _Stream(self._one_shot.decompressobj(), 0, 0)
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        window = zstandard.get_frame_parameters(start).window_size
        return _Stream(decompressor.decompressobj(), window, 0)


def _problem_with(pieces: list[Piece], count: int) -> str | None:
    positions = [at for piece in pieces for at in piece.positions]
    if len(set(positions)) != len(positions) or max(positions, default=-1) >= count:
        return "the index places contents where the batch has no records for them"
    if sum(sum(piece.lengths) for piece in pieces) > content_limit(count):
        return f"the batch's contents would unpack to more than {content_limit(count) >> 20} MiB"
    return None


def _unpack(
    decompressor: "zstandard.ZstdDecompressionObj", data: memoryview, lengths: list[int]
) -> list[bytes]:
    unpacked, total = io.BytesIO(), sum(lengths)
    for at in range(0, len(data), _FEED_BYTES):
        unpacked.write(decompressor.decompress(data[at : at + _FEED_BYTES]))
        if unpacked.tell() > total:
            break
    if unpacked.tell() != total:
        raise DamagedError("its length is not what the index says")
    whole = unpacked.getvalue()
    return [whole[start:end] for start, end in pairwise((0, *accumulate(lengths)))]
