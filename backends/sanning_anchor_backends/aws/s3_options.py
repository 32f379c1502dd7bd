"""What an `s3://` URL may say."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sanning_anchor import ConfigurationError
from sanning_anchor_backends.bucket_url import BucketUrl

KNOWN = ("endpoint_url", "region", "kms_key", "retention_days", "retention_mode")

_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[^\s@?#]*)?", re.I)
_LONGEST_RETENTION_DAYS = 36_500


@dataclass(frozen=True)
class Options:
    endpoint_url: str | None
    region: str | None
    kms_key: str | None
    retention_days: int | None
    retention_mode: str

    @classmethod
    def of(cls, url: BucketUrl) -> "Options":
        given = url.options.get
        endpoint, days, mode = (
            given("endpoint_url"),
            given("retention_days"),
            given("retention_mode"),
        )
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            raise ConfigurationError(
                "endpoint_url must be http(s)://HOST:PORT, with no credentials"
            )
        if days and not (
            re.fullmatch("[0-9]{1,5}", days) and 0 < int(days) <= _LONGEST_RETENTION_DAYS
        ):
            raise ConfigurationError(f"retention_days must be 1 to {_LONGEST_RETENTION_DAYS}")
        if mode and mode.lower() not in ("governance", "compliance"):
            raise ConfigurationError("retention_mode must be governance or compliance")
        if mode and not days:
            raise ConfigurationError("retention_mode needs retention_days")
        # Compliance cannot be undone by anyone, so it has to be asked for.
        mode = (mode or "governance").upper()
        return cls(endpoint, given("region"), given("kms_key"), int(days) if days else None, mode)

    def put_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self.kms_key:
            arguments.update(ServerSideEncryption="aws:kms", SSEKMSKeyId=self.kms_key)
        if self.retention_days:
            until = datetime.now(UTC) + timedelta(days=self.retention_days)
            arguments.update(ObjectLockMode=self.retention_mode, ObjectLockRetainUntilDate=until)
        return arguments
