"""Adds files to a zip, and deflates only once what several of them start with.

A pack has a file for each content, and each step of a run repeats the conversation so far.
"""

import time
import zipfile
import zlib
from functools import lru_cache

_LEVEL = 1
_BLOCK_BYTES = 64 * 2**10
_WINDOW_BYTES = 32 * 2**10
"""How far back deflate refers."""
_BLOCKS_KEPT = 256
_END_OF_STREAM = b"\x03\x00"


def _deflate(before: bytes, block: bytes) -> bytes:
    """Part of a deflate stream, which can stand wherever `block` follows `before`."""
    deflater = zlib.compressobj(_LEVEL, wbits=-zlib.MAX_WBITS, zdict=before)
    return deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)


class Deflater:
    """Has the two methods that `zipfile` calls of a compressor."""

    def __init__(self) -> None:
        self._deflate = lru_cache(_BLOCKS_KEPT)(_deflate)

    def add(self, archive: zipfile.ZipFile, name: str, data: bytes) -> None:
        member = zipfile.ZipInfo(name, time.localtime()[:6])
        member.compress_type = zipfile.ZIP_DEFLATED
        with archive.open(member, "w") as file:
            # zipfile has no public way to this. If it ignored it, the file would still be right.
            file._compressor = self  # type: ignore[attr-defined]
            file.write(data)

    def compress(self, data: bytes) -> bytes:
        return b"".join(
            self._deflate(data[max(at - _WINDOW_BYTES, 0) : at], data[at : at + _BLOCK_BYTES])
            for at in range(0, len(data), _BLOCK_BYTES)
        )

    def flush(self) -> bytes:
        return _END_OF_STREAM
