"""What protects an S3 bucket, for `doctor`. Only reads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.aws import s3_policy
from sanning_anchor_backends.aws.boto import code
from sanning_anchor_backends.aws.s3_client import explained
from sanning_anchor_backends.aws.s3_options import Options
from sanning_anchor_backends.bucket_protections import (
    KEYS_KEPT,
    LINKS_KEPT,
    keys_kept,
    links_kept,
    protection,
)
from sanning_anchor_backends.bucket_url import BucketUrl
from sanning_anchor_backends.failures import DeniedError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Answer = Mapping[str, Any]

# Each setting's call, the permission that it takes, and the error that means "none is set".
_SETTINGS = {
    "versioning": ("get_bucket_versioning", "s3:GetBucketVersioning", None),
    "lock": (
        "get_object_lock_configuration",
        "s3:GetBucketObjectLockConfiguration",
        "ObjectLockConfigurationNotFoundError",
    ),
    "encryption": (
        "get_bucket_encryption",
        "s3:GetEncryptionConfiguration",
        "ServerSideEncryptionConfigurationNotFoundError",
    ),
    "lifecycle": (
        "get_bucket_lifecycle_configuration",
        "s3:GetLifecycleConfiguration",
        "NoSuchLifecycleConfiguration",
    ),
    "policy": ("get_bucket_policy", "s3:GetBucketPolicy", "NoSuchBucketPolicy"),
    "replication": (
        "get_bucket_replication",
        "s3:GetReplicationConfiguration",
        "ReplicationConfigurationNotFoundError",
    ),
    "public": (
        "get_public_access_block",
        "s3:GetBucketPublicAccessBlock",
        "NoSuchPublicAccessBlockConfiguration",
    ),
}
_PUBLIC_BLOCKS = (
    "BlockPublicAcls",
    "IgnorePublicAcls",
    "BlockPublicPolicy",
    "RestrictPublicBuckets",
)
_UNREADABLE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")


class Settings:
    """A bucket's settings, each asked for once."""

    def __init__(self, client: "S3Client", url: BucketUrl) -> None:
        self._client = client
        self._url = url
        self._answer = cache(self._ask)

    def _ask(self, setting: str) -> Answer:
        call, permission, unset = _SETTINGS[setting]
        with explained("ask", permission):
            try:
                return dict(getattr(self._client, call)(Bucket=self._url.bucket))
            except ClientError as error:
                if code(error) != unset:
                    raise
                return {}

    def _line(
        self, name: str, setting: str, judge: Callable[[str, Answer], Protection]
    ) -> Protection:
        try:
            return judge(name, self._answer(setting))
        except StoreError as error:
            return Protection(name, "unknown", str(error))

    def of_log_store(self, options: Options) -> list[Protection]:
        url, line = self._url, self._line
        days, mode = options.retention_days, options.retention_mode.lower()
        return [
            line("versioning", "versioning", _versioning),
            line("object lock", "lock", _lock),
            line("default retention", "lock", _default_retention),
            protection("retention by this URL", days, f"{days} days, {mode}" if days else ""),
            line("default encryption", "encryption", _encryption),
            line(
                LINKS_KEPT, "lifecycle", lambda _, rules: links_kept(url.prefix, _expiring(rules))
            ),
            line("deletes denied", "policy", partial(s3_policy.deletes_denied, url)),
            line("overwrites denied", "policy", partial(s3_policy.overwrites_denied, url)),
            line("public access blocked", "public", _public_access),
        ]

    def of_key_store(self) -> list[Protection]:
        url, line = self._url, self._line
        return [
            line(KEYS_KEPT, "lifecycle", lambda _, rules: keys_kept(url.prefix, _expiring(rules))),
            line("not replicated", "replication", _not_replicated),
            line("default encryption", "encryption", _encryption),
            line("public access blocked", "public", _public_access),
        ]

    def obstacle_to_deleting(self) -> str | None:
        """Raises `DeniedError` if it finds none and may not ask about Object Lock."""
        with suppress(DeniedError):
            if s3_policy.deletes_denied(self._url, "", self._answer("policy")).state == "on":
                return "the bucket policy denies deletes"
        retention = _default_retention("", self._answer("lock"))
        if retention.state == "on":
            return f"Object Lock retains every object of the bucket ({retention.detail})"
        return None


def _not_replicated(name: str, answer: Answer) -> Protection:
    rules = answer.get("ReplicationConfiguration", {}).get("Rules", [])
    replicated = any(rule["Status"] == "Enabled" for rule in rules)
    return protection(name, not replicated, "a replica keeps deleted keys" if replicated else "")


def _versioning(name: str, answer: Answer) -> Protection:
    status = answer.get("Status")
    return protection(name, status == "Enabled", "suspended" if status == "Suspended" else "")


def _lock(name: str, answer: Answer) -> Protection:
    lock = answer.get("ObjectLockConfiguration", {})
    return protection(name, lock.get("ObjectLockEnabled") == "Enabled")


def _default_retention(name: str, answer: Answer) -> Protection:
    rule = answer.get("ObjectLockConfiguration", {}).get("Rule", {}).get("DefaultRetention", {})
    if "Mode" not in rule:
        return Protection(name, "off")
    period = f"{rule['Days']} days" if rule.get("Days") else f"{rule.get('Years')} years"
    return Protection(name, "on", f"{period}, {rule['Mode'].lower()}")


def _encryption(name: str, answer: Answer) -> Protection:
    for rule in answer.get("ServerSideEncryptionConfiguration", {}).get("Rules", []):
        if default := rule.get("ApplyServerSideEncryptionByDefault"):
            return Protection(name, "on", " ".join(default.values()))
    return Protection(name, "off")


def _public_access(name: str, answer: Answer) -> Protection:
    blocks = answer.get("PublicAccessBlockConfiguration", {})
    unset = ", ".join(block for block in _PUBLIC_BLOCKS if not blocks.get(block))
    return protection(name, not unset, unset and f"not set on the bucket: {unset}")


def _expiring(lifecycle: Answer) -> Iterator[str]:
    """The prefixes of the rules that remove our objects, or archive them out of reach."""
    for rule in lifecycle.get("Rules", []):
        scope = rule.get("Filter", rule)
        scope = scope.get("And", scope)
        removes = (
            rule.get("Expiration", {}).keys() & {"Days", "Date"}
            or "NoncurrentVersionExpiration" in rule
            or any(
                move.get("StorageClass") in _UNREADABLE_CLASSES
                for move in rule.get("Transitions", [])
            )
        )
        # We set no tags.
        if removes and rule["Status"] == "Enabled" and not (scope.get("Tag") or scope.get("Tags")):
            yield scope.get("Prefix", "")
