"""What protects a GCS bucket, for `doctor`. Only reads."""

from collections.abc import Callable, Iterator
from typing import Any

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.bucket_protections import LINKS_KEPT, links_kept, protection
from sanning_anchor_backends.google.gcs_client import READ, explained

_DAY_SECONDS = 86_400
_CANNOT_DELETE = "this identity cannot delete or overwrite"


def ask(bucket: Any, prefix: str) -> list[Protection]:
    judges: dict[str, Callable[[str, Any], Protection]] = {
        "versioning": lambda name, _: protection(name, bucket.versioning_enabled),
        "retention policy": _retention,
        "retention locked": lambda name, _: protection(name, bucket.retention_policy_locked),
        "default encryption": _encryption,
        LINKS_KEPT: lambda *_: links_kept(prefix, _expiring(bucket)),
        "public access blocked": _public_access,
    }
    try:
        with explained("ask", "storage.buckets.get"):
            bucket.reload(**READ)
    except StoreError as error:
        found = [Protection(name, "unknown", str(error)) for name in judges]
    else:
        found = [judge(name, bucket) for name, judge in judges.items()]
    return [*found, _cannot_delete(bucket)]


def _retention(name: str, bucket: Any) -> Protection:
    seconds = bucket.retention_period
    return protection(name, seconds, f"{seconds / _DAY_SECONDS:g} days" if seconds else "")


def _encryption(name: str, bucket: Any) -> Protection:
    return Protection(name, "on", bucket.default_kms_key_name or "with Google's own keys")


def _public_access(name: str, bucket: Any) -> Protection:
    if bucket.iam_configuration.public_access_prevention == "enforced":
        return Protection(name, "on")
    return Protection(name, "unknown", "the bucket leaves it to the organisation's policy")


def _expiring(bucket: Any) -> Iterator[str]:
    for rule in bucket.lifecycle_rules:
        condition = rule["condition"]
        # Links end in .json, and batches do not.
        suffixes = condition.get("matchesSuffix") or [""]
        if rule["action"]["type"] == "Delete" and any(
            ".json".endswith(suffix) or suffix.endswith(".json") for suffix in suffixes
        ):
            yield from condition.get("matchesPrefix") or [""]


def _cannot_delete(bucket: Any) -> Protection:
    try:
        with explained("ask", "access to the bucket"):
            held = bucket.test_iam_permissions(["storage.objects.delete"], **READ)
    except StoreError as error:
        return Protection(_CANNOT_DELETE, "unknown", str(error))
    return protection(_CANNOT_DELETE, not held, "by the grants on the whole bucket")
