"""Strict Ed25519 checks."""

from functools import lru_cache

from nacl.bindings import crypto_core_ed25519_is_valid_point, crypto_sign_open
from nacl.exceptions import BadSignatureError

from sanning_anchor.errors import SignerError


@lru_cache(maxsize=256)
def is_sound_key(key: bytes) -> bool:
    """Whether `key` is a canonical point of the prime-order subgroup."""
    return len(key) == 32 and bool(crypto_core_ed25519_is_valid_point(key))


def is_signed(key: bytes, message: bytes, signature: bytes) -> bool:
    """libsodium refuses an S past the group order and an R of small order; we check the key."""
    if len(signature) != 64 or not is_sound_key(key):
        return False
    try:
        crypto_sign_open(signature + message, key)
    except BadSignatureError:
        return False
    return True


def raw_public_key(encoded: bytes) -> bytes:
    """The 32 bytes of a DER or PEM public key, as key services hand them out."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import (
        load_der_public_key,
        load_pem_public_key,
    )

    try:
        key = (load_pem_public_key if b"-----BEGIN" in encoded else load_der_public_key)(encoded)
    except (ValueError, UnsupportedAlgorithm):
        raise SignerError("the public key is neither DER nor PEM") from None
    if not isinstance(key, Ed25519PublicKey):
        kind = type(key).__name__.removesuffix("PublicKey")
        raise SignerError(f"the key is {kind}, and must be Ed25519")
    return key.public_bytes_raw()
