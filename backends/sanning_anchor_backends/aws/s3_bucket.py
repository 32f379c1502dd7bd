"""An S3 bucket as an object store: `s3://bucket/prefix`."""

import base64
import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from botocore.exceptions import ClientError, ConnectionClosedError

from sanning_anchor import (
    ArchivedError,
    PerProcess,
    Protection,
    StoredObject,
    StoreError,
    StoreUnavailableError,
)
from sanning_anchor.plugins import MARKER_KEY
from sanning_anchor_backends.aws import s3_listing, s3_options, s3_protections
from sanning_anchor_backends.aws.boto import BROKEN_TRANSFER, code
from sanning_anchor_backends.aws.s3_client import connect, explained
from sanning_anchor_backends.bucket_protections import protection
from sanning_anchor_backends.bucket_url import BucketUrl

_RACE_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)
_BODY_RETRIES = 4


class S3Bucket:
    page_size = 1000

    def __init__(self, url: str) -> None:
        self._url = BucketUrl.parse(url, s3_options.KNOWN)
        self.options = s3_options.Options.of(self._url)
        self._is_directory = self._url.bucket.endswith(("--x-s3", "--xa-s3"))
        self._clients = PerProcess(partial(connect, self.options))

    def __str__(self) -> str:
        return str(self._url)

    def location(self) -> str:
        return str(self._url)

    def _place(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._url.bucket, "Key": self._url.prefix + key}

    def _explained(self, doing: str, needs: str) -> AbstractContextManager[None]:
        return explained(doing, "s3express:CreateSession" if self._is_directory else needs)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        needs = "s3:PutObject"
        needs += ", s3:PutObjectRetention" if self.options.retention_days else ""
        needs += ", kms:GenerateDataKey" if self.options.kms_key else ""
        with self._explained(f"write to {self}", needs):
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
            self._clients.get().once.put_object(
                **self._place(key),
                **self.options.put_arguments(),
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
        with self._explained(f"read {self}", needs):
            try:
                return self._download(request)[:length]
            except ClientError as error:
                if code(error) in ("NoSuchKey", "NoSuchVersion"):
                    return None
                if code(error) == "InvalidObjectState":
                    raise ArchivedError(
                        f"{self}/{key} is archived: restore it before it can be read"
                    ) from None
                # An empty object has no first byte.
                if code(error) == "InvalidRange":
                    return b""
                raise

    def _download(self, request: dict[str, Any]) -> bytes:
        """botocore's retries end with the headers, and a body can break off after them."""
        get_object = self._clients.get().patient.get_object
        for _ in range(_BODY_RETRIES):
            body = get_object(**request)["Body"]
            with suppress(*BROKEN_TRANSFER):
                return body.read()
        return get_object(**request)["Body"].read()

    @contextmanager
    def _listing(self) -> Iterator[s3_listing.Lister]:
        kind = s3_listing.DirectoryLister if self._is_directory else s3_listing.Lister
        with self._explained(f"list {self}", "s3:ListBucketVersions"):
            yield kind(self._clients.get().patient, self._url.bucket, self.page_size)

    def list(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        """Never falls back to a plain listing, which would hide what was deleted."""
        root = self._url.prefix
        with self._listing() as lister:
            for stored in lister.objects(
                root + prefix, start and root + start, stop and root + stop
            ):
                yield stored._replace(key=stored.key.removeprefix(root))

    def folders(self, prefix: str) -> Iterator[str]:
        with self._listing() as lister:
            for folder in lister.folders(self._url.prefix + prefix):
                yield folder.split("/")[-2]

    def delete_versions(self, key: str) -> None:
        place = self._place(key)
        with self._listing() as lister:
            versions = lister.versions(place["Key"])
        with explained(f"delete {key} from {self}", "s3:DeleteObjectVersion, and no Object Lock"):
            for version in versions:
                self._clients.get().patient.delete_object(**place, **version)

    def settings(self) -> s3_protections.Settings:
        with explained(f"read {self}", "credentials"):
            return s3_protections.Settings(self._clients.get().once, self._url)

    def protections(self) -> Iterable[Protection]:
        self.get(MARKER_KEY, None, 1)
        return [self._listable(), *self.settings().of_log_store(self.options)]

    def _listable(self) -> Protection:
        name = "versions can be listed"
        try:
            next(self.list(MARKER_KEY), None)
        except StoreUnavailableError as error:
            return Protection(name, "unknown", str(error))
        except StoreError as error:
            return Protection(name, "off", str(error))
        return protection(name, not self._is_directory)

    def close(self) -> None:
        for client in self._clients.discard() or ():
            client.close()
