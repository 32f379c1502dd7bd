"""Follows each writer's chain of checkpoints, and compares it with claims and heads."""

from collections import defaultdict
from dataclasses import dataclass, field

from sanning_anchor.audit.chain_links import ChainLinks
from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.heads import ExpectedHead
from sanning_anchor.audit.inspection import Sealed
from sanning_anchor.formats.checkpoint import Checkpoint, Mark
from sanning_anchor.formats.links import Claim, chains_prefix
from sanning_anchor.formats.times import now
from sanning_anchor.plugins.protocols import Selection


@dataclass(slots=True)
class _Writer:
    agent_id: str = ""
    chain_store: str = ""
    last: int = -1
    recent: dict[int, str | None] = field(default_factory=dict)
    """Hashes that a later checkpoint may still point at; None for a damaged batch."""
    awaited: dict[int, tuple[Mark, str]] = field(default_factory=dict)
    """Batches that a head vouches for, and where that head came from."""
    claim: Claim | None = None
    closing_head: Mark | None = None
    closed: bool = False
    latest: str = ""
    damaged: bool = False
    starts_earlier: bool = False
    goes_on: bool = False


class Writers:
    """Takes batches in writing order."""

    def __init__(self, selection: Selection, findings: Findings) -> None:
        self._selection = selection
        self._findings = findings
        self._writers: dict[str, _Writer] = defaultdict(_Writer)
        self._links: list[ChainLinks] = []
        self._began = now()
        self._as_of: str | None = None
        self._expected_agents: set[str] = set()
        self.checks_separate_chain_store = False

    def know_links(self, links: ChainLinks) -> None:
        self._links.append(links)
        for claims in links.claims.values():
            for claim in filter(None, claims.values()):
                self._writers[claim.writer].claim = claim
                self._writers[claim.writer].agent_id = claim.agent_id
        for head in links.heads:
            writer = self._await(head.writer, head.agent_id, head.checkpoint, "the chain store")
            if head.final:
                writer.closing_head = head.checkpoint

    def expect(self, heads: list[ExpectedHead]) -> None:
        self._as_of = max((head.mark.time for head in heads), default="")
        self._expected_agents = {head.agent_id for head in heads}
        for head in heads:
            if self._selection.agent in (None, head.agent_id):
                self._await(head.writer, head.agent_id, head.mark, "the expected heads")

    def _await(self, writer_id: str, agent_id: str, mark: Mark, origin: str) -> _Writer:
        writer = self._writers[writer_id]
        writer.agent_id = agent_id
        if writer.awaited.setdefault(mark.batch, (mark, origin))[0].hash != mark.hash:
            message = f"two heads disagree on batch {mark.batch} of writer {writer_id}"
            self._findings.add("rolled_back", message)
        return writer

    def _has_expired(self, mark: Mark) -> bool:
        return self._selection.start is not None and mark.time < self._selection.start

    def add(self, sealed: Sealed, after_period: bool = False) -> None:
        writer = self._writers[sealed.writer]
        name = f"batch {sealed.number} of writer {sealed.writer}"
        own_hash = sealed.mark.hash if sealed.mark else None
        if sealed.number in writer.recent:
            self._findings.add("duplicate", f"{name} is stored twice")
        elif writer.closed:
            self._findings.add("broken_link", f"{name} comes after that writer's final checkpoint")
        mark, origin = writer.awaited.pop(sealed.number, (None, ""))
        if mark and own_hash not in (None, mark.hash):
            self._findings.add("rolled_back", f"{name} is not the one in {origin}")
        if sealed.checkpoint:
            self._follow(writer, sealed.checkpoint, name)
        writer.recent[sealed.number] = own_hash
        writer.last = sealed.number
        writer.damaged = sealed.checkpoint is None
        writer.goes_on = after_period

    def _follow(self, writer: _Writer, checkpoint: Checkpoint, name: str) -> None:
        writer.agent_id, writer.chain_store = checkpoint.agent_id, checkpoint.chain_store
        writer.closed, writer.latest = checkpoint.final, checkpoint.interval_end
        previous = checkpoint.previous
        if previous is None:
            return
        if previous.batch in writer.recent:
            if writer.recent[previous.batch] not in (None, previous.hash):
                self._findings.add("broken_link", f"{name} does not follow the batch before it")
        elif self._has_expired(previous):
            writer.starts_earlier = True
        else:
            first = min(writer.last + 1, previous.batch)
            span = (
                f"batch {first}"
                if first == previous.batch
                else f"batches {first} to {previous.batch}"
            )
            message = (
                f"{span} of writer {checkpoint.writer}, up to {previous.time}, cannot be found"
            )
            self._findings.add("missing_batch", message)
        writer.recent = {
            number: each for number, each in writer.recent.items() if number >= previous.batch
        }

    def starts_earlier(self, writer_id: str | None) -> bool:
        if writer_id is None:
            return self._selection.start is not None
        return self._writers[writer_id].starts_earlier

    def goes_on(self, writer_id: str | None) -> bool:
        """Whether its unfinished work may lie after the period, or after the expected heads."""
        if writer_id is None:
            return self._selection.end is not None
        return self._writers[writer_id].goes_on or self.is_live(writer_id)

    def is_live(self, writer_id: str | None) -> bool:
        """Whether it was open when this began, and expected heads say how much must be here."""
        writer = self._writers.get(writer_id or "")
        if self._as_of is None or writer is None:
            return False
        if writer.closed and writer.latest <= self._began:
            return False
        is_newer = writer.claim is not None and writer.claim.time >= self._as_of
        return writer.agent_id in self._expected_agents or is_newer

    def ended(self, writer_id: str) -> bool:
        """Whether its last word on what it lost was read."""
        writer = self._writers.get(writer_id)
        return writer is not None and writer.closed and not writer.goes_on

    def has_links(self, writer_id: str | None) -> bool:
        """Whether the chain store that this writer used was read."""
        writer = self._writers.get(writer_id or "")
        place = writer.chain_store if writer else ""
        return place == "own" or (place == "separate" and self.checks_separate_chain_store)

    def unchecked_chain_store(self) -> bool:
        separate = any(writer.chain_store == "separate" for writer in self._writers.values())
        return separate and not self.checks_separate_chain_store

    def any_open(self) -> bool:
        return not all(writer.closed for writer in self._writers.values())

    def finish(self) -> None:
        for writer_id, writer in self._writers.items():
            self._judge(writer_id, writer)
        for links in self._links:
            for chain, claims in links.claims.items():
                self._judge_claims(chain, claims)

    def _judge(self, writer_id: str, writer: _Writer) -> None:
        name = f"writer {writer_id} of {writer.agent_id}"
        cut = [
            (mark.batch, origin)
            for mark, origin in writer.awaited.values()
            if not self._has_expired(mark) and not (writer.goes_on and mark.batch > writer.last)
        ]
        if cut and max(cut)[0] > writer.last:
            number, origin = max(cut)
            held = (
                f"stops at batch {writer.last}" if writer.last >= 0 else "has none of its batches"
            )
            message = f"{name} reached batch {number} by {origin}, but the store {held}"
            self._findings.add("rolled_back", message)
            return
        for number, origin in cut:
            self._findings.add(
                "missing_batch", f"batch {number} of {name}, in {origin}, cannot be found"
            )
        if self.is_live(writer_id) or writer.damaged or self._is_outside_period(writer):
            return
        if not (writer.closed or writer.goes_on):
            stored = (
                f"its last batch is {writer.last}" if writer.last >= 0 else "it has no batch here"
            )
            message = f"{name} is still open or never closed, so its end is unproven; {stored}"
            self._findings.add("writer_not_closed", message)
        if self.has_links(writer_id) and writer.claim is None:
            self._findings.add("missing_link", f"{name} has no claim in the chain store")
        if self.has_links(writer_id) and writer.closed and writer.closing_head is None:
            self._findings.add("missing_link", f"{name} has no closing head in the chain store")

    def _is_outside_period(self, writer: _Writer) -> bool:
        if writer.last >= 0:
            return False
        end = self._selection.end
        began_later = bool(end and writer.claim and writer.claim.time > end)
        return began_later or bool(writer.closing_head and self._has_expired(writer.closing_head))

    def _judge_claims(self, chain: str, claims: dict[int, Claim | None]) -> None:
        """A hole is a removed writer, unless a writer that is here lacks only its claim."""
        unclaimed = {
            writer_id
            for writer_id, writer in self._writers.items()
            if writer.claim is None and chain.startswith(chains_prefix(writer.agent_id))
        }
        spare, expected = len(unclaimed), 0
        for number, claim in sorted(claims.items()):
            named = claim.previous_writer if claim else None
            before = claims.get(number - 1)
            if number > expected:
                spare -= number - expected
                explained = spare >= 0 and (named is None or named in unclaimed)
                message = f"number {expected} of {chain} is missing" + (
                    f" (writer {named})" if named else ""
                )
                self._findings.add("missing_link" if explained else "missing_writer", message)
            elif before and named not in (None, before.writer):
                self._findings.add(
                    "broken_link", f"link {number} of {chain} follows another writer"
                )
            expected = number + 1
