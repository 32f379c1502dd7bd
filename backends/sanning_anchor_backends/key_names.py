"""Where a key store in a folder or bucket keeps each key."""

import re
from collections.abc import Iterator

from sanning_anchor import ConfigurationError, ObjectStore, UsageError

KEYS = "keys/"
KEYS_MARKER = "sanning-anchor-keys.json"
KEYS_GONE = "deleted keys are gone"
"""The line of `doctor` that every key store has."""

_MARKER_TEXT = b'{"layout":"sanning-anchor.keys/v1"}\n'
_NAME = r"[a-z0-9_-]+(?:/[a-z0-9_-]+)*"
_KEY = re.compile(rf"{KEYS}({_NAME})\.key")


def key_of(name: str) -> str:
    """The object that holds the key `name`. A name may come from a store, so it is checked."""
    key = f"{KEYS}{name}.key"
    if not _KEY.fullmatch(key):
        raise UsageError(f"{name!r:.80} is not the name of a key")
    return key


class ObjectKeys:
    """What the key stores in folders and buckets share: one object for each key, and a marker."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects
        self._has_marker = False

    def __repr__(self) -> str:
        return str(self._objects)

    def prepare(self) -> None:
        self._objects.put_if_absent(KEYS_MARKER, _MARKER_TEXT)

    def get(self, name: str) -> bytes | None:
        """Refuses a place that is no key store, where every key would seem to have been deleted."""
        # A crash can leave an empty file, whose key was never used.
        key = self._objects.get(key_of(name)) or None
        if key is None and not self._has_marker:
            if self._objects.get(KEYS_MARKER) is None:
                raise ConfigurationError(f"{self} is not a key store: it has no {KEYS_MARKER}")
            self._has_marker = True
        return key

    def names(self, prefix: str) -> Iterator[str]:
        listed = self._objects.list(KEYS + prefix)
        return (match[1] for stored in listed if (match := _KEY.fullmatch(stored.key)))
