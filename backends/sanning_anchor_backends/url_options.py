"""The `?option=value` of a URL."""

from collections.abc import Collection
from urllib.parse import parse_qsl, unquote

from sanning_anchor import ConfigurationError


def url_options(query: str, known: Collection[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in known:
            raise ConfigurationError(f"unknown URL option {name!r}; known are: {', '.join(known)}")
        if name in options or not value.strip():
            raise ConfigurationError(f"the URL option {name!r} needs exactly one value")
        options[name] = value.strip()
    return options


def key_and_option(url: str, option: str) -> tuple[str, str | None]:
    """The key that a key service's URL names, and the one option that it may have."""
    key, _, query = url.partition(":")[2].partition("?")
    return unquote(key).strip("/ "), url_options(query, [option]).get(option)
