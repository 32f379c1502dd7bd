"""Hashes a tool's files, within the limits that the handler was given."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from sanning_anchor.capture.conversions import remember_file
from sanning_anchor.capture.declared_files import DeclaredFile, parsed
from sanning_anchor.capture.fields import Fields, known, text
from sanning_anchor.capture.snapshot import Snapshots
from sanning_anchor.errors import ConfigurationError
from sanning_anchor.formats.record import MAX_CONTENT_BYTES
from sanning_anchor.recorder.outcome import Content

DEFAULT_MAX_BYTES = 25 * 2**20

_CHUNK_BYTES = 2**20
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_OPEN_FILE = os.O_RDONLY | _NO_FOLLOW | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_OPEN_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | getattr(os, "O_DIRECTORY", 0)


class FileRecord(NamedTuple):
    event: str
    content: Content
    artifact: Fields


class _Unreadable(Exception):
    def __init__(self, reason: str, message: str) -> None:
        self.reason, self.message = reason, message


class FileReader:
    """`artifacts={"root": ..., "max_bytes": ..., "store": ...}`."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if options is None:
            options = {}
        if not isinstance(options, Mapping) or options.keys() - {"root", "max_bytes", "store"}:
            raise ConfigurationError(
                f"artifacts takes root, max_bytes and store, not {options!r:.200}"
            )
        self._given_root = _checked_root(options.get("root", os.curdir))
        self._max_bytes = options.get("max_bytes", DEFAULT_MAX_BYTES)
        self._store = options.get("store", False)
        if type(self._max_bytes) is not int or self._max_bytes < 0:
            raise ConfigurationError(
                f"max_bytes must be a number of bytes, not {self._max_bytes!r}"
            )
        if type(self._store) is not bool:
            raise ConfigurationError(f"store must be True or False, not {self._store!r}")
        if self._store and self._max_bytes > MAX_CONTENT_BYTES:
            raise ConfigurationError(
                f"with store, max_bytes is {MAX_CONTENT_BYTES >> 20} MiB at most"
            )

    @cached_property
    def _root(self) -> str | None:
        """Resolved at the first file, since a handler may be made on an event loop."""
        return self._given_root and os.path.realpath(os.path.expanduser(self._given_root))

    def records(self, files: Iterable[DeclaredFile], snapshots: Snapshots) -> Iterator[FileRecord]:
        seen: dict[str, set[str | None]] = {}
        for position, file in enumerate(parsed(files)):
            located = None if file.path is None else self._locate(file.path)
            if file.only_if_it_exists and not os.path.isfile(located or ""):
                continue
            if located is not None:
                # A message may name one file twice, as its artifact and as its text.
                names = seen.setdefault(str(PurePath(located)), set())
                if names and (file.name is None or file.name in names):
                    continue
                names.add(file.name)
            path = file.path or ""
            name = file.name or PurePath(path).name or path or f"artifact-{position}"
            described = known(name=text(name[:1024]), path=text(path))
            try:
                if located is None:
                    content = self._hash_bytes(file.data or b"", snapshots)
                else:
                    content = self._hash_file(located)
            except _Unreadable as why:
                cause = {"reason": why.reason, "message": why.message}
                exact = snapshots.take({**known(name=name, path=path), **cause})
                yield FileRecord("artifact_unreadable", exact, {**described, **cause})
            else:
                described |= known(content_type=text(file.content_type))
                described |= {"byte_length": content.length, "sha256": content.hash}
                if self._store:
                    described["stored"] = True
                yield FileRecord("artifact", content, described)

    def _locate(self, path: str) -> str:
        """A relative path starts at the working directory, as the tool's did, or at the root."""
        if self._root is None or os.path.isabs(path):
            return path
        from_root = os.path.join(self._root, path)
        if not os.path.lexists(path):
            return from_root
        usable = self._is_inside(os.path.realpath(path)) or not os.path.lexists(from_root)
        return os.path.join(os.getcwd(), path) if usable else from_root

    def _is_inside(self, resolved: str) -> bool:
        return self._root is not None and PurePath(resolved).is_relative_to(self._root)

    def _check_size(self, length: int) -> None:
        if length > self._max_bytes:
            raise _Unreadable("too_large", f"it is larger than max_bytes, {self._max_bytes}")

    def _hash_bytes(self, data: bytes, snapshots: Snapshots) -> Content:
        digest = remember_file(snapshots.files, data)["sha256"]
        self._check_size(len(data))
        return Content(data if self._store else None, digest, len(data))

    def _hash_file(self, path: str) -> Content:
        if self._root is None:
            raise _Unreadable("path_reading_disabled", "the handler has no root to read under")
        try:
            resolved = os.path.realpath(path)
            if not self._is_inside(resolved):
                raise _Unreadable("outside_root", "it is outside the handler's root")
            # Before it is opened as well as after: opening a device can have effects.
            self._check_kind(os.lstat(resolved))
            with open(_open_beneath(self._root, resolved), "rb", buffering=0) as file:
                self._check_kind(os.fstat(file.fileno()))
                digest, chunks, length = hashlib.sha256(), [], 0
                while chunk := file.read(_CHUNK_BYTES):
                    length += len(chunk)
                    self._check_size(length)
                    digest.update(chunk)
                    if self._store:
                        chunks.append(chunk)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise _Unreadable("not_found", "there is no file there") from None
        except OSError as error:
            raise _Unreadable("read_failed", error.strerror or type(error).__name__) from None
        return Content(b"".join(chunks) if self._store else None, digest.hexdigest(), length)

    def _check_kind(self, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise _Unreadable("not_a_regular_file", "it is not a regular file")
        self._check_size(status.st_size)


def _checked_root(root: object) -> str | None:
    if root is None:
        return None
    if not isinstance(root, str | os.PathLike) or not os.fspath(root):
        raise ConfigurationError(f"root must be a folder's path or None, not {root!r}")
    path = os.fsdecode(root)
    if path.startswith("~") or os.path.isabs(path):
        return path
    # This reads no disk, but LangGraph's dev server refuses `os.getcwd` on its loop.
    return os.path.join(os.fsdecode(os.getcwdb()), path)


def _open_beneath(root: str, resolved: str) -> int:
    """Follows no symlink, so one swapped in since the path was resolved cannot lead outside."""
    if not _NO_FOLLOW:
        return os.open(resolved, _OPEN_FILE)
    *folders, name = PurePath(resolved).relative_to(root).parts or (resolved,)
    descriptor = os.open(root, _OPEN_FOLDER)
    try:
        for folder in folders:
            parent, descriptor = (
                descriptor,
                os.open(folder, _OPEN_FOLDER | _NO_FOLLOW, dir_fd=descriptor),
            )
            os.close(parent)
        return os.open(name, _OPEN_FILE, dir_fd=descriptor)
    finally:
        os.close(descriptor)
