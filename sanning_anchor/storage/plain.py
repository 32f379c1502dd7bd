"""`sanning.logstore/v1`: a file for each content, record and envelope, and no checkpoints."""

from collections.abc import Iterator

import msgspec

from sanning_anchor.errors import DamagedError, StoreError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.canonical import Hash, canonical_struct, parse_as, sha256
from sanning_anchor.formats.envelope import parse_envelope
from sanning_anchor.formats.record import MAX_CONTENT_BYTES, parse_record
from sanning_anchor.protocols import Depth, ObjectStore, StoredObject
from sanning_anchor.storage.keys import is_litter

MARKER_KEY = "sanning-logstore.json"
MARKER = b'{"layout":"sanning.logstore/v1"}'
ENVELOPES, RECORDS, CONTENT, EVENTS = "envelopes/", "records/", "content/", "events/"
LOSSES = "checkpoints/"
"""Our addition: the checkpoints that list losses, so that an exported hole is not read as theft."""

_MAX_JSON_BYTES = 4 * 2**20


class _Marker(msgspec.Struct):
    layout: str


class _Pointer(msgspec.Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    content_hash: Hash
    payload_hash: Hash
    content_type: str | None = None


def _pointer_key(event_id: str) -> str:
    return EVENTS + sha256(event_id.encode())


class PlainLayout:
    def __init__(self, objects: ObjectStore) -> None:
        self.objects = objects

    @classmethod
    def beside(cls, store: object) -> "PlainLayout | None":
        """The plain layout at a log store's location. One folder may hold both layouts."""
        objects: ObjectStore | None = getattr(store, "objects", None)
        if objects is None:
            return None
        layout = cls(objects)
        present = objects.get(MARKER_KEY, None, 1) is not None or any(layout.list(ENVELOPES))
        return layout if present else None

    def check_marker(self) -> None:
        data = self.objects.get(MARKER_KEY, None, 4096)
        if data is None:
            return
        layout = parse_as(data, _Marker, "the layout marker").layout
        family, _, version = layout.partition("/v")
        if (
            family == "sanning.logstore"
            and version.isdecimal()
            and version.strip("0") not in ("", "1")
        ):
            raise StoreError(
                f"{self.objects} has the layout {layout}, which this release cannot read"
            )
        if layout != "sanning.logstore/v1":
            raise DamagedError("the layout marker names no known layout")

    def list(self, prefix: str) -> Iterator[StoredObject]:
        return (each for each in self.objects.list(prefix) if not is_litter(each.key))

    def small(self, key: str, version: str | None = None) -> bytes | None:
        return self.objects.get(key, version, _MAX_JSON_BYTES)

    def read(self, stored: StoredObject, depth: Depth) -> tuple[Entry, tuple[str, ...]]:
        """The entry of one envelope file, and what is wrong with how it is filed."""
        envelope_bytes = self.small(stored.key, stored.version) or b""
        envelope, _ = parse_envelope(envelope_bytes)
        problems = [stored.problem] if stored.problem else []
        if stored.key != ENVELOPES + envelope.payload_hash:
            problems.append("it is filed under another record's hash")
        record_bytes = self.small(RECORDS + envelope.payload_hash)
        if record_bytes is None:
            raise DamagedError(f"{RECORDS}{envelope.payload_hash} is missing")
        content = None
        if depth == Depth.CONTENTS:
            event = parse_record(record_bytes).event
            length = min(event.content_length, MAX_CONTENT_BYTES) + 1
            content = self.objects.get(CONTENT + event.content_hash, None, length)
            key = _pointer_key(envelope.event_id)
            try:
                pointer = parse_as(self.small(key) or b"", _Pointer, key)
                if (pointer.content_hash, pointer.payload_hash) != (
                    event.content_hash,
                    envelope.payload_hash,
                ):
                    problems.append(f"{key} points at another record")
            except DamagedError:
                problems.append(f"{key} is missing or damaged")
        return Entry(envelope_bytes, record_bytes, content), tuple(problems)

    def _files_of(self, entry: Entry) -> Iterator[tuple[str, bytes]]:
        """The envelope comes last, so an interrupted export leaves no entry half there."""
        envelope, _ = parse_envelope(entry.envelope)
        content_hash = parse_record(entry.record).event.content_hash
        if entry.content is not None:
            yield CONTENT + content_hash, entry.content
        yield RECORDS + envelope.payload_hash, entry.record
        pointer = _Pointer(content_hash, envelope.payload_hash)
        yield _pointer_key(envelope.event_id), canonical_struct(pointer)
        yield ENVELOPES + envelope.payload_hash, entry.envelope

    def put(self, key: str, data: bytes) -> bool:
        """False if it was there already."""
        if self.objects.put_if_absent(key, data):
            return True
        if self.objects.get(key) != data:
            raise StoreError(f"{self.objects} holds something else at {key}")
        return False

    def write_entry(self, entry: Entry) -> bool:
        return [self.put(key, data) for key, data in self._files_of(entry)][-1]

    def write(self, batch: Batch) -> bool:
        """False if all of it was there already."""
        if batch.checkpoint.lost:
            self.put(LOSSES + sha256(batch.signed.body), batch.signed.encode())
        return sum(self.write_entry(entry) for entry in batch.entries) > 0 or not batch.entries
