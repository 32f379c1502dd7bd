"""`verify` and `check`."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from sanning_anchor._support.user_input import local_path, read_bytes
from sanning_anchor.audit.audit import Audit
from sanning_anchor.audit.filters import EVERYTHING, Filters
from sanning_anchor.audit.findings import BEST_FIRST, Finding, Verdict, worst
from sanning_anchor.audit.heads import HeadsLike
from sanning_anchor.audit.part import Parsed
from sanning_anchor.audit.search import search
from sanning_anchor.audit.sources import open_trail
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.trust import KeyLike, Trust
from sanning_anchor.audit.verification import Verification
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import ChainStore
from sanning_anchor.storage.opening import Progress, StoreLike


def _unopenable(error: DamagedError) -> Verification:
    return Verification([Finding("damaged", f"the pack is refused: {error}")])


def verify(
    trail: StoreLike,
    keys: KeyLike | Iterable[KeyLike] = (),
    filters: Filters = EVERYTHING,
    *,
    expect: HeadsLike | None = None,
    chain_store: loading.Location | ChainStore | None = None,
    witness_root: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Checks a store or a pack, offline. Raises `UsageError` if there is nothing to check.

    `keys` are the public keys to trust. `expect` is what `heads` gave, or a file of it.
    """
    trust, filters = Trust(keys), filters.cleaned()
    selection = filters.selection()
    roots = None if witness_root is None else read_bytes(witness_root, "the witness's root")
    with ExitStack() as stack:
        try:
            opened = stack.enter_context(open_trail(trail))
        except DamagedError as error:
            return _unopenable(error)
        chains = stack.enter_context(loading.chain_store_at(chain_store))
        if chains is not None and not opened.store:
            raise UsageError("that is a pack, and a chain store vouches only for a store")
        if chains is not None and not any(chains.links()):
            raise UsageError("the chain store holds no links: it is the wrong one, or was emptied")
        spread = opened.spread(Spread(jobs, executor, progress))
        audit = stack.enter_context(closing(Audit(opened, trust, selection, spread, chains, roots)))
        if opened.store and not filters.picks_runs:
            return audit.whole_store(expect)
        if expect is not None:
            raise UsageError("expected heads are of a whole store, not of a pack or of chosen runs")
        found = None if filters == EVERYTHING else search(opened.source, filters, spread)
        return audit.chosen_runs(found, needs_checkpoints=filters.run is None)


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


def _commitment(parsed: Parsed, verification: Verification) -> Commitment:
    record, envelope = parsed.record, parsed.envelope
    return Commitment(
        verdict=verification.verdict_of(parsed.run_id),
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
    keys: KeyLike | Iterable[KeyLike] = (),
    filters: Filters = EVERYTHING,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> FileCheck:
    """Finds the steps that commit to each file, by its bytes alone, and verifies their runs."""
    trust, filters = Trust(keys), filters.cleaned()
    paths = [files] if isinstance(files, str | os.PathLike) else files
    digests = {os.fspath(path): _hash_file(path) for path in paths}
    if not digests:
        raise UsageError("there is no file to check")
    hashes = frozenset(digests.values())
    matches: list[Parsed] = []
    verification = Verification([], trusted_keys=trust.keys)
    try:
        with open_trail(trail) as opened:
            spread = opened.spread(Spread(jobs, None, progress))
            found = search(opened.source, filters, spread, hashes=hashes)
            if found.runs or found.loose or found.problems:
                with closing(Audit(opened, trust, filters.selection(), spread)) as audit:
                    verification = audit.chosen_runs(found, needs_checkpoints=False, hashes=hashes)
                    matches = audit.matches
    except DamagedError as error:
        verification = _unopenable(error)
    steps: dict[str, list[Commitment]] = {digest: [] for digest in hashes}
    for parsed in sorted(matches, key=lambda each: each.envelope.signed_at):
        steps[parsed.record.event.content_hash].append(_commitment(parsed, verification))
    checked = [CheckedFile(path, digest, steps[digest]) for path, digest in digests.items()]
    return FileCheck(checked, verification)
