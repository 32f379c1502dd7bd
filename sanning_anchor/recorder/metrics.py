"""Reports the `Health` of every open anchorer as OpenTelemetry metrics."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from sanning_anchor._version import __version__
from sanning_anchor.recorder.health import Health

_INSTRUMENTS: dict[str, tuple[str, str, Callable[[Iterable[float]], float]]] = {
    "ok": ("", "1 while recording works, else 0", min),
    "pending": ("{record}", "Records that are neither settled nor in the spool", sum),
    "oldest_pending_seconds": ("s", "How long the oldest pending record has waited", max),
    "buffered": ("{record}", "Records that only the spool holds", sum),
    "gaps": ("{record}", "Records that were lost", sum),
}
"""The unit and description of each, and how the anchorers of one agent add up."""

sources: dict[Callable[[], Health], str] = {}
"""The function that gives each open anchorer's health, and its agent id."""


def register() -> None:
    """Makes the instruments, once the program has imported OpenTelemetry's metrics API.

    A program that exports metrics has. Others are spared the import.
    """
    if hasattr(api := sys.modules.get("opentelemetry.metrics"), "Observation"):
        _make_instruments(api)


@cache
def _make_instruments(api: Any) -> None:
    meter = api.get_meter("sanning_anchor", __version__)
    for name, (unit, description, _) in _INSTRUMENTS.items():
        make = meter.create_observable_counter if name == "gaps" else meter.create_observable_gauge
        make(f"sanning_anchor.{name}", [partial(_observe, api, name)], unit, description)


def _observe(api: Any, name: str, options: object) -> list[Any]:
    values = defaultdict(list)
    for health, agent_id in sources.copy().items():
        # Adding 0 makes a number of `ok`.
        values[agent_id].append(getattr(health(), name) + 0)
    combine = _INSTRUMENTS[name][2]
    return [api.Observation(combine(each), {"agent_id": agent}) for agent, each in values.items()]
