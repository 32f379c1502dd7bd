"""Reads what LangChain or LangGraph knows when it calls back, but does not pass on."""

import sys
from types import FrameType
from typing import Any

_MAX_FRAMES = 16


def callers_variable(module: str, name: str) -> Any:
    """A local variable of the nearest caller in `module` that has it, or None. Changes nothing."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == module and name in frame.f_locals:
            return frame.f_locals[name]
        frame = frame.f_back
    return None
