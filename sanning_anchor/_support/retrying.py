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
    """A plugin's own exception says nothing either way, so it gets the benefit of the doubt."""
    return isinstance(error, AnchorError) and not isinstance(error, _PASSING)


def pause(failures: int) -> None:
    longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures, 16), _LONGEST_PAUSE_SECONDS)
    time.sleep(_jitter.uniform(longest / 2, longest))


class Dependency:
    """A store, signer or plane: retries calls to it, and remembers why the last one failed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: str | None = None

    def explain(self, error: BaseException) -> str:
        """Calls to a store or the plane sign things on the way."""
        name = "signer" if isinstance(error, SignerError) else self.name
        return f"the {name} failed: {describe(error)}"

    def call(self, action: Callable[[], T], wanted: Callable[[], bool]) -> T:
        """Tries until it works, the refusal is a lasting one, or the result is no longer wanted."""
        failures = 0
        while True:
            try:
                result = action()
            except Exception as error:
                self.error = self.explain(error)
                if is_lasting(error) or not wanted():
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
