"""`check`: finds the records that commit to a file."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Unpack

from sanning_anchor._support.user_input import local_path
from sanning_anchor.checks.findings import BEST_FIRST, Verdict, worst
from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import NoMatchError, UsageError
from sanning_anchor.storage.opening import StoreLike
from sanning_anchor.verifier.examination import examine
from sanning_anchor.verifier.filters import EVERYTHING, Filters
from sanning_anchor.verifier.request import Keys, Options, Request
from sanning_anchor.verifier.verification import Verification


@dataclass(frozen=True)
class Commitment:
    """A record that commits to a file's hash."""

    verdict: Verdict
    event_id: str
    event_type: str
    time: str
    agent_id: str
    environment: str
    run_id: str | None
    case_id: str | None
    tool: str | None
    name: str | None


@dataclass(frozen=True)
class CheckedFile:
    path: str
    sha256: str
    steps: list[Commitment]

    @property
    def verdict(self) -> Verdict:
        """That of its best step, and `failed` with none."""
        return min((step.verdict for step in self.steps), key=BEST_FIRST.index, default="failed")


@dataclass(frozen=True)
class FileCheck:
    files: list[CheckedFile]
    verification: Verification
    """Of the runs concerned."""

    @property
    def verdict(self) -> Verdict:
        return worst(file.verdict for file in self.files)

    def as_json(self) -> dict[str, Any]:
        files = [
            {**vars(file), "verdict": file.verdict, "steps": [vars(step) for step in file.steps]}
            for file in self.files
        ]
        return {**self.verification.as_json(), "verdict": self.verdict, "files": files}


def _hash_file(path: str | os.PathLike[str]) -> str:
    try:
        with local_path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _commitment(parsed: CheckedRecord, verification: Verification) -> Commitment:
    record, envelope = parsed.record, parsed.envelope
    return Commitment(
        verdict=worst((verification.verdict_of(parsed.run_id), parsed.verdict)),
        event_id=envelope.event_id,
        event_type=record.event_type,
        time=envelope.signed_at,
        agent_id=record.subject.agent_id,
        environment=envelope.environment,
        run_id=parsed.run_id,
        case_id=record.context.case_id,
        tool=record.text("gen_ai", "tool", "name") or record.text("run", "name"),
        name=record.text("artifact", "name"),
    )


def check(
    trail: StoreLike,
    files: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    keys: Keys = (),
    filters: Filters = EVERYTHING,
    **options: Unpack[Options],
) -> FileCheck:
    """Finds the steps that commit to each file, by its bytes alone, and verifies their runs."""
    request = Request.to_verify(keys, filters, **options)
    paths = [files] if isinstance(files, str | os.PathLike) else files
    digests = {os.fspath(path): _hash_file(path) for path in paths}
    if not digests:
        raise UsageError("there is no file to check")
    hashes = frozenset(digests.values())
    matches: list[CheckedRecord] = []
    try:
        verification = examine(
            trail,
            replace(request, extent="runs", content_hashes=hashes),
            lambda records: matches.extend(
                each for each in records if each.record.event.content_hash in hashes
            ),
        ).verification
    except NoMatchError:
        verification = Verification([])
    steps: dict[str, list[Commitment]] = {digest: [] for digest in hashes}
    for parsed in sorted(matches, key=lambda each: each.envelope.signed_at):
        steps[parsed.record.event.content_hash].append(_commitment(parsed, verification))
    checked = [CheckedFile(path, digest, steps[digest]) for path, digest in digests.items()]
    return FileCheck(checked, verification)
