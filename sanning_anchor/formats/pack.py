"""`bundle.json`, the table of contents of an evidence pack."""

from typing import Any, Literal

import msgspec

from sanning_anchor.formats.canonical import Count, Hash

BUNDLE = "bundle.json"
LOGS = "logs/"
REPORT = "report.html"
MAX_BUNDLE_BYTES = 256 * 2**20
MAX_PACK_BYTES = 2**30


class AnchorRef(msgspec.Struct):
    kind: str
    id: str


class PackedStamp(msgspec.Struct, omit_defaults=True):
    stamp_ref: Hash
    stamp_bytes: str
    anchor_ref: AnchorRef | None = None
    checkpoint_signature: str | None = None
    timestamp_token: bytes | None = None


class Inclusion(msgspec.Struct):
    leaf_hash: Hash
    leaf_index: Count
    leaf_count: Count
    audit_path: list[Hash]
    stamp_ref: Hash


class PackedEvent(msgspec.Struct):
    envelope: dict[str, Any]
    event_bytes: str
    inclusion: Inclusion


class Body(msgspec.Struct):
    stamps: list[PackedStamp]
    events: list[PackedEvent]


class Bundle(msgspec.Struct):
    """The members that a verifier reads."""

    spec_version: Literal["sanning.evidence/v1"]
    body_type: Literal["sanning.stamp.evidence/v2"]
    signature_alg: Literal["ed25519"]
    body: Body
    body_hash: Hash
    public_key: str
    signature: str


def log_name(event_id: str) -> str:
    return f"{LOGS}{event_id}.json"
