"""Fetches the timestamps that cover chosen checkpoints, and the checkpoints that lead to them."""

from collections import defaultdict

from sanning_anchor.checks.checkpoints import check_checkpoint
from sanning_anchor.checks.findings import Findings
from sanning_anchor.checks.timestamps import Coverage, Timestamps
from sanning_anchor.checks.trust import Trust
from sanning_anchor.formats.checkpoint import Checkpoint
from sanning_anchor.formats.links import heads_chain
from sanning_anchor.plugins.protocols import ChainStore, Depth, Selection
from sanning_anchor.reading.jobs import Job, read_parts
from sanning_anchor.reading.sources import StoreSource
from sanning_anchor.storage.listing import Listing
from sanning_anchor.verifier.link_search import TimestampSearch


def fetch_timestamps(
    source: StoreSource, stores: list[ChainStore], coverage: Coverage
) -> Timestamps:
    """Returns the first timestamp after each checkpoint. Adds those between to `coverage`."""
    by_writer: dict[tuple[str, str], list[Checkpoint]] = defaultdict(list)
    for digest in set().union(*coverage.over.values()):
        checkpoint = coverage.checkpoints[digest].checkpoint
        by_writer[checkpoint.agent_id, checkpoint.writer].append(checkpoint)
    timestamps: Timestamps = {}
    between: dict[str, set[int]] = defaultdict(set)
    spans = []
    for (agent_id, writer), checkpoints in by_writer.items():
        for store in stores:
            search, covered = TimestampSearch(store, heads_chain(agent_id, writer)), -1
            for checkpoint in sorted(checkpoints, key=lambda each: each.batch):
                if checkpoint.batch <= covered:
                    continue
                head = search.first_from(checkpoint.batch)
                if not (head and head.witness):
                    break
                covered = head.checkpoint.batch
                timestamps[head.checkpoint.hash] = head.witness
                between[writer].update(range(checkpoint.batch, covered + 1))
                start = checkpoint.lease.start if checkpoint.lease else checkpoint.interval_start
                spans.append((start, head.checkpoint.time))
    for checked in coverage.checkpoints.values():
        between[checked.checkpoint.writer].discard(checked.mark.batch)
    if any(between.values()):
        with Listing(source.logs).add(spans) as listing:
            refs = [
                ref
                for writer in between
                for ref in listing.of(writer)
                if ref.number in between[writer]
            ]
        jobs = (Job(ref, "follow") for ref in refs)
        for _, part in read_parts(source, jobs, Depth.INDEX, Selection()):
            if found := check_checkpoint(part, Trust(), Findings()):
                coverage.add(found)
    return timestamps
