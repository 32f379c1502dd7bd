"""The keys that the auditor trusts, and when."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from sanning_anchor._support.user_input import key_bytes, moment, read_text
from sanning_anchor.errors import UsageError
from sanning_anchor.formats.ed25519 import is_sound_key

_BOUND = re.compile(r"\s+(from|until)[\s=:]+", re.IGNORECASE)
NEVER = "~"
"""Sorts after every time."""


@dataclass(frozen=True)
class TrustedKey:
    """A public key in hex, and the first and last moment at which it may have signed."""

    key: str
    start: str | date | None = None
    until: str | date | None = None


KeyLike = str | bytes | TrustedKey


def read_key_file(path: str | os.PathLike[str]) -> list[TrustedKey]:
    """A key to a line, as `HEX [from TIME] [until TIME]`. `#` starts a comment."""
    text = read_text(path, "the key file")
    if "-----BEGIN" in text:
        raise UsageError(
            f"{path} is PEM; a key file lists public keys in hex, as doctor prints them"
        )
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        key, *rest = _BOUND.split(line.partition("#")[0].strip())
        bounds = {word.lower(): value for word, value in zip(rest[::2], rest[1::2], strict=True)}
        try:
            if 2 * len(bounds) != len(rest):
                raise UsageError("a bound is given twice")
            if key:
                keys.append(TrustedKey(key, bounds.get("from"), bounds.get("until")))
                _normal(keys[-1])
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not keys:
        raise UsageError(f"{path} lists no key")
    return keys


def _normal(given: KeyLike) -> tuple[str, str, str]:
    if not isinstance(given, TrustedKey):
        given = TrustedKey(given.hex() if isinstance(given, bytes) else given)
    start = moment(given.start) if given.start is not None else ""
    until = moment(given.until, end_of_day=True) if given.until is not None else NEVER
    if until < start:
        raise UsageError("a key's 'until' is before its 'from'")
    return key_bytes(given.key, "a public key").hex(), start, until


class Trust:
    """With no keys it objects to nothing, and the verdict can be `incomplete` at best."""

    def __init__(self, keys: KeyLike | Iterable[KeyLike]) -> None:
        self._periods: dict[str, list[tuple[str, str]]] = {}
        for given in [keys] if isinstance(keys, KeyLike) else keys:
            key, start, until = _normal(given)
            self._periods.setdefault(key, []).append((start, until))

    @property
    def keys(self) -> list[str]:
        return list(self._periods)

    def retired_at(self, key: str) -> str | None:
        until = max((until for _, until in self._periods.get(key, ())), default=NEVER)
        return None if until == NEVER else until

    def objection(self, key: str, time: str) -> str | None:
        """Why a signature by `key` at `time` does not count, if it does not."""
        periods = self._periods.get(key)
        if periods is None:
            return f"signed by {key}, which is not a key that was given" if self._periods else None
        for start, until in periods:
            if start <= time <= until:
                return None
        return f"signed by {key} outside the period in which that key counts"


def signature_failure(key: str) -> str:
    if is_sound_key(bytes.fromhex(key)):
        return "its signature does not verify"
    return f"its key {key} is not a valid Ed25519 key: of small order, or not on the curve"
