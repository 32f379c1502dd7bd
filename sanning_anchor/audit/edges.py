"""Reads checkpoints alone, to learn what lies beyond the edges of a period."""

from collections.abc import Iterable, Iterator

from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.inspection import Sealed, check_checkpoint, check_filing
from sanning_anchor.audit.part import read_parts
from sanning_anchor.audit.sources import StoreSource
from sanning_anchor.audit.trust import Trust
from sanning_anchor.audit.writers import Writers
from sanning_anchor.formats.batch import Batch
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection


def read_checkpoints(
    source: StoreSource, refs: Iterable[BatchRef], trust: Trust, findings: Findings
) -> Iterator[tuple[Sealed, Batch]]:
    """Those that are soundly signed, each with its batch, which has no entries."""
    for ref, part in read_parts(source, refs, Depth.INDEX):
        for problem in part.problems:
            findings.add("damaged", f"{part.name}: {problem}")
        batch = part.batch
        if batch and (said := check_checkpoint(batch.signed, part.name, trust, findings, batch)):
            check_filing(ref, batch, findings)
            yield Sealed(said.writer, said.batch, said, batch.mark), batch


def lacks_only_earlier(source: StoreSource, trust: Trust, start: str, writer: str | None) -> bool:
    """Whether a writer has batches before `start`, and all its later ones follow on from them."""
    period, findings = Selection(start=start), Findings()
    writers = Writers(period, findings)
    refs = [ref for ref in source.logs.find(period) if ref.writer == writer]
    refs.sort(key=lambda ref: ref.number)
    for sealed, _ in read_checkpoints(source, refs, trust, findings):
        writers.add(sealed)
    return bool(refs) and writers.starts_earlier(writer) and not findings.sorted()
