"""`runs` and `show`."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sanning_anchor.audit.audit import Audit
from sanning_anchor.audit.filters import EVERYTHING, Filters
from sanning_anchor.audit.search import Found, search
from sanning_anchor.audit.sources import Opened, open_trail
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.summary import RunSummary
from sanning_anchor.audit.tree import RunTree, load_trees
from sanning_anchor.audit.trust import KeyLike, Trust
from sanning_anchor.audit.verification import Verification
from sanning_anchor.storage.opening import Progress, StoreLike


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


def _verify(opened: Opened, found: Found, trust: Trust, spread: Spread) -> Verification | None:
    if not (trust.keys and (found.runs or found.problems)):
        return None
    with closing(Audit(opened, trust, found.selection, spread)) as audit:
        return audit.chosen_runs(found, needs_checkpoints=not found.selection.runs)


def runs(
    trail: StoreLike,
    filters: Filters = EVERYTHING,
    *,
    keys: KeyLike | Iterable[KeyLike] = (),
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RunList:
    """The runs that match, oldest first. With `keys` they are verified too."""
    trust, filters = Trust(keys), filters.cleaned()
    with open_trail(trail) as opened:
        spread = opened.spread(Spread(jobs, None, progress))
        found = search(opened.source, filters, spread, keeps_loose=False)
        return RunList(
            found.problems, _verify(opened, found, trust, spread), list(found.runs.values())
        )


def show(trail: StoreLike, run: str, *, keys: KeyLike | Iterable[KeyLike] = ()) -> ShownRun:
    """One run as a tree, by its id or a prefix of it. With `keys` it is verified too."""
    trust, filters = Trust(keys), Filters(run=run).cleaned()
    with open_trail(trail) as opened:
        spread = opened.spread(Spread())
        found = search(opened.source, filters, spread)
        if not found.runs:
            raise found.nothing(f"no run starts with {filters.run}")
        (tree,), _ = load_trees(opened.source, found)
        return ShownRun(found.problems, _verify(opened, found, trust, spread), tree)
