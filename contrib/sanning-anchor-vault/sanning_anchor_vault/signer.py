"""The signer. Needs `read` on `MOUNT/keys/KEY` and `update` on `MOUNT/sign/KEY`."""

from base64 import b64decode, b64encode
from typing import Any

from sanning_anchor import PerProcess, SignerError
from sanning_anchor_vault.connection import Connection


class VaultSigner:
    """Signs with one version of a key: the one given, or else the latest at first use."""

    def __init__(self, mount: str, key: str, version: int | None = None) -> None:
        self._mount, self._key, self._version = mount, key, version
        self._connection = PerProcess(Connection)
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
        if connection := self._connection.discard():
            connection.close()

    def _pin(self) -> tuple[int, bytes]:
        """The version that signs, and its public key."""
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
        return self._connection.get().call(method, f"{self._mount}/{action}/{self._key}", **options)
