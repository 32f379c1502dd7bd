"""Lists a bucket so that a delete marker or an overwrite hides nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sanning_anchor import StoredObject

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass
class _History:
    versions: list[str] = field(default_factory=list)
    """Newest first, as S3 lists them."""
    deleted: bool = False

    def stored(self, key: str) -> StoredObject:
        problem = None
        if self.deleted:
            problem = "it has a delete marker"
        elif len(set(self.versions)) > 1:
            problem = "it was overwritten by a later version"
        return StoredObject(key, self.versions[-1] if self.versions else None, problem)


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def first_versions(
    client: "S3Client", bucket: str, page_size: int, prefix: str, start: str = "", stop: str = ""
) -> Iterator[StoredObject]:
    """Bounds pick among the folders in `prefix`: servers disagree on where a key marker starts."""
    request: dict[str, Any] = {"Delimiter": "/"} if start or stop else {}
    pages = client.get_paginator("list_object_versions").paginate(
        Bucket=bucket, Prefix=prefix, PaginationConfig={"PageSize": page_size}, **request
    )
    histories: defaultdict[str, _History] = defaultdict(_History)
    folders: set[str] = set()
    for page in pages:
        folders.update(each["Prefix"] for each in page.get("CommonPrefixes", []))
        versions, markers = page.get("Versions", []), page.get("DeleteMarkers", [])
        for version in versions:
            histories[version["Key"]].versions.append(version["VersionId"])
        for marker in markers:
            histories[marker["Key"]].deleted = True
        # The last key's older versions may be on the next page.
        unfinished = [entries[-1]["Key"] for entries in (versions, markers) if entries]
        for key in [key for key in histories if unfinished and key not in unfinished]:
            yield histories.pop(key).stored(key)
    for key, history in histories.items():
        yield history.stored(key)
    for folder in sorted(folders):
        if folder >= start[: len(folder)] and not (stop and folder > stop):
            yield from first_versions(client, bucket, page_size, folder)


def directory_objects(client: "S3Client", bucket: str, prefix: str) -> Iterator[StoredObject]:
    """A directory bucket keeps no versions, lists in no order, and only by whole folders."""
    folder = prefix[: prefix.rfind("/") + 1]
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=folder):
        for entry in page.get("Contents", []):
            if entry["Key"].startswith(prefix):
                yield StoredObject(entry["Key"])
