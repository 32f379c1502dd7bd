"""Step 8: a record that follows another commits to that very record."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sanning_anchor.checks.findings import Findings
from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import UsageError
from sanning_anchor.formats.reference import Reference


class Follower(NamedTuple):
    """A record, and the earlier one that it says it follows."""

    event_id: str
    run_id: str | None
    follows: Reference


class Resume(NamedTuple):
    """A record of a run that goes on from a pause. Both runs sign the pause's ids."""

    event_id: str
    run_id: str
    pause_ids: list[str]


def unmatched_resumes(
    resumes: Iterable[Resume], pauses: Mapping[str, set[str]]
) -> dict[str, Resume | None]:
    """For each resumed run: None if another run has its pause, else its first such record.

    `pauses` has the runs that stopped at each pause, by the pause's id.
    """
    by_run: dict[str, Resume | None] = {}
    for resume in resumes:
        if any(pauses.get(each, set()) - {resume.run_id} for each in resume.pause_ids):
            by_run[resume.run_id] = None
        else:
            by_run.setdefault(resume.run_id, resume)
    return by_run


def follower_of(checked: CheckedRecord, findings: Findings) -> Follower | None:
    event_id = checked.envelope.event_id
    try:
        return Follower(event_id, checked.run_id, Reference.parse(checked.record.context.follows))
    except UsageError as error:
        findings.add("damaged", f"what event {event_id} follows: {error}", checked.run_id, event_id)
        return None


def check_references(
    followers: Iterable[Follower], hashes: Mapping[str, str], findings: Findings
) -> list[Follower]:
    """Returns the followers whose other end is not in the trail.

    `hashes` has the hash, or its start, of each record that was found, by event id.
    """
    outside = []
    for follower in followers:
        event_id, run_id, target = follower
        if target.event_id not in hashes:
            outside.append(follower)
        elif not target.payload_hash.startswith(hashes[target.event_id]):
            message = (
                f"it follows event {target.event_id} of run {target.run_id}, "
                "which is not the record that it committed to"
            )
            findings.add("broken_link", message, run_id, event_id)
    return outside
