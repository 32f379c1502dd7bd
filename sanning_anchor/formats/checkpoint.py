"""The checkpoint: a writer's signed word on one batch, and on all that came before it."""

from typing import Annotated, Literal

import msgspec

from sanning_anchor.formats.canonical import Count, Hash
from sanning_anchor.formats.envelope import Environment, EventId
from sanning_anchor.formats.times import Time

WriterId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
ChainStorePlace = Literal["own", "separate", "none"]

STAMP_VERSION: Literal["sanning.stamp/v1"] = "sanning.stamp/v1"
MAX_LOST = 10_000


class Subtree(msgspec.Struct, frozen=True):
    first_leaf: Count
    leaf_count: Count
    root: Hash


class Stamp(msgspec.Struct, frozen=True):
    """The members that every verifier of the ecosystem knows."""

    stamp_version: Literal["sanning.stamp/v1"]
    org_ref: str
    interval_start: Time
    interval_end: Time
    merkle_root: Hash
    leaf_count: Count
    subtrees: dict[str, Subtree]


class Mark(msgspec.Struct, frozen=True, gc=False):
    """A place on a writer's chain of checkpoints."""

    batch: Count
    hash: Hash
    time: Time
    """No record in this batch or an earlier one is later than this."""


class Checkpoint(Stamp, frozen=True):
    checkpoint_version: Literal[1]
    agent_id: str
    environment: Environment
    public_key: Hash
    writer: WriterId
    batch: Count
    previous: Mark | None
    """The last batch known to be stored. Any numbers in between were given up."""
    index_hash: Hash
    lost: list[EventId]
    final: bool
    chain_store: ChainStorePlace

    def mark(self, own_hash: str) -> Mark:
        latest = max(self.interval_end, self.previous.time if self.previous else "")
        return Mark(self.batch, own_hash, latest)


class Owner(msgspec.Struct, frozen=True, array_like=True):
    run_id: str | None
    case_id: str | None


class Index(msgspec.Struct, frozen=True):
    """What a batch is about. It stays in the store; only its salted hash travels in packs."""

    salt: str
    runs: list[str]
    cases: list[str]
    lost_by: list[Owner]
    """Whose each id in the checkpoint's `lost` was. These count among `runs` and `cases`."""
    without_content: list[Count]
    """Positions of the records whose content, a file, was not kept."""
