"""Everything that can be checked in a part on its own. This is what workers run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.part import Parsed, Part, Source, Unit, is_selected, read_parts
from sanning_anchor.audit.trails import Trails
from sanning_anchor.audit.trust import Trust, signature_failure
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.canonical import parse_as, sha256
from sanning_anchor.formats.checkpoint import Checkpoint, Mark, Owner
from sanning_anchor.formats.ed25519 import is_signed
from sanning_anchor.formats.links import named_chain
from sanning_anchor.formats.merkle import Tree
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.steps import ARTIFACT
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection, StoredObject


class Sealed(NamedTuple):
    """A batch's place on its writer's chain. With no `checkpoint`, it is there but damaged."""

    writer: str
    number: int
    checkpoint: Checkpoint | None = None
    mark: Mark | None = None
    runs: frozenset[str | None] = frozenset()
    """Those judged in it. None stands for the records outside any run."""


class Chained(NamedTuple):
    """A record on a named chain."""

    chain: str
    previous_hash: str
    payload_hash: str
    event_id: str
    writer: str | None


@dataclass
class Tally:
    records: int = 0
    without_checkpoint: int = 0
    start: str = "~"
    end: str = ""
    signers: set[tuple[str, str, str]] = field(default_factory=set)
    """Each key, agent and environment that occur together."""

    def merge(self, other: "Tally") -> None:
        self.records += other.records
        self.without_checkpoint += other.without_checkpoint
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.signers |= other.signers


@dataclass
class Inspection:
    findings: Findings = field(default_factory=Findings)
    tally: Tally = field(default_factory=Tally)
    event_ids: list[str] = field(default_factory=list)
    lost: dict[str, str | None] = field(default_factory=dict)
    """The run of each lost event that is in scope."""
    excused: set[str] = field(default_factory=set)
    """Events that a checkpoint with no index lists as lost; whose they were is unknown."""
    sealed: list[Sealed] = field(default_factory=list)
    chained: list[Chained] = field(default_factory=list)
    matches: list[Parsed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.trails = Trails(self.findings)


def check_checkpoint(
    signed: Signed, name: str, trust: Trust, findings: Findings, batch: Batch | None = None
) -> Checkpoint | None:
    """The checkpoint, if it is readable and its own key signed it. Its `batch` has it parsed."""
    try:
        checkpoint = (
            batch.checkpoint if batch else parse_as(signed.body, Checkpoint, "the checkpoint")
        )
    except DamagedError as error:
        findings.add("damaged", f"{name}: {error}")
        return None
    key = checkpoint.public_key
    if not signed.is_by(key, "checkpoint"):
        findings.add("bad_signature", f"the checkpoint of {name}: {signature_failure(key)}")
        return None
    if objection := trust.objection(key, checkpoint.interval_end):
        findings.add("untrusted_key", f"writer {checkpoint.writer} is {objection}")
    return checkpoint


def check_filing(ref: BatchRef, batch: Batch, findings: Findings) -> None:
    """Checks what leads a search to this batch against its checkpoint."""
    said = batch.checkpoint
    if sha256(batch.index_bytes) != said.index_hash:
        findings.add("altered", f"{ref.name}: its index does not match its checkpoint")
    if ref[1:5] != (said.writer, said.batch, said.interval_start, said.interval_end):
        findings.add("altered", f"{ref.name}: it is listed as another batch than it is")


def losses(batch: Batch) -> Iterator[tuple[str, Owner]]:
    """The events that a batch reports lost, and whose each was."""
    return zip(batch.checkpoint.lost, batch.index.lost_by, strict=False)


@dataclass(frozen=True)
class Inspector:
    source: Source
    trust: Trust
    selection: Selection
    only: frozenset[str] | None = None
    """The run ids, and the event ids of loose records, that are judged. None for all."""
    hashes: frozenset[str] = frozenset()
    """Records that commit to one of these are handed back."""

    def __call__(self, units: list[Unit]) -> Inspection:
        result = Inspection()
        for unit, part in read_parts(self.source, units, Depth.CONTENTS):
            self._inspect(unit, part, result)
        return result

    def _inspect(self, unit: Unit, part: Part, result: Inspection) -> None:
        findings = result.findings
        checkpoint = part.signed and check_checkpoint(
            part.signed, part.name, self.trust, findings, part.batch
        )
        if checkpoint and self.selection.agent not in (None, checkpoint.agent_id):
            if isinstance(unit, BatchRef) and not part.problems:
                return
            checkpoint = None
        if checkpoint and part.batch:
            self._check_batch(unit, part.batch, result)
        elif checkpoint:
            result.excused.update(checkpoint.lost)

        problems: list[str] = []
        runs = set()
        bare = set(part.batch.index.without_content) if part.batch else None
        for position, parsed in part.readable(problems):
            place = f"{part.name}, record {position}" if part.signed else part.name
            if sha256(parsed.entry.record) != parsed.envelope.payload_hash:
                message = f"{place}: the record does not match its envelope"
                findings.add("altered", message, parsed.run_id, parsed.envelope.event_id)
            if self._is_judged(parsed, part):
                may_be_bare = (
                    parsed.record.event_type == ARTIFACT if bare is None else position in bare
                )
                self._check_entry(parsed, place, checkpoint or None, may_be_bare, result)
                result.tally.without_checkpoint += part.signed is None
                runs.add(parsed.run_id)
        for problem in problems:
            findings.add("damaged", problem)

        # An export's checkpoints only excuse losses; they are no chain.
        if checkpoint and part.signed and not isinstance(unit, StoredObject):
            mark = checkpoint.mark(sha256(part.signed.body))
            result.sealed.append(
                Sealed(checkpoint.writer, checkpoint.batch, checkpoint, mark, frozenset(runs))
            )
        elif isinstance(unit, BatchRef) and unit.writer:
            result.sealed.append(Sealed(unit.writer, unit.number))

    def _is_judged(self, parsed: Parsed, part: Part) -> bool:
        if self.only is not None:
            is_chosen = (parsed.run_id or parsed.envelope.event_id) in self.only
            return is_chosen and parsed.is_in(self.selection)
        if part.batch:
            return True
        time = parsed.envelope.signed_at
        return parsed.is_in(self.selection) and self.selection.overlaps(time, time)

    def _check_batch(self, ref: BatchRef, batch: Batch, result: Inspection) -> None:
        said = batch.checkpoint
        envelopes = [entry.envelope for entry in batch.entries]
        if len(envelopes) != said.leaf_count:
            message = (
                f"it holds {len(envelopes)} records, and its checkpoint says {said.leaf_count}"
            )
            result.findings.add("altered", f"{ref.name}: {message}")
        elif Tree(envelopes).root != said.merkle_root:
            message = "its records were changed or reordered since its checkpoint was signed"
            result.findings.add("altered", f"{ref.name}: {message}")
        check_filing(ref, batch, result.findings)
        for event_id, owner in losses(batch):
            is_chosen = self.only is None or (owner.run_id or event_id) in self.only
            if is_chosen and is_selected(self.selection, said.agent_id, owner.case_id):
                result.lost[event_id] = owner.run_id

    def _check_entry(
        self,
        parsed: Parsed,
        place: str,
        checkpoint: Checkpoint | None,
        may_be_bare: bool,
        result: Inspection,
    ) -> None:
        entry, envelope, message, record, linkage = parsed
        key, time = envelope.public_key.lower(), envelope.signed_at
        signer = key, record.subject.agent_id, envelope.environment

        def find(kind: str, text: str) -> None:
            result.findings.add(kind, text, parsed.run_id, envelope.event_id)

        if not is_signed(bytes.fromhex(key), message, bytes.fromhex(envelope.signature)):
            find("bad_signature", f"{place}: {signature_failure(key)}")
        if objection := self.trust.objection(key, time):
            find("untrusted_key", f"{'the run' if linkage else place} is {objection}")
        if checkpoint and signer != (
            checkpoint.public_key,
            checkpoint.agent_id,
            checkpoint.environment,
        ):
            find("altered", f"{place}: its key, agent or environment is not its checkpoint's")
        if entry.content is None:
            if not may_be_bare:
                find(
                    "missing_content",
                    f"{place}: its content {record.event.content_hash} is missing",
                )
        elif (sha256(entry.content), len(entry.content)) != (
            record.event.content_hash,
            record.event.content_length,
        ):
            find("altered", f"{place}: the content does not match {record.event.content_hash}")

        writer = checkpoint.writer if checkpoint else None
        if linkage:
            try:
                result.trails.add(parsed, writer)
            except DamagedError as error:
                find("damaged", f"{place}: {error}")
        elif record.context.chain_key is not None:
            chain = named_chain(record.subject.agent_id, record.context.chain_key)
            links = record.previous_hash, envelope.payload_hash, envelope.event_id
            result.chained.append(Chained(chain, *links, writer))
        elif record.previous_hash != GENESIS:
            find("broken_link", f"{place}: it is on no chain, yet points at an earlier record")

        tally = result.tally
        tally.records += 1
        tally.start, tally.end = min(tally.start, time), max(tally.end, time)
        tally.signers.add(signer)
        result.event_ids.append(envelope.event_id)
        if record.event.content_hash in self.hashes:
            result.matches.append(parsed.without_content())
