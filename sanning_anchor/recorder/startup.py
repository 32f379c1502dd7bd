"""Tests a store or signer before anything is recorded."""

from collections.abc import Callable

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import Dependency, is_lasting
from sanning_anchor.errors import ConfigurationError
from sanning_anchor.recorder.threads import Countdown


class NotReachedError(ConfigurationError):
    """It did not refuse, but was down or silent for all the time that there was."""


def try_out(role: str, test: Callable[[], object], countdown: Countdown) -> None:
    """Retries `test` until it passes. Raises `ConfigurationError` if it never does."""
    failures: list[Exception] = []
    waiting = True

    def attempt() -> None:
        try:
            test()
        except Exception as error:
            failures[:] = [error]
            raise

    try:
        countdown.call(lambda: Dependency(role).call(attempt, lambda: waiting))
    except Exception as error:
        cause = failures[0] if failures else error
        kind = ConfigurationError if is_lasting(cause) else NotReachedError
        raise kind(f"the {role} cannot be used: {describe(cause)}") from None
    finally:
        waiting = False
