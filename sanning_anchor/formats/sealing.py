"""Makes a writer's batches, each chained to the last one that was stored."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.canonical import canonical_struct, sha256
from sanning_anchor.formats.checkpoint import (
    STAMP_VERSION,
    ChainStorePlace,
    Checkpoint,
    Index,
    Mark,
    Owner,
    Subtree,
)
from sanning_anchor.formats.envelope import Environment
from sanning_anchor.formats.merkle import Tree
from sanning_anchor.formats.statement import Sign, Signed


@dataclass(frozen=True)
class WriterIdentity:
    agent_id: str
    environment: Environment
    public_key: str
    chain_store: ChainStorePlace
    writer: str = field(default_factory=lambda: os.urandom(8).hex())


def seal(
    identity: WriterIdentity,
    sign: Sign,
    *,
    number: int,
    previous: Mark | None,
    entries: Sequence[Entry],
    owners: Iterable[tuple[str | None, str | None]],
    period: tuple[str, str],
    lost: Mapping[str, Owner],
    final: bool,
) -> Batch:
    """`owners` are the runs and cases of the entries; `lost` is by event id."""
    everyone = {*owners, *((owner.run_id, owner.case_id) for owner in lost.values())}
    index = Index(
        salt=os.urandom(16).hex(),
        runs=sorted({run for run, _ in everyone if run}),
        cases=sorted({case for _, case in everyone if case}),
        lost_by=list(lost.values()),
        without_content=[at for at, entry in enumerate(entries) if entry.content is None],
    )
    index_bytes = canonical_struct(index)
    root = Tree([entry.envelope for entry in entries]).root
    reference = sha256(identity.agent_id.encode())
    checkpoint = Checkpoint(
        stamp_version=STAMP_VERSION,
        org_ref=reference,
        interval_start=period[0],
        interval_end=period[1],
        merkle_root=root,
        leaf_count=len(entries),
        subtrees={reference: Subtree(0, len(entries), root)} if entries else {},
        checkpoint_version=1,
        agent_id=identity.agent_id,
        environment=identity.environment,
        public_key=identity.public_key,
        writer=identity.writer,
        batch=number,
        previous=previous,
        index_hash=sha256(index_bytes),
        lost=list(lost),
        final=final,
        chain_store=identity.chain_store,
    )
    batch = Batch(Signed.of("checkpoint", checkpoint, sign), index_bytes, entries)
    # Spares the batch from parsing back what was just written.
    vars(batch).update(checkpoint=checkpoint, index=index)
    return batch
