"""By when runs provably existed: a timestamp on one checkpoint covers all that lead up to it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor.audit.chain_links import check_link
from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.inspection import Sealed
from sanning_anchor.audit.trust import NEVER, Trust
from sanning_anchor.errors import ConfigurationError, DamagedError, WitnessError
from sanning_anchor.formats.canonical import canonical_struct, parse_as, sha256
from sanning_anchor.formats.checkpoint import Checkpoint
from sanning_anchor.formats.links import Head, Timestamp, heads_chain
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import format_time
from sanning_anchor.plugins.loading import check_timestamp
from sanning_anchor.plugins.protocols import BatchRef, ChainStore, Depth, LogStore, Selection

Stamps = list[tuple[str, Timestamp]]
"""Each timestamp, by the hash of the checkpoint that it covers."""


def timestamps_of(heads: Iterable[Head]) -> Stamps:
    return [(head.checkpoint.hash, head.witness) for head in heads if head.witness]


def bridge(
    logs: LogStore, chains: Iterable[ChainStore], checkpoints: Iterable[Checkpoint]
) -> tuple[list[Signed], Stamps]:
    """The first timestamp after each of these checkpoints, and the checkpoints that lead to it."""
    by_writer = defaultdict(list)
    for checkpoint in checkpoints:
        by_writer[checkpoint.agent_id, checkpoint.writer].append(checkpoint)
    between: dict[str, list[range]] = defaultdict(list)
    reached: dict[str, Head] = {}
    stores = list(chains)
    for (agent_id, writer), own in by_writer.items():
        witnessed = sorted(
            _witnessed(stores, agent_id, writer), key=lambda head: head.checkpoint.batch
        )
        for checkpoint in sorted(own, key=lambda each: each.batch):
            later = (head for head in witnessed if head.checkpoint.batch >= checkpoint.batch)
            if (head := next(later, None)) and head.checkpoint.hash not in reached:
                reached[head.checkpoint.hash] = head
                between[writer].append(range(checkpoint.batch, head.checkpoint.batch + 1))
    if not between:
        return [], []
    since = min(each.interval_start for own in by_writer.values() for each in own)
    refs = (
        ref
        for ref in logs.find(Selection(start=since[:10] + "T00:00:00.000Z"))
        if any(ref.number in span for span in between.get(ref.writer, ()))
    )

    def read(ref: BatchRef) -> Signed | None:
        try:
            return logs.read(ref, Depth.INDEX).signed
        except DamagedError:
            return None

    return list(filter(None, prefetch(read, refs))), timestamps_of(reached.values())


def _witnessed(stores: list[ChainStore], agent_id: str, writer: str) -> Iterator[Head]:
    """A damaged head only costs its timestamp here; a whole `verify` reports it."""
    for store in stores:
        for link in store.links(heads_chain(agent_id, writer)):
            head = check_link(link, Trust(()), Findings())
            if isinstance(head, Head) and head.witness:
                yield head


class Witnessing:
    def __init__(self, roots: bytes, trust: Trust, findings: Findings) -> None:
        self._roots = roots
        self._trust = trust
        self._findings = findings
        self.checkpoints: dict[str, Checkpoint] = {}
        self._runs: dict[tuple[str | None, str], set[str]] = defaultdict(set)
        """The checkpoints over each run, by run and key."""

    def add(self, sealed: Sealed) -> None:
        if sealed.checkpoint and sealed.mark:
            self.checkpoints[sealed.mark.hash] = sealed.checkpoint
            for run_id in sealed.runs:
                self._runs[run_id, sealed.checkpoint.public_key].add(sealed.mark.hash)

    def add_between(self, between: list[Signed]) -> None:
        """No signature is needed: each is held by the hash in the next, the last by a token."""
        for signed in between:
            try:
                self.checkpoints[sha256(signed.body)] = parse_as(signed.body, Checkpoint, "it")
            except DamagedError:
                continue

    def finish(self, stamps: Stamps) -> dict[str, str | None]:
        """The time by which each run existed, or None where no timestamp covers all of it."""
        existed: dict[str, str] = {}
        for time, covered in sorted(self._check(stamps)):
            at: str | None = covered
            while at in self.checkpoints and at is not None and at not in existed:
                existed[at] = time
                previous = self.checkpoints[at].previous
                at = previous.hash if previous else None
        times: dict[str, str] = {}
        for (run_id, key), hashes in self._runs.items():
            time = max(existed.get(each, NEVER) for each in hashes)
            if run_id is not None:
                times[run_id] = max(time, times.get(run_id, ""))
            if (retired := self._trust.retired_at(key)) and time > retired:
                what = "the run" if run_id else "each record outside a run"
                message = f"{key} was retired at {retired}, and no timestamp shows that "
                message += f"{what} existed by then"
                self._findings.add("not_witnessed", message, run_id)
        return {run_id: None if time == NEVER else time for run_id, time in sorted(times.items())}

    def _check(self, stamps: Stamps) -> Iterator[tuple[str, str]]:
        for covered, timestamp in stamps:
            if checkpoint := self.checkpoints.get(covered):
                name = f"the timestamp on batch {checkpoint.batch} of writer {checkpoint.writer}"
                body = canonical_struct(checkpoint)
                try:
                    time = check_timestamp(timestamp.kind, timestamp.token, body, self._roots)
                    yield format_time(time), covered
                except WitnessError as error:
                    self._findings.add("bad_timestamp", f"{name}: {error}")
                except ConfigurationError as error:
                    self._findings.add("not_witnessed", f"{name} cannot be checked: {error}")
