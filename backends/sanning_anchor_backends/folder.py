"""A folder as an object store."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from sanning_anchor import (
    ObjectBackedStore,
    Protection,
    StoredObject,
    StoreError,
    StoreUnavailableError,
)
from sanning_anchor._support.user_input import local_path

_LASTING = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOTSUP}
_NO_FILE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO}
_BINARY = getattr(os, "O_BINARY", 0)
# A FIFO planted in a store must not hang its reader.
_READ = os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY


def _sync_folder(path: str) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_durably(path: str, data: bytes) -> None:
    descriptor = os.open(path, _CREATE, 0o600)
    try:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[os.write(descriptor, remaining) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """Files appear whole or not at all, survive a power cut, and are private to their owner."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = str(local_path(path))
        self._durable_folders: set[str] = set()

    def __str__(self) -> str:
        return self.path

    def _error(self, doing: str, error: OSError) -> StoreError:
        kind = StoreError if error.errno in _LASTING else StoreUnavailableError
        return kind(f"cannot {doing} the folder {self.path}: {error.strerror or error}")

    def _make_folder(self, path: str) -> None:
        """Syncs its parent even if it exists, as whoever made it may not have got that far."""
        if path in self._durable_folders:
            return
        parent = os.path.dirname(path)
        exists = os.path.isdir(path)
        if exists and len(path) <= len(self.path):
            return
        self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        _sync_folder(parent)
        if len(self._durable_folders) > 4096:
            self._durable_folders.clear()
        self._durable_folders.add(path)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        path = os.path.join(self.path, key)
        folder = os.path.dirname(path)
        temporary = os.path.join(folder, f".{os.urandom(8).hex()}.tmp")
        try:
            self._make_folder(folder)
            try:
                _write_durably(temporary, data)
                os.link(temporary, path)
                created = True
            except FileExistsError:
                created = False
            finally:
                with suppress(OSError):
                    os.unlink(temporary)
            # Also when it existed: an earlier attempt may have failed just here.
            _sync_folder(folder)
        except OSError as error:
            self._durable_folders.clear()
            raise self._error("write to", error) from error
        return created

    def get(self, key: str, version: str | None = None, length: int | None = None) -> bytes | None:
        try:
            descriptor = os.open(os.path.join(self.path, key), _READ)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    return None
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(min(status.st_size, length or status.st_size))
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _NO_FILE:
                return None
            raise self._error("read", error) from error

    def list(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        folders = [prefix[: prefix.rfind("/") + 1]]
        while folders:
            folder = folders.pop()
            try:
                with os.scandir(os.path.join(self.path, folder)) as entries:
                    for entry in entries:
                        key = folder + entry.name
                        if not key.startswith(prefix):
                            continue
                        if not entry.is_dir(follow_symlinks=False):
                            yield StoredObject(key)
                        elif key >= start[: len(key)] and not (stop and key > stop):
                            folders.append(key + "/")
            except OSError as error:
                if error.errno not in _NO_FILE:
                    raise self._error("read", error) from error

    def folders(self, prefix: str) -> Iterator[str]:
        try:
            with os.scandir(os.path.join(self.path, prefix)) as entries:
                yield from (each.name for each in entries if each.is_dir(follow_symlinks=False))
        except OSError as error:
            if error.errno not in _NO_FILE:
                raise self._error("read", error) from error

    def protections(self) -> Iterator[Protection]:
        existing = self.path
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        if not os.path.isdir(existing):
            raise StoreError(f"{existing} is not a folder")
        writable = os.access(existing, os.W_OK | os.X_OK)
        yield Protection("writable by this user", "on" if writable else "off", existing)
        if existing == self.path:
            mode = stat.S_IMODE(os.stat(existing).st_mode)
            yield Protection(
                "private to its owner", "off" if mode & 0o077 else "on", f"mode {mode:o}"
            )
        yield Protection(
            "write-once", "off", "whoever owns a folder can change it; verify shows that"
        )


class FsLogStore(ObjectBackedStore):
    """The log store and chain store in a folder, which is made at the first write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(Folder(path))
