"""Fail-closed: once a record is lost, no further step starts."""

from collections.abc import Iterable

from sanning_anchor.errors import IncompleteTrailError
from sanning_anchor.recorder.outcome import Outcome


class Guard:
    """Remembers the first loss of a handler, or of one run of a shared handler.

    The same error is raised at every later start, since a framework's retries swallow a single one.
    """

    __slots__ = ("_advice", "error")

    def __init__(self, of_one_run: bool) -> None:
        self.error: IncompleteTrailError | None = None
        self._advice = (
            "This run stays stopped"
            if of_one_run
            else "This handler stays stopped; construct a new handler to go on"
        )

    def note(self, outcomes: Iterable[Outcome]) -> None:
        """Stops, if any of these is a gap."""
        gaps = [outcome for outcome in outcomes if outcome.is_gap]
        if gaps and self.error is None:
            self.error = IncompleteTrailError(
                f"{gaps[0].event_type} is not in the trail, so no further step may start: "
                f"{gaps[0].error}. {self._advice}",
                gaps,
            )

    def raise_if_stopped(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)
