"""Asks the witness for timestamps, no more often than authorities allow."""

import time
from functools import partial

from sanning_anchor._support.redaction import describe
from sanning_anchor.errors import WitnessError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.links import Timestamp
from sanning_anchor.recorder.settings import Settings
from sanning_anchor.recorder.threads import Countdown
from sanning_anchor.recorder.warning import Warnings
from sanning_anchor.recorder.writer import Writer

_PATIENCE_SECONDS = 5.0
_MAX_DOUBLINGS = 4


class Timestamps:
    """One request in each `witness_interval`, which doubles after each failure in a row."""

    def __init__(self, settings: Settings, warnings: Warnings) -> None:
        self._settings = settings
        self._warnings = warnings
        self._last_asked: float | None = None
        self._failures = 0

    def is_due(self, writer: Writer) -> bool:
        """False near the end of a lease, as the closing head will ask in any case."""
        now, interval = time.monotonic(), self._settings.witness_interval
        self._last_asked = self._last_asked or now
        has_waited = now - self._last_asked >= interval * 2 ** min(self._failures, _MAX_DOUBLINGS)
        return has_waited and writer.covers(time.time() + interval)

    def fetch(self, batch: Batch) -> Timestamp | None:
        """A timestamp of the batch's checkpoint. None if there is no witness, or it fails."""
        witness = self._settings.witness
        if witness is None:
            return None
        patience = Countdown(min(_PATIENCE_SECONDS, self._settings.timeout / 4))
        try:
            token = patience.call(partial(witness.timestamp, batch.signed.body))
            if not isinstance(token, bytes):
                raise WitnessError("timestamp() must give bytes")
        except BaseException as error:
            self._failures += 1
            self._warnings.warn(
                f"a head has no timestamp, as the witness failed: {describe(error)}"
            )
            return None
        finally:
            self._last_asked = time.monotonic()
        self._failures = 0
        return Timestamp(witness.kind, token)
