"""The recorded step that the calling code is inside of. `anchor()` refers to it."""

from collections.abc import Callable
from typing import NamedTuple


class CurrentStep(NamedTuple):
    case_id: str | None
    actor: str | None
    reference: str | None
    """Names the step's start record. None if that record was never built."""


finders: list[Callable[[], CurrentStep | None]] = []
"""Whatever records steps adds a function here, so the recorder needs to import none of them."""


def current_step() -> CurrentStep | None:
    return next(filter(None, (find() for find in finders)), None)
