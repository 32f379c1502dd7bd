"""The two plugins that users also construct by name."""

from sanning_anchor_backends.folder import FsLogStore
from sanning_anchor_backends.local_key import LocalEd25519Signer

__all__ = ["FsLogStore", "LocalEd25519Signer"]
