"""A Cloud Storage bucket as a key store."""

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.bucket_keys import BucketKeyStore
from sanning_anchor_backends.google.gcs_bucket import GcsBucket


class GcsKeyStore(BucketKeyStore):
    def __init__(self, url: str) -> None:
        self._gcs = GcsBucket(url)
        super().__init__(self._gcs)

    def _obstacle(self) -> str | None:
        return self._gcs.settings().obstacle_to_deleting()

    def protections(self) -> list[Protection]:
        return [self._keys_gone(), *self._gcs.settings().of_key_store()]

    def delete(self, name: str) -> None:
        """Asks first, as a soft-deleted key would look gone and could still be restored."""
        if obstacle := self._obstacle():
            raise StoreError(f"{self} cannot delete keys: {obstacle}")
        super().delete(name)
