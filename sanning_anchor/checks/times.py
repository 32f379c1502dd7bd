"""Refuses a time that has the right shape and does not exist, so that later steps can use any."""

import msgspec

from sanning_anchor.formats.times import parse_time

_TIMES = ("time", "horizon", "start", "end", "interval_start", "interval_end")
_HOLDERS = ("lease", "previous", "checkpoint")


def require_real_times(statement: msgspec.Struct) -> None:
    """Raises `DamagedError` if a checkpoint or link holds a time such as one in month 13."""
    for name in _TIMES:
        if time := getattr(statement, name, None):
            parse_time(time)
    for name in _HOLDERS:
        if holder := getattr(statement, name, None):
            require_real_times(holder)
