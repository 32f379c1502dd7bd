"""The signer. Needs an Ed25519 key pair whose halves share the URI's label or id."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import pkcs11
from pkcs11 import Attribute, KeyType, Mechanism, ObjectClass

from sanning_anchor import SignerError, SignerUnavailableError
from sanning_anchor_pkcs11 import sessions
from sanning_anchor_pkcs11.uri import Uri

_OCTET_STRING_OF_32 = b"\x04\x20"
_PERMANENT_ERRORS = {
    pkcs11.PinLocked: "the PIN is locked",
    pkcs11.PinExpired: "the PIN has expired",
    pkcs11.MechanismInvalid: "the token cannot sign with CKM_EDDSA",
}


class Pkcs11Signer:
    """Logs in at first use, and again after the token has dropped the session."""

    def __init__(self, uri: str) -> None:
        self._uri = Uri.parse(uri)
        self._name = self._uri.label or (self._uri.id or b"").hex()
        self._public_key: bytes | None = None
        self._session: pkcs11.Session | None = None
        self._private: pkcs11.SignMixin | None = None

    def __repr__(self) -> str:
        return f"Pkcs11Signer({self._name})"

    def public_key(self) -> bytes:
        if self._public_key is None:
            with self._using_token() as session:
                point = bytes(self._find(session, ObjectClass.PUBLIC_KEY)[Attribute.EC_POINT])
            # Some tokens wrap the point in DER, and others give it bare.
            if point[:-32] not in (_OCTET_STRING_OF_32, b""):
                raise self._error("it is on another curve, and must be Ed25519")
            self._public_key = point[-32:]
        return self._public_key

    def sign(self, message: bytes) -> bytes:
        with self._using_token() as session:
            if self._private is None:
                key = self._find(session, ObjectClass.PRIVATE_KEY)
                if not isinstance(key, pkcs11.SignMixin):
                    raise self._error("it is not allowed to sign (CKA_SIGN is false)")
                self._private = key
            return self._private.sign(message, mechanism=Mechanism.EDDSA)

    def _find(self, session: pkcs11.Session, half: ObjectClass) -> pkcs11.Key:
        wanted = {
            Attribute.CLASS: half,
            Attribute.LABEL: self._uri.label,
            Attribute.ID: self._uri.id,
        }
        # Not get_key, which on finding two leaves its search open and the session unusable.
        found = list(session.get_objects({a: v for a, v in wanted.items() if v is not None}))
        if not found:
            hint = "" if self._uri.pin() else "; the URI has no pin-source or pin-value"
            raise self._error(f"the token shows no such {half.name}{hint}")
        if len(found) > 1:
            raise self._error("several keys match the URI; give both object= and id=")
        key = cast(pkcs11.Key, found[0])
        if key.key_type != KeyType.EC_EDWARDS:
            raise self._error(f"it is {key.key_type.name}, and must be Ed25519")
        return key

    @contextmanager
    def _using_token(self) -> Iterator[pkcs11.Session]:
        with sessions.lock:
            try:
                if self._session is None or not sessions.is_open(self._session):
                    self._private = None
                    self._session = sessions.session_for(self._uri)
                yield self._session
            except pkcs11.NoSuchToken:
                why = f"no token matches {self._uri.token}"
                raise self._error(why, SignerUnavailableError) from None
            except pkcs11.PKCS11Error as error:
                if reason := _PERMANENT_ERRORS.get(type(error)):
                    raise self._error(reason) from None
                if self._session:
                    sessions.forget(self._session)
                why = f"the token answered {type(error).__name__} {error}".strip()
                raise self._error(why, SignerUnavailableError) from None

    def _error(self, why: str, kind: type[SignerError] = SignerError) -> SignerError:
        return kind(f"cannot use the PKCS#11 key {self._name!r}: {why}")
