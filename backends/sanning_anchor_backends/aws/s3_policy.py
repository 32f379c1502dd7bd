"""Whether a bucket policy forbids changing the store.

`on` takes a plain denial to everyone. Any other denial takes IAM itself to judge: `unknown`.
"""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from sanning_anchor import Protection
from sanning_anchor_backends.bucket_url import BucketUrl

Json = Mapping[str, Any]

_EVERYONE = ("*", {"AWS": "*"}, {"AWS": ["*"]})


def deletes_denied(url: BucketUrl, name: str, answer: Json) -> Protection:
    return _denied(url, name, answer, ("s3:DeleteObject", "s3:DeleteObjectVersion"), {})


def overwrites_denied(url: BucketUrl, name: str, answer: Json) -> Protection:
    return _denied(url, name, answer, ("s3:PutObject",), {"Null": {"s3:if-none-match": "true"}})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resources(statement: Json) -> list[str]:
    return [arn.rpartition(":::")[2] for arn in _listed(statement.get("Resource", "*"))]


def _may_deny(statement: Json, action: str, store: str) -> bool:
    patterns = _listed(statement.get("Action", "*"))
    starts = [re.split(r"[*?$]", resource)[0] for resource in _resources(statement)]
    return (
        statement.get("Effect") == "Deny"
        and any(fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns)
        and any(store.startswith(start) or start.startswith(store) for start in starts)
    )


def _is_plain(denial: Json, store: str, condition: Json) -> bool:
    return (
        {"Action", "Resource"} <= denial.keys()
        and denial.get("Principal") in _EVERYONE
        and denial.get("Condition", {}) in ({}, condition)
        and any(each.endswith("*") and store.startswith(each[:-1]) for each in _resources(denial))
    )


def _denied(
    url: BucketUrl, name: str, answer: Json, actions: tuple[str, ...], condition: Json
) -> Protection:
    statements = _listed(json.loads(answer.get("Policy", "{}")).get("Statement", []))
    store = f"{url.bucket}/{url.prefix}"
    denials = [
        [each for each in statements if _may_deny(each, action, store)] for action in actions
    ]
    if all(any(_is_plain(each, store, condition) for each in found) for found in denials):
        return Protection(name, "on", "by the bucket policy")
    if all(denials):
        return Protection(name, "unknown", "the bucket policy denies it in some cases")
    return Protection(name, "off", "not by the bucket policy; roles' own policies are not visible")
