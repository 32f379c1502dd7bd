"""An anchorer's arguments, read from environment variables."""

import os
from collections.abc import Iterable
from typing import Any

from sanning_anchor.errors import ConfigurationError
from sanning_anchor.recorder.settings import DURATIONS, SWITCHES

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_REQUIRED = ("environment", "signer", "subject")


def variable_of(setting: str) -> str:
    return "SANNING_" + ("agent_id" if setting == "subject" else setting).upper()


def read_settings(names: Iterable[str]) -> dict[str, Any]:
    """The value of each setting whose variable is set and not empty."""
    settings = {}
    for name in names:
        text = os.environ.get(variable_of(name), "").strip()
        # Docker's env files keep the quotes that a shell would remove.
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1].strip()
        if text:
            settings[name] = _parse(name, text)
        elif name in _REQUIRED:
            raise ConfigurationError(f"{variable_of(name)} is not set, or is empty")
    return settings


def _parse(name: str, text: str) -> object:
    """Text that does not parse is passed on, for the anchorer to refuse."""
    if name == "subject":
        return {"type": "agent", "agent_id": text}
    if name == "environment":
        return text.lower()
    if name in SWITCHES and text.lower() in _TRUE + _FALSE:
        return text.lower() in _TRUE
    if name in DURATIONS:
        try:
            return float(text.removesuffix("s"))
        except ValueError:
            return text
    return text
