"""What is signed besides envelopes: checkpoints, links, certificates and declarations."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.canonical import canonical_struct, sha256
from sanning_anchor.formats.ed25519 import is_signed

Kind = Literal["checkpoint", "link", "certificate", "declaration", "probe"]
Sign = Callable[[bytes], bytes]

_ENCODED = re.compile(rb'\{"body":(\{.*\}),"signature":"([0-9a-f]{128})"\}')


def message_for(kind: Kind, body: bytes) -> bytes:
    """The short text that is signed in place of `body`.

    It names the kind, so a signature cannot pass for one of an envelope or of another kind.
    """
    return f"sanning-anchor/{kind}/v1 {sha256(body)}".encode()


class Signed(NamedTuple):
    """A statement as canonical JSON, and the Ed25519 signature of `message_for` it."""

    body: bytes
    signature: bytes

    @classmethod
    def of(cls, kind: Kind, statement: msgspec.Struct, sign: Sign) -> "Signed":
        body = canonical_struct(statement)
        return cls(body, sign(message_for(kind, body)))

    def is_by(self, public_key: str, kind: Kind) -> bool:
        return is_signed(bytes.fromhex(public_key), message_for(kind, self.body), self.signature)

    def encode(self) -> bytes:
        return b'{"body":%b,"signature":"%b"}' % (self.body, self.signature.hex().encode())

    @classmethod
    def decode(cls, data: bytes) -> "Signed":
        """Takes only what `encode` writes, so that no byte can change unnoticed."""
        match = _ENCODED.fullmatch(data)
        if match is None:
            raise DamagedError("it is not a signed statement")
        return cls(match[1], bytes.fromhex(match[2].decode()))
