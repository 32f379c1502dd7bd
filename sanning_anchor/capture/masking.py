"""Takes credentials out of configuration. Inputs and outputs never come through here."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from sanning_anchor._support.redaction import MASK
from sanning_anchor.capture.walk import TAG

MASKED = {TAG: "masked"}
LABELS = ("env", "header", "uri", "url")
"""Names that, with text under them, are a user's own labels unless they configure a model."""

_WORDS = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"(secrets?|pass(word|wd|phrase)|credentials?|authorization|\b(pwd|bearer|cookies?|jwt)"
    r"|(api|access|private|secret|auth) ?(key|token)s?|connection string)\b"
    r"|\b(auth|authentication|pass|sig|signature|pin|pat)$"
)
_TOKEN_NAME = re.compile(r"(key|token)$")
_HARMLESS_TOKEN_NAME = re.compile(
    r"\b((cache|idempotency|partition|routing|sort|primary|foreign|public|input|output|memory"
    r"|messages|text|content|id) key|(eos|bos|pad|unk|sep|cls|mask|stop|start|end|page) token)$"
)
_SECRET_VALUES_NAME = re.compile(r"\b(headers?|(default|extra) query|query params|env)$")
_ENDPOINT_NAME = re.compile(
    r"^ur[li]$|\b((base|api|server|endpoint) ur[li]|api base|endpoint|proxy)$"
)
_KEY_SHAPE = re.compile(
    r"\b(?:(?:sk|pk|rk|gsk|xai|pplx|hf|ghp|xox[a-z]|sanning)[-_][\w-]{16,}"
    r"|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|Bearer [\w.~+/=-]{8,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_QUOTED_KEY = re.compile(
    r"(?:key|token|secret)(?: \w+)?[:= ] ?['\"]?(?=[\w+/=-]*\d)([\w+/=-]{12,})", re.IGNORECASE
)
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*://)(?:(?P<user>[^/?#]*|[^/?#:]*:(?!\d+[/?#]).*)@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<rest>.*)",
    re.IGNORECASE | re.DOTALL,
)
_PATH_TOKEN = re.compile(r"(?<=/)(?=[^/]*[0-9A-Z])[^/]{16,}|(?<=/)(?:sk|key|token|secret)[-_][^/]+")
_PARAMETER = re.compile(r"(?<=[?&;#])(?:([^=&;#]*)=)?([^&;#]+)")
_SHORTEST_SECRET = 6
_SHORTEST_TELLING = 11
"""Text no longer than this is neither a key nor a URL that holds one."""


class _Role(Enum):
    PLAIN = auto()
    SECRET = auto()
    SECRET_UNLESS_NUMBER = auto()
    SECRET_VALUES = auto()
    ENDPOINT = auto()


# Looking a member up on an enum is slow, and these are on every step's path.
_PLAIN = _Role.PLAIN
_SECRET = (_Role.SECRET, _Role.SECRET_UNLESS_NUMBER)


@lru_cache(maxsize=4096)
def _role(name: object) -> _Role:
    if not isinstance(name, str):
        return _Role.PLAIN
    words = " ".join(_WORDS.findall(name)).lower()
    if _SECRET_VALUES_NAME.search(words):
        return _Role.SECRET_VALUES
    # A repr shows whatever the object holds, in no form that could be trusted to parse.
    if name == "repr" or _SECRET_NAME.search(words):
        return _Role.SECRET
    if _TOKEN_NAME.search(words) and not _HARMLESS_TOKEN_NAME.search(words):
        return _Role.SECRET_UNLESS_NUMBER
    return _Role.ENDPOINT if _ENDPOINT_NAME.search(words) else _Role.PLAIN


def is_secret_name(name: str) -> bool:
    return _role(name) in _SECRET


def _is_schema(value: dict[str, Any]) -> bool:
    """A tool's parameter may be called `token`; it describes a value and holds none."""
    members = value["properties"]
    return type(members) is dict and all(type(each) in (dict, bool) for each in members.values())


class Masking:
    """Works in place on a walked value, and notes in `secrets` what it took out."""

    __slots__ = ("_secrets",)

    def __init__(self, secrets: set[str]) -> None:
        self._secrets = secrets

    def of(self, value: Any, labels: tuple[str, ...] = ()) -> Any:
        kind = type(value)
        if kind is dict:
            return self._dict(value, labels)
        if kind is list:
            for index, item in enumerate(value):
                # A list of pairs stands for a dict, as the `items` of a tagged one do.
                is_pair = type(item) is list and len(item) == 2
                value[index] = self._pair(*item) if is_pair else self.of(item)
        elif kind is str and len(value) > _SHORTEST_TELLING:
            return self._text(value)
        return value

    def _text(self, text: str) -> Any:
        if "://" in text:
            return self._url(text, strict=False)
        return self._hide(text) if _KEY_SHAPE.fullmatch(text) else text

    def _pair(self, name: object, item: Any) -> list[Any]:
        role = _role(name) if type(name) is str else _PLAIN
        return [self.of(name), self._member(role, item)]

    def _dict(self, value: dict[str, Any], labels: tuple[str, ...]) -> dict[str, Any]:
        if "properties" in value and _is_schema(value):
            return value
        for name, item in value.items():
            if (role := _role(name)) is not _PLAIN and not (name in labels and type(item) is str):
                value[name] = self._member(role, item)
            elif type(item) is str:
                if len(item) > _SHORTEST_TELLING:
                    value[name] = self._text(item)
            elif type(item) in (dict, list):
                value[name] = self.of(item)
        return value

    def _member(self, role: _Role, item: Any) -> Any:
        kind = type(item)
        if role is _Role.ENDPOINT and kind is str:
            return self._url(item, strict=True)
        if role in (_Role.PLAIN, _Role.ENDPOINT) or item is None or kind is bool:
            return self.of(item)
        if role is _Role.SECRET_UNLESS_NUMBER and kind in (int, float):
            return item
        if kind is dict and item.get("lc") == 1 and item.get("type") == "secret":
            return item
        if role is _Role.SECRET_VALUES and kind is dict and TAG not in item:
            return {name: self._hide(each) for name, each in item.items()}
        return self._hide(item)

    def _hide(self, value: Any) -> dict[str, str]:
        if type(value) is str:
            self.note(value)
        elif type(value) in (dict, list):
            for item in value.values() if type(value) is dict else value:
                self._hide(item)
        return dict(MASKED)

    def note(self, secret: str) -> str:
        """Remembers a secret, and the credential in one such as `Bearer abc`."""
        for each in (secret, secret.rpartition(" ")[2], secret.partition(":")[2]):
            if _SHORTEST_SECRET <= len(each) <= 4096:
                self._secrets.add(each)
        return MASK

    def _url(self, text: str, strict: bool) -> str:
        """In an endpoint, any query value or odd-looking part of the path may be a token."""

        def parameter(match: re.Match[str]) -> str:
            name = match[1]
            if name == "api-version" or not (strict or is_secret_name(name or "")):
                return match[0]
            return f"{name}={self.note(match[2])}" if name else self.note(match[2])

        url = _URL.fullmatch(text.strip())
        if url is None:
            return text
        user = f"{self.note(url['user'])}@" if url["user"] else ""
        path = (
            _PATH_TOKEN.sub(lambda part: self.note(part[0]), url["path"]) if strict else url["path"]
        )
        return f"{url['scheme']}{user}{url['host']}{path}{_PARAMETER.sub(parameter, url['rest'])}"

    def note_keys_in(self, text: str) -> None:
        for key in (*_KEY_SHAPE.findall(text), *_QUOTED_KEY.findall(text)):
            self.note(key)

    def scrub(self, value: Any) -> Any:
        """A walked value without any of the secrets noted so far, for errors that quote them."""
        if type(value) is str:
            for secret in sorted(self._secrets.copy(), key=len, reverse=True):
                value = value.replace(secret, MASK)
        elif type(value) is list:
            return [self.scrub(item) for item in value]
        elif type(value) is dict:
            return {name: self.scrub(item) for name, item in value.items()}
        return value
