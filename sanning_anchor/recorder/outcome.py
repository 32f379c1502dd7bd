"""What became of one record."""

import copy
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import orjson

from sanning_anchor.formats.canonical import sha256
from sanning_anchor.formats.envelope import encode_unsigned, event_id_from, with_signature
from sanning_anchor.formats.record import check_content_length, encode_record
from sanning_anchor.formats.sealing import WriterIdentity
from sanning_anchor.formats.statement import Sign
from sanning_anchor.formats.times import from_epoch

if TYPE_CHECKING:
    from sanning_anchor.recorder.ledger import Watch

Status = Literal["pending", "delivered", "buffered", "undelivered", "unbuilt"]

_OVERHEAD_BYTES = 1024


class Content(NamedTuple):
    data: bytes | None
    """None for a file whose bytes are not kept."""
    hash: str
    length: int

    @classmethod
    def of(cls, data: bytes) -> "Content":
        check_content_length(len(data))
        return cls(data, sha256(data), len(data))


class Outcome:
    """One slot in the trail. It is updated in place until its status is no longer `pending`.

    `content` is let go once a store holds it, and kept otherwise, as it may be the only copy.
    """

    __slots__ = (
        "_salt",
        "_status",
        "case_id",
        "content",
        "content_hash",
        "drained",
        "envelope_bytes",
        "error",
        "event_bytes",
        "event_id",
        "event_type",
        "payload_hash",
        "run_id",
        "time",
        "watches",
        "weight",
    )

    def __init__(self, event_type: str, run_id: str | None, case_id: str | None) -> None:
        random = os.urandom(32).hex()
        self.event_type = event_type
        self.event_id = event_id_from(random[:32])
        self._salt = random[32:]
        self.time = time.time()
        self.run_id = run_id
        self.case_id = case_id
        self.event_bytes: bytes | None = None
        self.envelope_bytes: bytes | None = None
        self.payload_hash: str | None = None
        self.content_hash: str | None = None
        self.content: bytes | None = None
        self.error: str | None = None
        self.weight = _OVERHEAD_BYTES
        self.watches: tuple[Watch, ...] = ()
        self.drained: threading.Event | None = None
        self._status: Status = "pending"

    @property
    def status(self) -> Status:
        if self.drained is not None and self._status == "delivered" and not self.drained.is_set():
            return "buffered"
        return self._status

    @property
    def is_gap(self) -> bool:
        return self._status in ("undelivered", "unbuilt")

    @property
    def envelope(self) -> dict[str, Any] | None:
        return orjson.loads(self.envelope_bytes) if self.envelope_bytes else None

    def build(
        self,
        agent_id: str,
        content: Content,
        metadata: bytes,
        previous_hash: str,
        chain_key: str | None,
        actor: str | None = None,
        follows: str | None = None,
    ) -> str:
        """Fills the slot with its record, and returns the record's hash."""
        self.content, self.content_hash, length = content
        self.event_bytes = record = encode_record(
            self.event_type,
            agent_id,
            previous_hash,
            self.content_hash,
            length,
            metadata,
            self._salt,
            chain_key,
            self.case_id,
            actor,
            follows,
        )
        self.weight = _OVERHEAD_BYTES + len(record) + (length if self.content else 0)
        self.payload_hash = sha256(record)
        return self.payload_hash

    def sign(self, identity: WriterIdentity, sign: Sign) -> None:
        unsigned = encode_unsigned(
            self.event_id,
            self.payload_hash or "",
            from_epoch(self.time),
            identity.environment,
            identity.public_key,
        )
        self.envelope_bytes = with_signature(unsigned, sign(unsigned))

    def reweigh(self) -> None:
        """Only between stages, as each takes off its backlog the weight that it added."""
        self.weight = _OVERHEAD_BYTES + len(self.event_bytes or b"") + len(self.content or b"")

    def without_bytes(self) -> "Outcome":
        light = copy.copy(self)
        light.event_bytes = light.envelope_bytes = light.content = None
        light.weight, light.watches = 0, ()
        return light

    def __repr__(self) -> str:
        error = f", error={self.error!r}" if self.error else ""
        return f"Outcome({self.event_type}, {self.event_id}, {self.status}{error})"
