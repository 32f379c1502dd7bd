"""Stops a handler's runs once a record is lost."""

from sanning_anchor.errors import IncompleteTrailError
from sanning_anchor.langchain.promoted import Fields
from sanning_anchor.langchain.runs import Runs
from sanning_anchor.recorder.outcome import Outcome


class Guard:
    """Raises at every start once stopped, since LangChain's retries swallow a single error.

    Of the ends it raises only at a root's: a tool that worked must not look failed and run again.
    """

    def __init__(self) -> None:
        self.error: IncompleteTrailError | None = None

    def admit(self, runs: Runs, event: str, given: Fields) -> "Attempt | None":
        """None for the end of a step that was never allowed to start."""
        run_id = given.get("run_id")
        step = runs.steps.get(run_id)
        starts = event.endswith("_start")
        if starts:
            self.raise_if_stopped()
        elif self.error and step is None:
            return None
        ends_root = step is not None and step.is_root and event.endswith("_end")
        return Attempt(self, runs, run_id if starts else None, starts or ends_root)

    def note(self, outcomes: list[Outcome]) -> None:
        gaps = [outcome for outcome in outcomes if outcome.is_gap]
        if gaps and self.error is None:
            self.error = IncompleteTrailError(
                f"{gaps[0].event_type} is not in the trail, so no further step may start: "
                f"{gaps[0].error}. This handler stays stopped; construct a new handler to go on",
                gaps,
            )

    def raise_if_stopped(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)


class Attempt:
    """One callback, from its admission to when its records are settled."""

    def __init__(self, guard: Guard, runs: Runs, starting: object, may_raise: bool) -> None:
        self._guard = guard
        self._runs = runs
        self._starting = starting
        self._may_raise = may_raise
        self._outcomes: list[Outcome] = []

    def to_await(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Once stopped, steps that were running are still recorded, but only `close` waits."""
        self._outcomes = outcomes
        return [] if self._guard.error else outcomes

    def conclude(self) -> None:
        self._guard.note(self._outcomes)
        if self._guard.error and self._may_raise:
            self._runs.abandon(self._starting, self._guard.error)
            self._guard.raise_if_stopped()
