"""The two plugins that users also construct by name."""

import os

from sanning_anchor_backends.local.folder import FsLogStore
from sanning_anchor_backends.local.signer import LocalEd25519Signer

__all__ = ["FsLogStore", "LocalEd25519Signer", "keygen"]


def keygen(path: str | os.PathLike[str]) -> str:
    """Writes a new private key, never over an existing file, and returns its public key in hex.

    Raises:
        ConfigurationError: The file exists, or cannot be written.
    """
    signer = LocalEd25519Signer.generate()
    signer.save(path)
    return signer.public_key().hex()
