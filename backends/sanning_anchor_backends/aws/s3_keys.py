"""An S3 bucket as a key store."""

from sanning_anchor import ConfigurationError, Protection
from sanning_anchor_backends.aws.s3_bucket import S3Bucket
from sanning_anchor_backends.bucket_keys import BucketKeyStore


class S3KeyStore(BucketKeyStore):
    def __init__(self, url: str) -> None:
        self._s3 = S3Bucket(url)
        if self._s3.options.retention_days:
            raise ConfigurationError("a key store must delete, so it takes no retention_days")
        super().__init__(self._s3)

    def _obstacle(self) -> str | None:
        return self._s3.settings().obstacle_to_deleting()

    def protections(self) -> list[Protection]:
        return [self._keys_gone(), *self._s3.settings().of_key_store()]
