"""A batch as one object, which stock `zstd` unpacks to lines of JSON.

header   skippable frame: a tag, and the lengths of the next three frames
index    two lines: the signed checkpoint, the index
records  two lines for each entry: its envelope, its record
contents one line for each entry
trailer  skippable frame: SHA-256 of all before it, as some bits of a frame change nothing
"""

import base64
import binascii
import hashlib
import struct
import threading
from collections.abc import Callable, Iterable, Sequence

import zstandard

from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.statement import Signed
from sanning_anchor.plugins.protocols import Depth

_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50
_LENGTHS = struct.Struct("<QQQ")
_TAG = b"sanning1"
_PREAMBLE = _SKIPPABLE.pack(_SKIPPABLE_MAGIC, len(_TAG) + _LENGTHS.size) + _TAG
_HEADER_BYTES = len(_PREAMBLE) + _LENGTHS.size
_TRAILER = _SKIPPABLE.pack(_SKIPPABLE_MAGIC, 32)
_TRAILER_BYTES = len(_TRAILER) + 32

MAX_INDEX_BYTES = 16 * 2**20
MAX_RECORDS_BYTES = 64 * 2**20
MAX_CONTENTS_BYTES = 768 * 2**20
MAX_SEGMENT_BYTES = 2**30
MAX_ENTRIES = 4096
_FIRST_READ = {Depth.INDEX: 4096, Depth.RECORDS: 32_768}

# Each step repeats the conversation so far, so the window must reach back to the last step.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, window_log=25, hash_log=16)


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _frame(lines: Iterable[bytes]) -> bytes:
    return _codecs.compressor.compress(b"\n".join([*lines, b""]))


def _lines(frame: bytes, count: int | None, limit: int, what: str) -> list[bytes]:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limit:
            raise DamagedError(f"its {what} would unpack to more than {limit >> 20} MiB")
        text = _codecs.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise DamagedError(f"its {what} cannot be unpacked ({error})") from None
    *lines, rest = text.split(b"\n", 2 * MAX_ENTRIES if count is None else count)
    if rest or (len(lines) % 2 if count is None else len(lines) != count):
        raise DamagedError(f"its {what} have the wrong number of lines")
    return lines


def _with_checksum(data: bytes) -> bytes:
    return b"".join((data, _TRAILER, hashlib.sha256(data).digest()))


def _has_checksum(data: bytes) -> bool:
    checksum = hashlib.sha256(memoryview(data)[:-_TRAILER_BYTES]).digest()
    return data[-_TRAILER_BYTES:] == _TRAILER + checksum


def _content_line(content: bytes | None) -> bytes:
    if content is None:
        return b"null"
    if content.startswith(b"{") and b"\n" not in content:
        return content
    return b'"%b"' % base64.b64encode(content)


def _content_of(line: bytes) -> bytes | None:
    if line.startswith(b"{"):
        return line
    if line == b"null":
        return None
    try:
        return base64.b64decode(line[1:-1], validate=True)
    except binascii.Error:
        raise DamagedError("one of its contents is not base64") from None


def _contents_frame(entries: Sequence[Entry]) -> bytes:
    return _frame([_content_line(entry.content) for entry in entries])


def _contents(frame: bytes, count: int) -> list[bytes | None]:
    return [_content_of(line) for line in _lines(frame, count, MAX_CONTENTS_BYTES, "contents")]


def pack_contents(entries: Sequence[Entry]) -> bytes:
    """The contents alone, for a store that keeps records as rows."""
    return _with_checksum(_contents_frame(entries))


def unpack_contents(data: bytes, count: int) -> list[bytes | None]:
    if not _has_checksum(data):
        raise DamagedError("its contents do not match their checksum")
    return _contents(data[:-_TRAILER_BYTES], count)


def encode(batch: Batch) -> bytes:
    frames = (
        _frame((batch.signed.encode(), batch.index_bytes)),
        _frame([line for entry in batch.entries for line in entry[:2]]),
        _contents_frame(batch.entries),
    )
    return _with_checksum(b"".join((_PREAMBLE, _LENGTHS.pack(*map(len, frames)), *frames)))


def decode(read: Callable[[int], bytes], depth: Depth) -> Batch:
    """Reads no further than `depth` needs. `read(n)` gives the object's first n bytes at most."""
    asked = _FIRST_READ.get(depth, MAX_SEGMENT_BYTES)
    data = read(asked)
    if len(data) < _HEADER_BYTES or not data.startswith(_PREAMBLE):
        raise DamagedError("it does not start as a batch does")
    lengths = _LENGTHS.unpack_from(data, len(_PREAMBLE))
    index_end = _HEADER_BYTES + lengths[0]
    records_end = index_end + lengths[1]
    end = records_end + lengths[2]
    needed = (index_end, records_end, end)[depth]
    if asked < needed <= MAX_SEGMENT_BYTES:
        data = read(needed)

    signed, index = _lines(
        data[_HEADER_BYTES:index_end], 2, MAX_INDEX_BYTES, "checkpoint and index"
    )
    entries: list[Entry] = []
    problems = []
    if depth >= Depth.RECORDS:
        lines = _lines(data[index_end:records_end], None, MAX_RECORDS_BYTES, "records")
        contents: list[bytes | None] = [None] * (len(lines) // 2)
        if depth == Depth.CONTENTS:
            contents = _contents(data[records_end:end], len(contents))
            if len(data) != end + _TRAILER_BYTES or not _has_checksum(data):
                problems.append("its bytes do not match its checksum")
        entries = list(map(Entry, lines[::2], lines[1::2], contents))
    return Batch(Signed.decode(signed), index, entries, problems)
