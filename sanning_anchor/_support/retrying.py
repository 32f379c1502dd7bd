"""Which failures are worth another try, and how soon."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from sanning_anchor._support.redaction import describe
from sanning_anchor.errors import (
    AnchorError,
    PlaneUnavailableError,
    SignerError,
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


class Dependency:
    """A store, signer or plane: retries calls to it, and remembers why the last one failed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: str | None = None

    def explain(self, error: BaseException) -> str:
        """A message for `error`. It blames the signer if that failed during the call."""
        name = "signer" if isinstance(error, SignerError) else self.name
        return f"the {name} failed: {describe(error)}"

    def note_failure(self, error: BaseException) -> None:
        self.error = self.explain(error)

    def call(self, action: Callable[[], T], wanted: Callable[[], bool]) -> T:
        """Tries until it works, the refusal is a lasting one, or the result is no longer wanted."""
        failures = 0
        while True:
            try:
                result = action()
            except BaseException as error:
                self.note_failure(error)
                if not isinstance(error, Exception) or is_lasting(error) or not wanted():
                    raise
                pause(failures)
                failures += 1
                if not wanted():
                    raise
            else:
                self.error = None
                return result


def until(deadline: float) -> Callable[[], bool]:
    return lambda: time.monotonic() < deadline


def remaining(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
