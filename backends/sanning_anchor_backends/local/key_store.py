"""A folder as a key store: one file for each key."""

import os
from collections.abc import Iterator
from functools import partial

from sanning_anchor import Protection
from sanning_anchor_backends.key_names import KEYS_GONE, ObjectKeys, key_of
from sanning_anchor_backends.local.folder import Folder, write_durably


class FolderKeyStore(ObjectKeys):
    """Writes each key in place. A temporary file could outlive a crash, and so an erasure."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Folder(path)
        super().__init__(self._folder)

    def location(self) -> str:
        return self._folder.location()

    def protections(self) -> Iterator[Protection]:
        yield from self._folder.access()
        yield Protection(KEYS_GONE, "unknown", "a snapshot or backup of the disk keeps them")

    def put(self, name: str, key: bytes) -> None:
        self._folder.write(key_of(name), partial(write_durably, data=key))

    def delete(self, name: str) -> None:
        self._folder.remove(key_of(name), durably=True)
