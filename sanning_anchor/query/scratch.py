"""Keeps checked bytes on disk until their verdict is known, so that memory stays flat."""

import os
import tempfile
import weakref
from typing import NamedTuple

import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sanning_anchor.errors import UsageError


class Place(NamedTuple):
    offset: int
    length: int


def compressed(data: bytes) -> bytes:
    # A copy, since zstandard's own result keeps a buffer of the size of `data`.
    return memoryview(zstandard.compress(data, 1)).tobytes()


class Scratch:
    """A temporary file with no name.

    Its key is only in memory, so nobody can alter it, and no erasable content stays on the disk.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._cipher = AESGCM(os.urandom(32))
        self._length = 0

    def put(self, packed: bytes) -> Place:
        """Keeps bytes that `compressed` gave. Raises `UsageError` if the disk is full."""
        sealed = self._cipher.encrypt(self._length.to_bytes(12), packed, None)
        place = Place(self._length, len(sealed))
        try:
            self._file.seek(place.offset)
            self._file.write(sealed)
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None
        self._length += place.length
        return place

    def get(self, place: Place) -> bytes:
        """The bytes, as they were before they were compressed."""
        self._file.seek(place.offset)
        sealed = self._file.read(place.length)
        return zstandard.decompress(self._cipher.decrypt(place.offset.to_bytes(12), sealed, None))
