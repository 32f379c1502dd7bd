"""Exceptions that are a framework's control flow, and no failure."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sanning_anchor.capture.fields import Fields, known


class Flow(NamedTuple):
    kind: Literal["paused", "handover", "other"]
    target: str | None = None
    """Whom a hand-over goes to."""
    pause_ids: tuple[str, ...] = ()
    """The framework's own ids of a pause. The run that resumes it signs the same ones."""
    carried: object = None
    """What the exception carries, for the content."""

    def promoted(self) -> Fields:
        return {} if self.kind == "other" else {"flow": known(kind=self.kind, target=self.target)}


PAUSED = Flow("paused")

readers: list[Callable[[BaseException], Flow | None]] = []
"""Each framework adds a function that knows its own exceptions."""


def flow_of(error: BaseException) -> Flow | None:
    return next(filter(None, (read(error) for read in readers)), None)
