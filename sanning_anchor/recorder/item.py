"""One record on its way through the pipeline."""

import copy
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from sanning_anchor.formats.canonical import sha256
from sanning_anchor.formats.envelope import encode_unsigned, event_id_from, with_signature
from sanning_anchor.formats.record import encode_record
from sanning_anchor.formats.statement import Sign
from sanning_anchor.formats.times import from_epoch
from sanning_anchor.recorder.outcome import Content, Status

RANDOM_BYTES = 32
_OVERHEAD_BYTES = 1024


class Parts(NamedTuple):
    """All that a record is made of, but for the hash of the one before it."""

    agent_id: str
    content: Content
    metadata: bytes
    chain_key: str | None
    actor: str | None = None
    follows: str | None = None


@dataclass(slots=True)
class Receipt:
    """Stands for a batch that went to the spool."""

    drained: bool = False


class Item:
    """Its caller builds it, and then one stage at a time has it.

    Only the `Ledger` sets `status`, `is_gap` and `error`. Callers see it through an `Outcome`.
    """

    __slots__ = (
        "_salt",
        "case_id",
        "content",
        "content_hash",
        "envelope",
        "error",
        "event_id",
        "event_type",
        "is_gap",
        "payload_hash",
        "ready",
        "receipt",
        "record",
        "run_id",
        "run_key",
        "run_open",
        "status",
        "time",
        "unlinked",
    )

    def __init__(
        self, event_type: str, run_id: str | None, case_id: str | None, random: str = ""
    ) -> None:
        """`random` is `RANDOM_BYTES` in hex, from a caller that draws many at once."""
        random = random or os.urandom(RANDOM_BYTES).hex()
        self.event_type = event_type
        self.event_id = event_id_from(random[:32])
        self._salt = random[32:]
        self.time = time.time()
        self.run_id = run_id
        self.case_id = case_id
        self.run_key = self.event_id
        """The event id of its run's first record. Two runs may be given one `run_id`."""
        self.run_open = False
        """Whether its run has yet to close."""
        self.unlinked: Parts | None = None
        """Set until its place on a named chain is sought."""
        self.ready = False
        """False while it waits for a remote signature or for its place on a named chain."""
        self.record: bytes | None = None
        self.envelope: bytes | None = None
        self.payload_hash: str | None = None
        self.content_hash: str | None = None
        self.content: bytes | None = None
        self.receipt: Receipt | None = None
        self.status: Status = "pending"
        self.is_gap = False
        self.error: str | None = None

    def build(self, parts: Parts, previous_hash: str) -> None:
        agent_id, content, metadata, chain_key, actor, follows = parts
        self.content, self.content_hash, length = content
        record = encode_record(
            self.event_type,
            agent_id,
            previous_hash,
            content.hash,
            length,
            metadata,
            self._salt,
            chain_key,
            self.case_id,
            actor,
            follows,
        )
        # A copy, as orjson's buffer is several times the record's size.
        self.record = bytes(memoryview(record))
        self.payload_hash = sha256(record)

    def sign(self, environment: str, public_key: str, sign: Sign) -> None:
        unsigned = encode_unsigned(
            self.event_id, self.payload_hash or "", from_epoch(self.time), environment, public_key
        )
        self.envelope = with_signature(unsigned, sign(unsigned))

    def weight(self) -> int:
        """Roughly the bytes of memory that it holds now."""
        return _OVERHEAD_BYTES + len(self.record) + len(self.content or b"") if self.record else 0

    def without_bytes(self) -> "Item":
        light = copy.copy(self)
        light.record = light.envelope = light.content = light.unlinked = None
        return light
