"""Loads the installed packages that record other frameworks."""

from functools import cache
from importlib.metadata import entry_points

from sanning_anchor._support.redaction import describe
from sanning_anchor.errors import ConfigurationError

_INSTALLED = entry_points(group="sanning_anchor.frameworks")
"""Found at import, as a handler may be made on an event loop that must not read files."""


@cache
def attach_frameworks() -> None:
    """Each entry point is a module that attaches itself to its framework when it is imported.

    Raises `ConfigurationError` if one cannot be loaded, as its runs would go unrecorded.
    """
    for entry_point in _INSTALLED:
        try:
            entry_point.load()
        except Exception as error:
            raise ConfigurationError(
                f"the package {entry_point.value} cannot be loaded: {describe(error)}"
            ) from error
