"""A Google Cloud Storage bucket as an object store: `gs://bucket/prefix`."""

import base64
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import google_crc32c
from google.api_core.exceptions import (
    Forbidden,
    NotFound,
    PreconditionFailed,
    RequestRangeNotSatisfiable,
    TooManyRequests,
)

from sanning_anchor import (
    ConfigurationError,
    PerProcess,
    Protection,
    StoredObject,
)
from sanning_anchor.plugins import MARKER_KEY
from sanning_anchor_backends.bucket_url import BucketUrl
from sanning_anchor_backends.google import gcs_protections
from sanning_anchor_backends.google.errors import server_message
from sanning_anchor_backends.google.gcs_client import ONCE, PATIENTLY, connect, explained
from sanning_anchor_backends.key_names import KEYS_MARKER

_KMS_KEY = re.compile(r"projects/[^/]+/locations/[^/]+/keyRings/[^/]+/cryptoKeys/[^/]+")
# Only the write of an object that exists is refused in these words.
_OVERWRITE_REFUSED = re.compile(r"storage\.objects\.delete|subject to bucket's retention policy")
_LISTED_FIELDS = "items(name,generation,timeCreated,timeDeleted),nextPageToken"


class GcsBucket:
    def __init__(self, url: str) -> None:
        self._url = BucketUrl.parse(url, ("kms_key",))
        self._kms_key = self._url.options.get("kms_key")
        # The library would silently drop a name that ends in a key version.
        if self._kms_key and not _KMS_KEY.fullmatch(self._kms_key):
            raise ConfigurationError(
                "kms_key must be projects/P/locations/L/keyRings/R/cryptoKeys/K, with no version"
            )
        self._bucket = PerProcess(partial(connect, self._url.bucket))
        self._bucket_exists = False

    def __str__(self) -> str:
        return str(self._url)

    def location(self) -> str:
        return str(self._url)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with explained(f"write to {self}", "storage.objects.create"):
            blob = self._bucket.get().blob(self._url.prefix + key, kms_key_name=self._kms_key)
            # Given up front, the server checks it before the object exists, at any size.
            blob.crc32c = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
            try:
                blob.upload_from_string(
                    data, "application/octet-stream", if_generation_match=0, checksum=None, **ONCE
                )
            except PreconditionFailed as error:
                # An organisation's policy refuses with this status too.
                if "constraint" in server_message(error).lower():
                    raise
                return False
            except Forbidden as error:
                if not _OVERWRITE_REFUSED.search(server_message(error)):
                    raise
                return False
            except TooManyRequests:
                # A name takes one write a second, so this is also how a race is lost.
                try:
                    if blob.exists(**ONCE):
                        return False
                except Forbidden:
                    # The writer of a key store may not read. Its marker is raced for at each start.
                    if key == KEYS_MARKER:
                        return False
                    time.sleep(1)
                raise
            return True

    def get(self, key: str, version: str | None = None, length: int | None = None) -> bytes | None:
        span = {} if length is None else {"start": 0, "end": max(length - 1, 0)}
        with explained(f"read {self}", "storage.objects.get"):
            generation = int(version) if version else None
            blob = self._bucket.get().blob(self._url.prefix + key, generation=generation)
            try:
                data: bytes = blob.download_as_bytes(raw_download=True, **span, **PATIENTLY)
            except RequestRangeNotSatisfiable:
                # An empty object has no first byte.
                return b""
            except NotFound as error:
                if not (self._bucket_exists and "No such object" in server_message(error)):
                    self._require_bucket()
                return None
            return data[:length]

    def _require_bucket(self) -> None:
        """A missing bucket and a missing object are both a 404, but only one fails a listing."""
        next(self.list(MARKER_KEY), None)
        self._bucket_exists = True

    def list(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        root = self._url.prefix
        with explained(f"list {self}", "storage.objects.list"):
            blobs = self._bucket.get().list_blobs(
                prefix=root + prefix,
                versions=True,
                start_offset=root + start if start else None,
                # The end is exclusive, and `stop` itself is wanted.
                end_offset=f"{root}{stop}!" if stop else None,
                fields=_LISTED_FIELDS,
                **PATIENTLY,
            )
            for name, generations in groupby(blobs, lambda blob: blob.name):
                yield _first_generation(name.removeprefix(root), tuple(generations))

    def folders(self, prefix: str) -> Iterator[str]:
        with explained(f"list {self}", "storage.objects.list"):
            blobs = self._bucket.get().list_blobs(
                prefix=self._url.prefix + prefix,
                delimiter="/",
                versions=True,
                fields="prefixes,nextPageToken",
                **PATIENTLY,
            )
            found = {folder for page in blobs.pages for folder in page.prefixes}
        return (folder.split("/")[-2] for folder in found)

    def delete_versions(self, key: str) -> None:
        name = self._url.prefix + key
        with explained(f"delete {key} from {self}", "storage.objects.list and .delete"):
            bucket = self._bucket.get()
            for blob in tuple(bucket.list_blobs(prefix=name, versions=True, **PATIENTLY)):
                if blob.name == name:
                    with suppress(NotFound):
                        bucket.delete_blob(name, generation=blob.generation, **PATIENTLY)

    def settings(self) -> gcs_protections.Settings:
        with explained(f"read {self}", "credentials"):
            return gcs_protections.Settings(self._bucket.get().client, self._url)

    def protections(self) -> Iterable[Protection]:
        self._require_bucket()
        return self.settings().of_log_store()

    def close(self) -> None:
        if bucket := self._bucket.discard():
            bucket.client.close()


def _first_generation(key: str, generations: Sequence[Any]) -> StoredObject:
    first = generations[0]
    problem = "it was deleted" if first.time_deleted else None
    if len(generations) > 1:
        # Generation numbers are unique, but not promised to rise.
        first = min(generations, key=lambda blob: (blob.time_created, blob.generation))
        problem = "it was overwritten by a later generation"
    return StoredObject(key, str(first.generation), problem)
