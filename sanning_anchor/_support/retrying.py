"""Which failures are worth another try, and how soon."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from sanning_anchor.errors import (
    AnchorError,
    PlaneUnavailableError,
    SignerUnavailableError,
    StoreUnavailableError,
)

T = TypeVar("T")

_PASSING = (StoreUnavailableError, SignerUnavailableError, PlaneUnavailableError)
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
# Not the module's generator, which belongs to the agent and may be seeded.
_jitter = random.SystemRandom()


def is_lasting(error: BaseException) -> bool:
    """Whether a retry is pointless. An exception that is not one of ours is retried."""
    return isinstance(error, AnchorError) and not isinstance(error, _PASSING)


def pause(failures: int) -> None:
    """Sleeps before a retry, for longer after each failure."""
    longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures, 16), _LONGEST_PAUSE_SECONDS)
    time.sleep(_jitter.uniform(longest / 2, longest))


def retried_while(
    action: Callable[[], T],
    wanted: Callable[[], bool],
    note_failure: Callable[[BaseException], object] = lambda error: None,
) -> T:
    """Tries until it works, the refusal is a lasting one, or the result is no longer wanted."""
    failures = 0
    while True:
        try:
            return action()
        except BaseException as error:
            note_failure(error)
            if not isinstance(error, Exception) or is_lasting(error) or not wanted():
                raise
            pause(failures)
            failures += 1
            if not wanted():
                raise


def retried(action: Callable[[], T], seconds: float) -> T:
    """Tries until it works, the refusal is a lasting one, or `seconds` have passed."""
    deadline = time.monotonic() + seconds
    return retried_while(action, lambda: time.monotonic() < deadline)
