"""Makes text fit to show: no secret from a URL, and no control character."""

import re
from contextlib import suppress

from sanning_anchor.errors import AnchorError

MASK = "***"

# A typed password may hold "/", "#" or "@" unescaped, so the user part runs to the last "@".
_USER = re.compile(r"(?<=://)(?:[^\s/@:]*:(?!\d+[/?])\S*|[^\s/?#]*)@")
_URL = re.compile(r"(?:(?<=://)|(?<=pkcs11:))[^\s'\"<>]*")
_PARAMETER = re.compile(r"(?<=[?&;#])([^=&;#?]+)=[^&;#]*")
_HARMLESS_PARAMETERS = frozenset(
    ("api-version", "sslmode", "host", "port", "dbname", "schema", "region", "object")
)
_LIKE_A_KEY = re.compile(r"PRIVATEKEY|[0-9a-fA-F]{48}|^[\w+/-]{43}=$|MC4CAQAw")


def looks_like_a_key(text: str) -> bool:
    """People paste a private key itself where its path or variable belongs."""
    return _LIKE_A_KEY.search(re.sub(r"[\s:\"']", "", text)) is not None


def _mask_parameter(match: re.Match[str]) -> str:
    return match[0] if match[1] in _HARMLESS_PARAMETERS else f"{match[1]}={MASK}"


def redact(text: str) -> str:
    """`text` with the credentials and query values of every URL in it masked."""
    text = _USER.sub(f"{MASK}@", text)
    return _URL.sub(lambda url: _PARAMETER.sub(_mask_parameter, url[0]), text)


def describe(error: BaseException) -> str:
    """One line on any error, ours or a plugin's."""
    text = ""
    # A plugin's error may not even print.
    with suppress(Exception):
        text = " ".join(str(error).split())
    if not isinstance(error, AnchorError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return redact(text)


def printable(text: str) -> str:
    """Recorded text on one line, with nothing that a terminal or a reader's eye would obey."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
