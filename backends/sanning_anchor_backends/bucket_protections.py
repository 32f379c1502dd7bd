"""What the S3 and GCS halves of `doctor` share."""

from collections.abc import Iterable

from sanning_anchor import Protection
from sanning_anchor.plugins import CHAINS, MARKER_KEY
from sanning_anchor_backends.key_names import KEYS

LINKS_KEPT = "links never expire"
KEYS_KEPT = "keys never expire"


def protection(name: str, is_on: object, detail: str = "") -> Protection:
    return Protection(name, "on" if is_on else "off", detail)


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def keys_kept(store_prefix: str, expiring_prefixes: Iterable[str]) -> Protection:
    """Off if a lifecycle rule reaches the keys: `verify` fails on a key that was not erased."""
    for prefix in expiring_prefixes:
        if _overlap(store_prefix + KEYS, prefix):
            detail = f"a lifecycle rule covers {prefix or 'the whole bucket'}"
            return Protection(KEYS_KEPT, "off", detail)
    return Protection(KEYS_KEPT, "on")


def links_kept(store_prefix: str, expiring_prefixes: Iterable[str]) -> Protection:
    """Off if a lifecycle rule reaches beyond `batches/`: an expired link frees its number."""
    chains, marker = store_prefix + CHAINS, store_prefix + MARKER_KEY
    for prefix in expiring_prefixes:
        if _overlap(chains, prefix) or marker.startswith(prefix):
            detail = f"a lifecycle rule covers {prefix or 'the whole bucket'}"
            return Protection(LINKS_KEPT, "off", f"{detail}; limit it to {store_prefix}batches/")
    return Protection(LINKS_KEPT, "on")
