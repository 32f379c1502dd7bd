"""Where a key store in a folder or bucket keeps each key."""

import re
from collections.abc import Iterable, Iterator

from sanning_anchor import ConfigurationError, ObjectStore, StoredObject, UsageError

KEYS = "keys/"
KEYS_MARKER = "sanning-anchor-keys.json"
MARKER_TEXT = b'{"layout":"sanning-anchor.keys/v1"}\n'
KEYS_GONE = "deleted keys are gone"
"""The line of `doctor` that every key store has."""

_NAME = r"[a-z0-9_-]+(?:/[a-z0-9_-]+)*"
_KEY = re.compile(rf"{KEYS}({_NAME})\.key")


def key_of(name: str) -> str:
    """The object that holds the key `name`. A name may come from a store, so it is checked."""
    key = f"{KEYS}{name}.key"
    if not _KEY.fullmatch(key):
        raise UsageError(f"{name!r:.80} is not the name of a key")
    return key


def read_key(objects: ObjectStore, name: str) -> bytes | None:
    """Refuses a place that is no key store, where every key would seem to have been deleted."""
    # A crash can leave an empty file, whose key was never used.
    key = objects.get(key_of(name)) or None
    if key is None and objects.get(KEYS_MARKER) is None:
        raise ConfigurationError(f"{objects} is not a key store: it has no {KEYS_MARKER}")
    return key


def names_in(listed: Iterable[StoredObject]) -> Iterator[str]:
    return (match[1] for stored in listed if (match := _KEY.fullmatch(stored.key)))
