"""What protects a GCS bucket, for `doctor`. Only reads."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.bucket_protections import (
    KEYS_KEPT,
    LINKS_KEPT,
    keys_kept,
    links_kept,
    protection,
)
from sanning_anchor_backends.bucket_url import BucketUrl
from sanning_anchor_backends.google.gcs_client import ONCE, explained

_DAY_SECONDS = 86_400
_CANNOT_DELETE = "this identity cannot delete or overwrite"


Judge = Callable[[str, Any], Protection]


class Settings:
    """A bucket's settings, asked for once."""

    def __init__(self, client: Any, url: BucketUrl) -> None:
        self._unloaded = client.bucket(url.bucket)
        self._prefix = url.prefix

    @cached_property
    def _bucket(self) -> Any:
        with explained("ask", "storage.buckets.get"):
            self._unloaded.reload(**ONCE)
        return self._unloaded

    def _lines(self, judges: dict[str, Judge]) -> list[Protection]:
        try:
            return [judge(name, self._bucket) for name, judge in judges.items()]
        except StoreError as error:
            return [Protection(name, "unknown", str(error)) for name in judges]

    def of_log_store(self) -> list[Protection]:
        judges: dict[str, Judge] = {
            "versioning": lambda name, bucket: protection(name, bucket.versioning_enabled),
            "retention policy": _retention,
            "retention locked": lambda name, bucket: protection(
                name, bucket.retention_policy_locked
            ),
            "default encryption": _encryption,
            LINKS_KEPT: lambda _, bucket: links_kept(self._prefix, _expiring(bucket, ".json")),
            "public access blocked": _public_access,
        }
        return [*self._lines(judges), _cannot_delete(self._unloaded)]

    def of_key_store(self) -> list[Protection]:
        judges: dict[str, Judge] = {
            KEYS_KEPT: lambda _, bucket: keys_kept(self._prefix, _expiring(bucket, ".key")),
            "default encryption": _encryption,
            "public access blocked": _public_access,
        }
        return self._lines(judges)

    def obstacle_to_deleting(self) -> str | None:
        """Raises `DeniedError` if it may not ask."""
        bucket = self._bucket
        if bucket.retention_period:
            return f"the bucket has a retention policy of {_days(bucket.retention_period)}"
        if bucket.default_event_based_hold:
            return "the bucket puts a hold on every new object"
        if seconds := bucket.soft_delete_policy.retention_duration_seconds:
            return (
                f"soft delete keeps them for {_days(seconds)}; turn it off with "
                f"gcloud storage buckets update gs://{bucket.name} --clear-soft-delete"
            )
        return None


def _days(seconds: int) -> str:
    return f"{seconds / _DAY_SECONDS:g} days"


def _retention(name: str, bucket: Any) -> Protection:
    if not bucket.retention_period:
        return Protection(name, "off")
    caveat = "; with versioning, a retained object can still be made noncurrent"
    return Protection(
        name, "on", _days(bucket.retention_period) + (caveat if bucket.versioning_enabled else "")
    )


def _encryption(name: str, bucket: Any) -> Protection:
    return Protection(name, "on", bucket.default_kms_key_name or "with Google's own keys")


def _public_access(name: str, bucket: Any) -> Protection:
    if bucket.iam_configuration.public_access_prevention == "enforced":
        return Protection(name, "on")
    return Protection(name, "unknown", "the bucket leaves it to the organisation's policy")


def _expiring(bucket: Any, ending: str) -> Iterator[str]:
    """The prefixes of the rules that delete objects whose names end so."""
    for rule in bucket.lifecycle_rules:
        condition = rule["condition"]
        suffixes = condition.get("matchesSuffix") or [""]
        if rule["action"]["type"] == "Delete" and any(
            ending.endswith(suffix) or suffix.endswith(ending) for suffix in suffixes
        ):
            yield from condition.get("matchesPrefix") or [""]


def _cannot_delete(bucket: Any) -> Protection:
    try:
        with explained("ask", "access to the bucket"):
            held = bucket.test_iam_permissions(["storage.objects.delete"], **ONCE)
    except StoreError as error:
        return Protection(_CANNOT_DELETE, "unknown", str(error))
    return protection(_CANNOT_DELETE, not held, "by the grants on the whole bucket")
