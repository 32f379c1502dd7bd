"""One session on each token, shared by a process's signers, since a login is shared too."""

import os
import threading
from contextlib import suppress
from typing import NamedTuple

import pkcs11

from sanning_anchor import PerProcess, SignerError
from sanning_anchor_pkcs11.uri import Uri

lock = threading.Lock()
"""Held for every call: python-pkcs11 tells a module that it will be used by one thread at a time.

A fork waits for it, so a child never inherits a module in the middle of a call.
"""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

Place = tuple[str, int]
"""A module and one of its slots."""


class _Login(NamedTuple):
    session: pkcs11.Session
    pin: str | None


_PIN_REFUSED = (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange)
_initialized_by: dict[str, int | None] = {}
"""For each module, the id of the process that initialized it. None asks for that to be redone."""
_refused_pins: set[tuple[Place, str | None]] = set()
_logins: PerProcess[dict[Place, _Login]] = PerProcess(dict)


def session_for(uri: Uri) -> pkcs11.Session:
    """The token's session, logged in with the URI's PIN."""
    try:
        return _log_in(uri)
    except pkcs11.PKCS11Error:
        # A module may see a token that has come back only once it is initialized again.
        if not any(module == uri.module_path for module, _ in _logins.get()):
            _initialized_by[uri.module_path] = None
        raise


def _log_in(uri: Uri) -> pkcs11.Session:
    token, pin = _token(uri), uri.pin()
    place = (uri.module_path, token.slot.slot_id)
    if (place, pin) in _refused_pins:
        raise SignerError(f"the token {token.label!r} refused the PIN, which is not tried again")
    if login := _logins.get().get(place):
        if login.pin == pin:
            return login.session
        # A token checks a PIN only while nobody is logged in, so log out to try this one.
        forget(login.session)
    try:
        session = token.open(user_pin=pin)
    except pkcs11.UserAlreadyLoggedIn:
        session = token.open()
    except _PIN_REFUSED:
        # A few wrong tries lock a token.
        _refused_pins.add((place, pin))
        raise SignerError(f"the token {token.label!r} refused the PIN") from None
    _logins.get()[place] = _Login(session, pin)
    return session


def is_open(session: pkcs11.Session) -> bool:
    return any(login.session is session for login in _logins.get().values())


def forget(session: pkcs11.Session) -> None:
    """Closes the session, so that its signers log in again."""
    for place, login in list(_logins.get().items()):
        if login.session is session:
            del _logins.get()[place]
            with suppress(pkcs11.PKCS11Error):
                session.close()


def _token(uri: Uri) -> pkcs11.Token:
    matching = [token for token in _tokens(uri.module_path) if _matches(token, uri.token)]
    if not matching:
        raise pkcs11.NoSuchToken
    if len(matching) > 1:
        raise SignerError(f"{len(matching)} tokens match the URI; add token= or serial=")
    return matching[0]


def _tokens(path: str) -> list[pkcs11.Token]:
    try:
        library = pkcs11.lib(path)
    except pkcs11.PKCS11Error as error:
        why = str(error) or type(error).__name__
        raise SignerError(f"cannot load the PKCS#11 module {path}: {why}") from None
    if _initialized_by.setdefault(path, os.getpid()) != os.getpid():
        library.reinitialize()
        _initialized_by[path] = os.getpid()
    return list(library.get_tokens(token_flags=pkcs11.TokenFlag.TOKEN_INITIALIZED))


def _matches(token: pkcs11.Token, wanted: dict[str, str]) -> bool:
    actual = {
        "token": token.label,
        "serial": token.serial.decode(errors="replace"),
        "manufacturer": token.manufacturer_id,
        "model": token.model,
        "slot-id": str(token.slot.slot_id),
    }
    return wanted.items() <= actual.items()
