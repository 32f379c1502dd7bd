"""The signer. Needs `read` on `MOUNT/keys/KEY` and `update` on `MOUNT/sign/KEY`."""

import os
import re
from base64 import b64decode, b64encode
from typing import Any

import hvac  # type: ignore[import-untyped]
import requests
from requests.adapters import HTTPAdapter

from sanning_anchor import PerProcess, SignerError, SignerUnavailableError

_TIMEOUT_SECONDS = (3, 5)
_CONNECTIONS = 64
# 412 is a standby that has not caught up.
_PASSING = (408, 412, 429)


class VaultSigner:
    """Signs with one version of a key: the one given, or else the latest at first use."""

    def __init__(self, mount: str, key: str, version: int | None = None) -> None:
        self._mount, self._key, self._version = mount, key, version
        self._client = PerProcess(_connect)
        self._pinned: tuple[int, bytes] | None = None

    def __repr__(self) -> str:
        return f"VaultSigner({self._mount}/{self._key})"

    def public_key(self) -> bytes:
        return self._pin()[1]

    def sign(self, message: bytes) -> bytes:
        body = {"input": b64encode(message).decode(), "key_version": self._pin()[0]}
        signature = self._call("POST", "sign", json=body)["signature"]
        return b64decode(signature.rpartition(":")[2])

    def close(self) -> None:
        if client := self._client.discard():
            client.adapter.close()

    def _pin(self) -> tuple[int, bytes]:
        if self._pinned is None:
            found = self._choose(self._call("GET", "keys"))
            # Of threads that ask at once, the first answer holds.
            self._pinned = self._pinned or found
        return self._pinned

    def _choose(self, key: dict[str, Any]) -> tuple[int, bytes]:
        name = f"the Vault key {self._mount}/{self._key}"
        if key.get("type") != "ed25519":
            raise SignerError(f"{name} is {key.get('type')}, and must be ed25519")
        if key["derived"]:
            raise SignerError(f"{name} is derived, so it has no one public key")
        version = self._version or key["latest_version"]
        if str(version) not in key["keys"]:
            raise SignerError(f"{name} has no version {version}; it has {', '.join(key['keys'])}")
        return version, b64decode(key["keys"][str(version)]["public_key"])

    def _call(self, method: str, action: str, **options: Any) -> dict[str, Any]:
        path = f"{self._mount}/{action}/{self._key}"
        try:
            response = self._client.get().adapter.request(method, f"v1/{path}", **options)
        except requests.RequestException as error:
            # Its own text may quote a header.
            kind = SignerError if isinstance(error, ValueError) else SignerUnavailableError
            raise kind(f"Vault at VAULT_ADDR did not answer ({type(error).__name__})") from None
        try:
            said = dict(response.json())
        except (ValueError, TypeError):
            said = {"errors": ["the answer is not Vault's; check VAULT_ADDR"]}
        if response.status_code == 200 and "data" in said:
            return dict(said["data"])
        raise _refusal(path, response.status_code, said.get("errors") or [])


def _connect() -> Any:
    address = os.environ.get("VAULT_ADDR", "").strip()
    if not re.match("https?://", address, re.IGNORECASE):
        raise SignerError("VAULT_ADDR must be set to the server's https:// or http:// address")
    client = hvac.Client(
        address,
        namespace=os.environ.get("VAULT_NAMESPACE"),
        timeout=_TIMEOUT_SECONDS,
        adapter=hvac.adapters.RawAdapter,
        ignore_exceptions=True,
    )
    client.token = (client.token or "").strip()
    if not re.fullmatch("[!-~]*", client.token):
        raise SignerError("VAULT_TOKEN holds a character that no token has")
    for scheme in ("https://", "http://"):
        client.session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return client


def _refusal(path: str, status: int, errors: list[str]) -> SignerError:
    words = " ".join(" ".join(errors).split()) or (
        "no such key" if status == 404 else "no reason given"
    )
    if status == 403:
        words += "; check VAULT_TOKEN and its policy"
    # Vault answers 500 when min_encryption_version has retired the key's version.
    passing = status in _PASSING or (status >= 500 and "minimum encryption key" not in words)
    kind = SignerUnavailableError if passing else SignerError
    return kind(f"Vault answered HTTP {status} on {path}: {words}")
