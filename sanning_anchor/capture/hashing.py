"""Hashes a run's contents without hashing its conversation again at every step."""

import hashlib
from typing import Any

from sanning_anchor.formats.repeats import agreeing_bytes
from sanning_anchor.recorder.outcome import Content

_WORTH_RESUMING = range(24 * 2**10, 16 * 2**20)
_OPENING_BYTES = 64
_NEAR_ENOUGH_BYTES = 2048
_MAX_KEPT = 4


class Hashing:
    """Resumes SHA-256 from the start that a content shares with an earlier one. For any thread."""

    __slots__ = ("_earlier",)

    def __init__(self) -> None:
        self._earlier: dict[bytes, tuple[bytes, int, Any]] = {}
        """By how it opens: a content, a place in it, and the hash's state at that place."""

    def content(self, data: bytes) -> Content:
        """Raises `UsageError` if `data` is over the limit."""
        if len(data) not in _WORTH_RESUMING:
            return Content.of(data)
        opening, view = data[:_OPENING_BYTES], memoryview(data)
        earlier, hashed, state = self._earlier.pop(opening, (b"", 0, None))
        if state is None or not data.startswith(memoryview(earlier)[:hashed]):
            hashed, state = 0, hashlib.sha256()
        reach = min(len(data), len(earlier)) - hashed
        shared = hashed + agreeing_bytes(data, hashed, earlier, hashed, reach, _NEAR_ENOUGH_BYTES)
        # The next content is likely to share at least as much.
        state.update(view[hashed:shared])
        whole = state.copy()
        whole.update(view[shared:])
        kept = self._earlier.copy()
        if len(kept) >= _MAX_KEPT:
            self._earlier.pop(min(kept, key=lambda each: len(kept[each][0])), None)
        self._earlier[opening] = data, shared, state
        return Content(data, whole.hexdigest(), len(data))
