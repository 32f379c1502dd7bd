"""What a caller gives for a record, and what it gets back."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec
import orjson

from sanning_anchor.formats.canonical import sha256
from sanning_anchor.formats.record import check_content_length

if TYPE_CHECKING:
    from sanning_anchor.recorder.item import Item

Status = Literal["pending", "delivered", "buffered", "undelivered", "unbuilt"]


class Content(msgspec.Struct, frozen=True, gc=False):
    data: bytes | None
    """None for a file whose bytes are not kept."""
    hash: str
    length: int

    @staticmethod
    def of(data: bytes) -> "Content":
        """Raises `UsageError` if `data` is over the limit."""
        length = len(data)
        check_content_length(length)
        return Content(data, sha256(data), length)


class Outcome:
    """What became of one record. Read-only; it follows the record until that is settled."""

    __slots__ = ("_item",)

    def __init__(self, item: "Item") -> None:
        self._item = item

    @property
    def status(self) -> Status:
        item = self._item
        if item.status == "delivered" and item.receipt and not item.receipt.drained:
            return "buffered"
        return item.status

    @property
    def is_gap(self) -> bool:
        """Whether it is `undelivered` or `unbuilt`."""
        return self._item.is_gap

    @property
    def error(self) -> str | None:
        """Why it is a gap."""
        return self._item.error

    @property
    def event_type(self) -> str:
        return self._item.event_type

    @property
    def event_id(self) -> str:
        return self._item.event_id

    @property
    def run_id(self) -> str | None:
        """The id of its root run. None for a record from `anchor()`."""
        return self._item.run_id

    @property
    def case_id(self) -> str | None:
        return self._item.case_id

    @property
    def time(self) -> float:
        """When it was made, in seconds since 1970."""
        return self._item.time

    @property
    def event_bytes(self) -> bytes | None:
        """The record as canonical JSON."""
        return self._item.record

    @property
    def payload_hash(self) -> str | None:
        """The SHA-256 of `event_bytes`."""
        return self._item.payload_hash

    @property
    def envelope_bytes(self) -> bytes | None:
        """The signed envelope as canonical JSON. None until it is signed."""
        return self._item.envelope

    @property
    def envelope(self) -> dict[str, Any] | None:
        return orjson.loads(self._item.envelope) if self._item.envelope else None

    @property
    def content(self) -> bytes | None:
        """None once a store holds it. Otherwise it is kept, as it may be the only copy."""
        return self._item.content

    @property
    def content_hash(self) -> str | None:
        return self._item.content_hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outcome) and other.event_id == self.event_id

    def __hash__(self) -> int:
        return hash(self.event_id)

    def __repr__(self) -> str:
        error = f", error={self.error!r}" if self.error else ""
        return f"Outcome({self.event_type}, {self.event_id}, {self.status}{error})"
