"""`vault://MOUNT/KEY[?key_version=N]`: an ed25519 key in Vault's transit engine."""

import re
from urllib.parse import parse_qsl

from sanning_anchor import ConfigurationError, hookimpl
from sanning_anchor_vault.signer import VaultSigner

__all__ = ["VaultSigner", "open_signer"]

_PATH = re.compile(r"(?P<mount>\w[\w.-]*(/\w[\w.-]*)*)/(?P<key>\w[\w.-]*)")


@hookimpl
def open_signer(url: str) -> VaultSigner:
    path, _, query = url.removeprefix("vault:").partition("?")
    if not (match := _PATH.fullmatch(path.strip("/ "))):
        raise ConfigurationError(
            "a Vault key is vault://MOUNT/KEY, with the server in VAULT_ADDR and the token in "
            "VAULT_TOKEN"
        )
    version = None
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name != "key_version":
            raise ConfigurationError(f"unknown URL option {name!r}; the only one is 'key_version'")
        if version or not re.fullmatch(r"[1-9][0-9]*", value):
            raise ConfigurationError("key_version must be one whole number, from 1")
        version = int(value)
    return VaultSigner(match["mount"], match["key"], version)
