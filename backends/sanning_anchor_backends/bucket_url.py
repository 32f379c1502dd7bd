"""`scheme://bucket/prefix?option=value`, for S3 and GCS."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from sanning_anchor import ConfigurationError
from sanning_anchor_backends.url_options import url_options

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,220}[A-Za-z0-9]")


@dataclass(frozen=True)
class BucketUrl:
    scheme: str
    bucket: str
    prefix: str
    """Empty, or ends with a slash."""
    options: dict[str, str]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".removesuffix("/")

    @classmethod
    def parse(cls, url: str, known_options: Collection[str]) -> "BucketUrl":
        """The prefix is taken as typed, as the vendors' own tools take it."""
        place, _, query = url.strip().partition("?")
        scheme, _, path = place.partition("://")
        bucket, _, prefix = path.partition("/")
        if ":" in bucket or "@" in bucket:
            raise ConfigurationError(
                "a bucket URL takes no credentials or port: they come from the environment"
            )
        if not _BUCKET.fullmatch(bucket):
            scheme = scheme.partition(":")[0]
            raise ConfigurationError(f"the URL names no valid bucket: {scheme}://BUCKET/PREFIX")
        return cls(scheme.lower(), bucket, _prefix(prefix), url_options(query, known_options))


def _prefix(text: str) -> str:
    parts = [part for part in text.split("/") if part]
    if {".", ".."} & set(parts) or not text.isprintable():
        raise ConfigurationError("a bucket's prefix cannot hold '.', '..' or a control character")
    return "".join(f"{part}/" for part in parts)
