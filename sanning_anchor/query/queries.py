"""`runs` and `show`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import DamagedError, NoMatchError
from sanning_anchor.plugins.protocols import Depth
from sanning_anchor.query.summary import RunSummary
from sanning_anchor.query.tree import Gathering, RunTree
from sanning_anchor.storage.opening import StoreLike
from sanning_anchor.verifier.examination import examine
from sanning_anchor.verifier.filters import EVERYTHING, Filters
from sanning_anchor.verifier.request import Keys, Options, Request
from sanning_anchor.verifier.verification import Verification


@dataclass(frozen=True)
class _Answer:
    problems: list[str]
    """What could not be read on the way, and so may hide something."""
    verification: Verification | None
    """None unless keys were given: then nothing here has been verified."""

    def as_json(self) -> dict[str, Any]:
        checked = self.verification
        return {
            "verified": checked is not None and checked.verdict == "verified",
            "verification": checked and checked.as_json(),
            "problems": self.problems,
        }


@dataclass(frozen=True)
class RunList(_Answer):
    runs: list[RunSummary]

    def as_json(self) -> dict[str, Any]:
        return {**super().as_json(), "runs": [run.as_json() for run in self.runs]}


@dataclass(frozen=True)
class ShownRun(_Answer):
    run: RunTree

    def as_json(self) -> dict[str, Any]:
        return {**super().as_json(), "run": self.run.as_json()}


def _standing(
    request: Request, verification: Verification
) -> tuple[list[str], Verification | None]:
    problems = [each.message for each in verification.findings if each.kind == "damaged"]
    return problems, verification if request.trust.keys else None


def _summaries(records: Iterator[CheckedRecord]) -> list[RunSummary]:
    found: dict[str, RunSummary] = {}
    for checked in records:
        if checked.run_id is not None:
            found.setdefault(checked.run_id, RunSummary(checked.run_id)).add(checked)
    return list(found.values())


def runs(
    trail: StoreLike, filters: Filters = EVERYTHING, *, keys: Keys = (), **options: Unpack[Options]
) -> RunList:
    """The runs that match, oldest first. With `keys` they are verified too."""
    request = Request.to_read(keys, filters, **options)
    if not request.trust.keys:
        request = replace(request, depth=Depth.RECORDS)
    found: dict[str, RunSummary] = {}

    def take(summaries: list[RunSummary]) -> None:
        for run in summaries:
            if (known := found.setdefault(run.run_id, run)) is not run:
                known.merge(run)

    try:
        examined = examine(trail, request, _summaries, take)
    except NoMatchError:
        if request.trust.keys:
            raise
        return RunList([], None, [])
    for loss in examined.losses:
        if loss.run_id is not None:
            _, agent_id, environment = loss.reported_by.author
            found.setdefault(
                loss.run_id,
                RunSummary(loss.run_id, agent_id, environment, loss.case_id, start=loss.span[1]),
            )
    ordered = sorted(found.values(), key=lambda run: (run.start, run.run_id))
    return RunList(*_standing(request, examined.verification), ordered)


def show(trail: StoreLike, run: str, *, keys: Keys = (), **options: Unpack[Options]) -> ShownRun:
    """One run as a tree, by its id or a prefix of it. With `keys` it is verified too."""
    request, gathering = Request.to_read(keys, Filters(run=run), **options), Gathering()
    try:
        examined = examine(trail, request, lambda records: list(map(gathering.add, records)))
    except NoMatchError:
        raise NoMatchError(f"no run starts with {request.filters.run}") from None
    for loss in examined.losses:
        gathering.by_run.setdefault(loss.run_id or "", [])
    problems, verification = _standing(request, examined.verification)
    if not gathering.by_run:
        raise DamagedError(
            f"no run starts with {request.filters.run}, but "
            f"{examined.verification.findings[0].message}"
        )
    return ShownRun(problems, verification, gathering.trees()[0])
