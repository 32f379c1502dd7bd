"""Lists a bucket so that a delete marker or an overwrite hides nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sanning_anchor import StoredObject

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass
class _History:
    versions: list[str] = field(default_factory=list)
    """Newest first, as S3 lists them."""
    has_marker: bool = False
    is_current: bool = False

    def stored(self, key: str) -> StoredObject:
        problem = None
        if len(set(self.versions)) > 1 or (self.has_marker and self.is_current):
            problem = "it was overwritten by a later version"
        elif self.has_marker:
            problem = "it has a delete marker"
        return StoredObject(key, self.versions[-1] if self.versions else None, problem)


class Lister:
    """Lists a bucket by its versions."""

    _operation = "list_object_versions"

    def __init__(self, client: "S3Client", bucket: str, page_size: int) -> None:
        self._paginator = client.get_paginator(self._operation)  # type: ignore[call-overload]
        self._request = {"Bucket": bucket, "PaginationConfig": {"PageSize": page_size}}

    def _pages(self, prefix: str, one_level: bool = False) -> Iterable[Any]:
        level = {"Delimiter": "/"} if one_level else {}
        pages: Iterable[Any] = self._paginator.paginate(Prefix=prefix, **self._request, **level)
        return pages

    def folders(self, prefix: str) -> set[str]:
        return {folder for page in self._pages(prefix, True) for folder in _folders_on(page)}

    def versions(self, key: str) -> list[dict[str, Any]]:
        """The arguments that name each version and delete marker of one key."""
        return [
            {"VersionId": entry["VersionId"]}
            for page in self._pages(key)
            for entry in (*page.get("Versions", []), *page.get("DeleteMarkers", []))
            if entry["Key"] == key
        ]

    def objects(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        """The first version of each object.

        The bounds narrow the prefix and pick among its folders. They are not sent as a key
        marker, since servers disagree on where one starts.
        """
        if (shared := os.path.commonprefix([start, stop])).startswith(prefix):  # noqa: RUF071
            prefix = shared
        histories: defaultdict[str, _History] = defaultdict(_History)
        folders: set[str] = set()
        for page in self._pages(prefix, one_level=bool(start or stop)):
            folders.update(_folders_on(page))
            versions, markers = page.get("Versions", []), page.get("DeleteMarkers", [])
            for version in versions:
                history = histories[version["Key"]]
                history.versions.append(version["VersionId"])
                history.is_current |= version["IsLatest"]
            for marker in markers:
                histories[marker["Key"]].has_marker = True
            # The last key's older versions may be on the next page.
            unfinished = [entries[-1]["Key"] for entries in (versions, markers) if entries]
            for key in [key for key in histories if unfinished and key not in unfinished]:
                yield histories.pop(key).stored(key)
        for key, history in histories.items():
            yield history.stored(key)
        for folder in sorted(folders):
            if folder >= start[: len(folder)] and not (stop and folder > stop):
                yield from self.objects(folder)


class DirectoryLister(Lister):
    """A directory bucket keeps no versions, lists in no order, and only by whole folders."""

    _operation = "list_objects_v2"

    def versions(self, key: str) -> list[dict[str, Any]]:
        return [{}]

    def objects(self, prefix: str, start: str = "", stop: str = "") -> Iterator[StoredObject]:
        for page in self._pages(prefix[: prefix.rfind("/") + 1]):
            for entry in page.get("Contents", []):
                if entry["Key"].startswith(prefix):
                    yield StoredObject(entry["Key"])


def _folders_on(page: Any) -> Iterator[str]:
    return (each["Prefix"] for each in page.get("CommonPrefixes", []))
