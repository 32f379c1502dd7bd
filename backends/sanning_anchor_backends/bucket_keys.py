"""What the key stores on S3 and GCS share."""

from abc import ABC, abstractmethod
from typing import Protocol

from sanning_anchor.plugins import (
    Closes,
    ConfigurationError,
    Located,
    ObjectStore,
    Protection,
    StoreError,
)
from sanning_anchor_backends.failures import DeniedError
from sanning_anchor_backends.key_names import KEYS_GONE, ObjectKeys, key_of


class Bucket(ObjectStore, Closes, Located, Protocol):
    def delete_versions(self, key: str) -> None:
        """Deletes every version of the object."""


class BucketKeyStore(ObjectKeys, ABC):
    """Deletes every version of a key, and checks that none is left."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket)
        self._bucket = bucket

    @abstractmethod
    def _obstacle(self) -> str | None:
        """What would keep a deleted key, if anything. Raises `DeniedError` if denied."""

    def location(self) -> str | None:
        return self._bucket.location()

    def close(self) -> None:
        self._bucket.close()

    def _keys_gone(self) -> Protection:
        try:
            obstacle = self._obstacle()
        except DeniedError as error:
            return Protection(KEYS_GONE, "unknown", str(error))
        return Protection(KEYS_GONE, "off" if obstacle else "on", obstacle or "")

    def prepare(self) -> None:
        """A writer that may not read the bucket's settings is let in: `delete` checks again."""
        found = self._keys_gone()
        if found.state == "off":
            raise ConfigurationError(f"{self} cannot delete keys: {found.detail}")
        super().prepare()

    def put(self, name: str, key: bytes) -> None:
        self._bucket.put_if_absent(key_of(name), key)

    def delete(self, name: str) -> None:
        key = key_of(name)
        self._bucket.delete_versions(key)
        if any(left.key == key for left in self._bucket.list(key)):
            raise StoreError(f"{self} still holds a version of {key}")
