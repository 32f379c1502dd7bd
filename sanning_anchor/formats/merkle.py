"""The Merkle tree of RFC 9162, over envelopes."""

from collections.abc import Sequence
from hashlib import sha256


def leaf_hash(envelope: bytes) -> bytes:
    return sha256(b"\0" + envelope).digest()


def _node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


class Tree:
    """Built bottom-up: an odd node moves up unpaired, which gives the RFC's shape."""

    def __init__(self, envelopes: Sequence[bytes]) -> None:
        level = list(map(leaf_hash, envelopes))
        self._levels = [level]
        while len(level) > 1:
            odd = level[-1:] if len(level) % 2 else []
            level = [*map(_node, level[::2], level[1::2]), *odd]
            self._levels.append(level)
        self.root = (level[0] if level else sha256().digest()).hex()

    def audit_path(self, index: int) -> list[bytes]:
        siblings = ((level, (index >> height) ^ 1) for height, level in enumerate(self._levels))
        return [level[sibling] for level, sibling in siblings if sibling < len(level)]


def root_from_path(leaf: bytes, index: int, count: int, path: Sequence[bytes]) -> str | None:
    """The root that an inclusion proof leads to, or None if it does not fit a tree of `count`."""
    if not 0 <= index < count:
        return None
    remaining = list(reversed(path))
    while count > 1:
        if index ^ 1 < count:
            if not remaining:
                return None
            leaf = _node(remaining.pop(), leaf) if index % 2 else _node(leaf, remaining.pop())
        index, count = index // 2, (count + 1) // 2
    return None if remaining else leaf.hex()
