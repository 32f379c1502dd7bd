"""An S3 bucket as an object store: `s3://bucket/prefix`."""

import base64
import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.exceptions import ClientError, ConnectionClosedError

from sanning_anchor import (
    ObjectBackedStore,
    PerProcess,
    Protection,
    StoredObject,
    StoreError,
    StoreUnavailableError,
    hookimpl,
)
from sanning_anchor.plugins import MARKER_KEY
from sanning_anchor_backends.aws import s3_listing, s3_options, s3_protections
from sanning_anchor_backends.aws.s3_client import BROKEN_TRANSFER, code, connect, explained
from sanning_anchor_backends.bucket_protections import protection
from sanning_anchor_backends.bucket_url import BucketUrl

_RACE_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)
_BODY_RETRIES = 4


class S3Bucket:
    page_size = 1000

    def __init__(self, url: str) -> None:
        self._url = BucketUrl.parse(url, s3_options.KNOWN)
        self._options = s3_options.Options.of(self._url)
        self._clients = PerProcess(partial(connect, self._options))

    def __str__(self) -> str:
        return str(self._url)

    def _place(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._url.bucket, "Key": self._url.prefix + key}

    def put_if_absent(self, key: str, data: bytes) -> bool:
        needs = "s3:PutObject"
        needs += ", s3:PutObjectRetention" if self._options.retention_days else ""
        needs += ", kms:GenerateDataKey" if self._options.kms_key else ""
        with explained(f"write to {self}", needs):
            # A racing put may get a 409, or a connection that MinIO closed after refusing another.
            for pause in _RACE_PAUSES:
                try:
                    with suppress(ConnectionClosedError):
                        return self._put(key, data)
                except ClientError as error:
                    if code(error) != "ConditionalRequestConflict":
                        raise
                time.sleep(pause)
            return self._put(key, data)

    def _put(self, key: str, data: bytes) -> bool:
        try:
            self._clients.get().writes.put_object(
                **self._place(key),
                **self._options.put_arguments(),
                Body=data,
                IfNoneMatch="*",
                ChecksumAlgorithm="SHA256",
                # Given up front it is a header; left to botocore, a trailer that some servers lack.
                ChecksumSHA256=base64.b64encode(hashlib.sha256(data).digest()).decode(),
            )
        except ClientError as error:
            if code(error) != "PreconditionFailed":
                raise
            return False
        return True

    def get(self, key: str, version: str | None = None, length: int | None = None) -> bytes | None:
        request = self._place(key)
        if version:
            request["VersionId"] = version
        if length is not None:
            request["Range"] = f"bytes=0-{max(length - 1, 0)}"
        needs = "s3:GetObjectVersion" if version else "s3:GetObject, s3:ListBucket"
        with explained(f"read {self}", needs):
            try:
                return self._download(request)[:length]
            except ClientError as error:
                if code(error) in ("NoSuchKey", "NoSuchVersion"):
                    return None
                # An empty object has no first byte.
                if code(error) == "InvalidRange":
                    return b""
                raise

    def _download(self, request: dict[str, Any]) -> bytes:
        """botocore's retries end with the headers, and a body can break off after them."""
        get_object = self._clients.get().reads.get_object
        for _ in range(_BODY_RETRIES):
            body = get_object(**request)["Body"]
            with suppress(*BROKEN_TRANSFER):
                return body.read()
        return get_object(**request)["Body"].read()

    def list(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        """Never falls back to a plain listing, which would hide what was deleted."""
        bucket, root = self._url.bucket, self._url.prefix
        with explained(f"list {self}", "s3:ListBucketVersions"):
            client = self._clients.get().reads
            if s3_listing.is_directory_bucket(bucket):
                listed = s3_listing.directory_objects(client, bucket, root + prefix)
            else:
                bounds = start and root + start, stop and root + stop
                listed = s3_listing.first_versions(
                    client, bucket, self.page_size, root + prefix, *bounds
                )
            for stored in listed:
                yield stored._replace(key=stored.key.removeprefix(root))

    def protections(self) -> Iterable[Protection]:
        self.get(MARKER_KEY, None, 1)
        client = self._clients.get().reads
        return [self._listable(), *s3_protections.ask(client, self._url, self._options)]

    def _listable(self) -> Protection:
        name = "versions can be listed"
        try:
            next(self.list(MARKER_KEY), None)
        except StoreUnavailableError as error:
            return Protection(name, "unknown", str(error))
        except StoreError as error:
            return Protection(name, "off", str(error))
        return protection(name, not s3_listing.is_directory_bucket(self._url.bucket))

    def close(self) -> None:
        for client in self._clients.discard() or ():
            client.close()


@hookimpl
def open_log_store(url: str) -> ObjectBackedStore:
    return ObjectBackedStore(S3Bucket(url))


@hookimpl
def open_chain_store(url: str) -> ObjectBackedStore:
    return open_log_store(url)
