"""The one boundary to a signer."""

import os
import time

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import Dependency, until
from sanning_anchor.errors import ConfigurationError, SignerError, SignerUnavailableError
from sanning_anchor.formats.ed25519 import is_signed, is_sound_key
from sanning_anchor.formats.statement import message_for
from sanning_anchor.plugins.protocols import Signer

_START_SECONDS = 2


class Key:
    """A signer that has proved itself once, and whose every signature is checked."""

    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        # Not inherited: a subclass or a proxy may be slow, or wrong.
        self.in_process = vars(type(signer)).get("in_process") is True
        self.sign = signer.sign if self.in_process else self._sign_and_check
        try:
            Dependency("signer").call(self._prove, until(time.monotonic() + _START_SECONDS))
        except Exception as error:
            raise ConfigurationError(f"the signer cannot be used: {describe(error)}") from None
        self.public_key = self._raw.hex()

    def _prove(self) -> None:
        raw = self._signer.public_key()
        if not isinstance(raw, bytes | bytearray) or not is_sound_key(bytes(raw)):
            raise SignerError("public_key() must give the 32 raw bytes of an Ed25519 key")
        self._raw = bytes(raw)
        self._sign_and_check(message_for("probe", os.urandom(16)))

    def _sign_and_check(self, message: bytes) -> bytes:
        try:
            signature = self._signer.sign(message)
        except SignerError:
            raise
        except Exception as error:
            raise SignerUnavailableError(describe(error)) from None
        if isinstance(signature, bytes | bytearray) and is_signed(
            self._raw, message, bytes(signature)
        ):
            return bytes(signature)
        raise SignerError("its signature does not verify as plain Ed25519 under its public key")
