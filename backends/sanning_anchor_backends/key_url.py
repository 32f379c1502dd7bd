"""`scheme://key?option=value`, for the two cloud key services."""

from urllib.parse import parse_qsl, unquote

from sanning_anchor import ConfigurationError


def key_and_option(url: str, option: str) -> tuple[str, str | None]:
    """The key's name, and the value of the one option that its URL may have."""
    key, _, query = url.partition(":")[2].partition("?")
    given = parse_qsl(query, keep_blank_values=True)
    if unknown := [name for name, _ in given if name != option]:
        raise ConfigurationError(f"unknown URL option {unknown[0]!r}; the only one is {option!r}")
    if given and (len(given) > 1 or not given[0][1].strip()):
        raise ConfigurationError(f"the URL option {option!r} needs exactly one value")
    return unquote(key).strip("/ "), given[0][1].strip() if given else None
