"""An RFC 7512 `pkcs11:` URI: an Ed25519 key on an HSM or another token."""

from sanning_anchor import hookimpl
from sanning_anchor_pkcs11.signer import Pkcs11Signer

__all__ = ["Pkcs11Signer", "open_signer"]


@hookimpl
def open_signer(url: str) -> Pkcs11Signer:
    return Pkcs11Signer(url)
