"""Reads a pack as parts, checking what only a pack has: its own seal, and inclusion proofs."""

from collections.abc import Iterable
from typing import Any

from sanning_anchor.audit.pack_files import LOG_NAME, PackFiles
from sanning_anchor.audit.part import Part
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.batch import Entry
from sanning_anchor.formats.canonical import canonical, parse, parse_as, sha256, shaped
from sanning_anchor.formats.checkpoint import Stamp
from sanning_anchor.formats.ed25519 import is_signed
from sanning_anchor.formats.links import Timestamp
from sanning_anchor.formats.merkle import leaf_hash, root_from_path
from sanning_anchor.formats.pack import BUNDLE, Bundle, PackedEvent, PackedStamp, log_name
from sanning_anchor.formats.statement import Signed
from sanning_anchor.plugins.protocols import Depth, Selection

_WHOLE_PACK = -1
_MAX_VALUES = 4_000_000


def _unhex(text: str, what: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise DamagedError(f"{what} is not hex") from None


def _canonical(value: object) -> bytes:
    try:
        return canonical(value)
    except UsageError as error:
        raise DamagedError(f"{BUNDLE} has {error}") from None


def _parse_bundle(data: bytes) -> Any:
    """Parsed, a text of tiny values takes thirty times its size."""
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise DamagedError(f"its {BUNDLE} has more than {_MAX_VALUES:,} values")
    return parse(data, BUNDLE)


class PackSource:
    """A unit is the position of a stamp."""

    def __init__(self, files: PackFiles) -> None:
        self._files = files
        members = _parse_bundle(files.read(BUNDLE))
        bundle = shaped(members, Bundle, BUNDLE)
        self._stamps = bundle.body.stamps
        self._events: dict[str, list[PackedEvent]] = {each.stamp_ref: [] for each in self._stamps}
        self._problems = []
        if sha256(_canonical(members["body"])) != bundle.body_hash:
            self._problems.append("its body does not match body_hash")
        del members["signature"]
        key, signature = (
            _unhex(bundle.public_key, "its key"),
            _unhex(bundle.signature, "its signature"),
        )
        if not is_signed(key, _canonical(members), signature):
            self._problems.append("its assembler's signature does not verify")
        if len(self._events) != len(self._stamps):
            self._problems.append("it lists a stamp twice")
        logs = {name for name in files.sizes if LOG_NAME.fullmatch(name)}
        for event in bundle.body.events:
            event_id = event.envelope.get("event_id")
            logs.discard(log_name(str(event_id)))
            if event.inclusion.stamp_ref in self._events:
                self._events[event.inclusion.stamp_ref].append(event)
            else:
                self._problems.append(f"the stamp of event {event_id} is missing")
        self._problems += (f"the record of {name} is missing" for name in sorted(logs))

    def units(self, selection: Selection) -> Iterable[int]:
        return range(_WHOLE_PACK, len(self._stamps))

    def overlooked(self, selection: Selection, units: list[int]) -> list[int]:
        return []

    def timestamps(self) -> Iterable[tuple[str, Timestamp]]:
        """By the hash of the stamp that each covers."""
        for stamp in self._stamps:
            if stamp.anchor_ref and stamp.timestamp_token:
                yield stamp.stamp_ref, Timestamp(stamp.anchor_ref.kind, stamp.timestamp_token)

    def read(self, unit: int, depth: Depth) -> Part:
        if unit == _WHOLE_PACK:
            return Part(BUNDLE, problems=self._problems)
        packed = self._stamps[unit]
        name = f"stamp {packed.stamp_ref[:16]}"
        entries: list[Entry] = []
        problems: list[str] = []
        stamp = signed = None
        try:
            stamp, signed = _open_stamp(packed)
        except DamagedError as error:
            problems.append(str(error))
        for event in self._events[packed.stamp_ref] if depth > Depth.INDEX else ():
            try:
                entries.append(self._entry(event, depth))
                if stamp and not _is_included(event, entries[-1].envelope, stamp):
                    raise DamagedError("its inclusion proof does not lead to the stamp")
            except DamagedError as error:
                problems.append(f"event {event.envelope.get('event_id')}: {error}")
        return Part(name, entries, signed, problems=problems)

    def _entry(self, event: PackedEvent, depth: Depth) -> Entry:
        log = log_name(str(event.envelope.get("event_id")))
        held = depth == Depth.CONTENTS and log in self._files.sizes
        record = _unhex(event.event_bytes, "its record")
        return Entry(_canonical(event.envelope), record, self._files.read(log) if held else None)


def _open_stamp(packed: PackedStamp) -> tuple[Stamp, Signed | None]:
    body = _unhex(packed.stamp_bytes, "it")
    if sha256(body) != packed.stamp_ref:
        raise DamagedError("its bytes do not match stamp_ref")
    stamp = parse_as(body, Stamp, "it")
    if packed.checkpoint_signature is not None:
        return stamp, Signed(body, _unhex(packed.checkpoint_signature, "its signature"))
    if "checkpoint_version" in parse(body, "it"):
        raise DamagedError("its signature was removed")
    return stamp, None


def _is_included(event: PackedEvent, envelope: bytes, stamp: Stamp) -> bool:
    proof, leaf = event.inclusion, leaf_hash(envelope)
    path = [bytes.fromhex(node) for node in proof.audit_path]
    root = root_from_path(leaf, proof.leaf_index, proof.leaf_count, path)
    return (leaf.hex(), proof.leaf_count, root) == (
        proof.leaf_hash,
        stamp.leaf_count,
        stamp.merkle_root,
    )
