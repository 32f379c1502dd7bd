"""One process's client of Vault, and the token that it keeps alive."""

import os
import re
import threading
from typing import Any

import hvac  # type: ignore[import-untyped]
import requests
from requests.adapters import HTTPAdapter

from sanning_anchor import SignerError, SignerUnavailableError

_TIMEOUT_SECONDS = (3, 5)
_CONNECTIONS = 64
_SHORTEST_PAUSE_SECONDS = 1
# 412 is a standby that has not caught up.
_RETRIED_STATUSES = (408, 412, 429)


class Connection:
    """Takes its settings from the `VAULT_` variables. A thread renews the token until `close`."""

    def __init__(self) -> None:
        address = os.environ.get("VAULT_ADDR", "").strip()
        if not re.match("https?://", address, re.IGNORECASE):
            raise SignerError("VAULT_ADDR must be set to the server's https:// or http:// address")
        self._client = hvac.Client(
            address,
            token=_read_token(),
            namespace=os.environ.get("VAULT_NAMESPACE"),
            timeout=_TIMEOUT_SECONDS,
            adapter=hvac.adapters.RawAdapter,
            ignore_exceptions=True,
        )
        for scheme in ("https://", "http://"):
            self._client.session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
        self._closed = threading.Event()
        self._renewed_token: str | None = None

    def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """Vault's `data`. Raises `SignerUnavailableError` if a retry may help, or `SignerError`."""
        token = self._client.token
        response = self._send(method, path, **options)
        if response.status_code == 403 and (newer := _read_token()) != token:
            token = self._client.token = newer
            response = self._send(method, path, **options)
        data = _data_in(response, path)
        if token != self._renewed_token:
            self._renewed_token = token
            threading.Thread(target=self._keep_renewing, args=(token,), daemon=True).start()
        return data

    def close(self) -> None:
        self._closed.set()
        self._client.adapter.close()

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            response: requests.Response = self._client.adapter.request(
                method, f"v1/{path}", **options
            )
        except requests.RequestException as error:
            # Its own text may quote a header.
            kind = SignerError if isinstance(error, ValueError) else SignerUnavailableError
            raise kind(f"Vault at VAULT_ADDR did not answer ({type(error).__name__})") from None
        return response

    def _keep_renewing(self, token: str) -> None:
        """Renews the token at half its time to live, while Vault allows it and it is in use."""
        path, pause = "auth/token/lookup-self", 0.0
        while not self._closed.wait(pause) and token == self._client.token:
            try:
                if pause:
                    self._send("POST", "auth/token/renew-self")
                about = _data_in(self._send("GET", path), path)
            except SignerUnavailableError:
                pause = _SHORTEST_PAUSE_SECONDS
            except SignerError:
                return
            else:
                if not about.get("renewable"):
                    return
                pause = max(about["ttl"] / 2, _SHORTEST_PAUSE_SECONDS)


def _read_token() -> str:
    token = (hvac.utils.get_token_from_env() or "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise SignerError("VAULT_TOKEN holds a character that no token has")
    return token


def _data_in(response: requests.Response, path: str) -> dict[str, Any]:
    status = response.status_code
    try:
        body = dict(response.json())
    except (ValueError, TypeError):
        body = {"errors": ["the answer is not Vault's; check VAULT_ADDR"]}
    if status == 200 and "data" in body:
        return dict(body["data"])
    reason = " ".join(" ".join(body.get("errors") or []).split())
    reason = reason or ("no such key" if status == 404 else "no reason given")
    if status == 403:
        reason += "; check VAULT_TOKEN and its policy"
    # Vault answers 500 when min_encryption_version has retired the key's version.
    is_outage = status >= 500 and "minimum encryption key" not in reason
    kind = SignerUnavailableError if is_outage or status in _RETRIED_STATUSES else SignerError
    raise kind(f"Vault answered HTTP {status} on {path}: {reason}")
