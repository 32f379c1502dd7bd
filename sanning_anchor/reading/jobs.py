"""Cuts the reading of a trail into tasks that can run on their own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor.checks.part import Part
from sanning_anchor.formats.label import is_format_2, reach_of
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection
from sanning_anchor.reading.sources import Address, Source

_LARGE_BYTES = 2 * 2**20
_WORK_FOR_EACH_LEAD_IN = 4


class Job(NamedTuple):
    """One part to read."""

    address: Address
    purpose: Literal["check", "follow", "lead_in"] = "check"
    """`check` its records; only `follow` its checkpoint; or decode it as the `lead_in` of a later
    batch whose contents continue from it."""
    reach: int = 0
    """How many earlier batches of its writer its contents may continue from."""

    @classmethod
    def checking(cls, address: Address, stands_alone: bool = False) -> "Job":
        if stands_alone or not isinstance(address, BatchRef):
            return cls(address)
        return cls(
            address, "check", address.number if address.label is None else reach_of(address.label)
        )


class Tasks:
    """Takes jobs in writing order. Each task starts with the lead-in that it needs."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs = iter(jobs)
        self._earlier: list[BatchRef] = []
        """The batches of the current writer that came before."""
        self.taken = 0

    def take(self, size: int) -> list[Job]:
        """The next task, of `size` jobs, or more where a long lead-in would be wasted on so few."""
        task: list[Job] = []
        lead_in: list[Job] = []
        work, start, first = 0, 0, len(self._earlier)
        for job in self._jobs:
            self.taken += 1
            ref = job.address
            if isinstance(ref, BatchRef):
                earlier = self._earlier
                if earlier and earlier[-1].writer != ref.writer:
                    task[start:start], lead_in = lead_in[::-1], []
                    earlier.clear()
                    start, first = len(task), 0
                if job.purpose != "check" and len(task) == start:
                    first = len(earlier) + 1
                while job.reach and first and earlier[first - 1].number >= ref.number - job.reach:
                    first -= 1
                    lead_in.append(Job(earlier[first], "lead_in"))
                if ref.label is None or is_format_2(ref.label):
                    earlier.append(ref)
            if job.purpose != "lead_in":
                task.append(job)
                work += 1
            if work >= max(size, _WORK_FOR_EACH_LEAD_IN * len(lead_in)):
                break
        task[start:start] = lead_in[::-1]
        return task


def read_parts(
    source: Source, jobs: Iterable[Job], depth: Depth, period: Selection
) -> Iterator[tuple[Job, Part]]:
    """Reads each job's part to `depth`, or only its index if it is to be followed.

    A retention rule may have expired or archived a batch from before the period. It is read if it
    can be, and otherwise passed over as if it were not listed.
    """

    def read(job: Job) -> tuple[Job, Part] | None:
        address, wanted = job.address, Depth.INDEX if job.purpose == "follow" else depth
        if not (isinstance(address, BatchRef) and "" < address.end < (period.start or "")):
            return job, source.read(address, wanted)
        part = source.read(address._replace(problem=None), wanted)
        return (job, replace(part, ref=address)) if part.batch else None

    return filter(None, prefetch(read, jobs, _is_large))


def _is_large(read: tuple[Job, Part] | None) -> bool:
    entries = read[1].entries if read else ()
    return sum(len(entry.content or b"") for entry in entries) > _LARGE_BYTES
