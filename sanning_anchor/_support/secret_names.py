"""What a name says about the value under it."""

import re
from enum import Enum, auto
from functools import lru_cache

_WORDS = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
_SECRET = re.compile(
    r"(secrets?|pass(word|wd|phrase)|credentials?|authorization|\b(pwd|bearer|cookies?|jwt)"
    r"|(api|access|private|secret|auth|account|subscription|refresh|session) ?(key|token)s?"
    r"|connection string)\b"
    r"|\b(auth|authentication|pass|sig|signature|pin|pat)$"
)
_ABOUT_A_SECRET = re.compile(r" (name|path|file|type|error|exception)$")
_MAYBE_SECRET = re.compile(r"(key|token)$")
_HARMLESS = re.compile(
    r"\b((cache|idempotency|partition|routing|sort|primary|foreign|public|input|output|memory"
    r"|messages|text|content|id) key|(eos|bos|pad|unk|sep|cls|mask|stop|start|end|page) token)$"
)
_SECRET_VALUES = re.compile(r"\b(headers?|(default|extra) query|query params|env)$")
_ENDPOINT = re.compile(
    r"^ur[li]$|\b((base|api|server|endpoint|webhook) ur[li]|api base|endpoint|proxy|webhook)$"
)


class Role(Enum):
    PLAIN = auto()
    SECRET = auto()
    """Such as `password` or `api_key`."""
    MAYBE_SECRET = auto()
    """Such as `key` or `token`, which also name harmless things."""
    SECRET_VALUES = auto()
    """Such as `headers`: a mapping of which any value may be a secret."""
    ENDPOINT = auto()
    """Such as `base_url`: a URL of which any part may be a secret."""


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role:
    """The role of a name in any style, such as `apiKey`, `X-Api-Key` or `API key`."""
    words = " ".join(_WORDS.findall(name)).lower()
    if _SECRET_VALUES.search(words):
        return Role.SECRET_VALUES
    if _SECRET.search(words) and not _ABOUT_A_SECRET.search(words):
        return Role.SECRET
    if _MAYBE_SECRET.search(words) and not _HARMLESS.search(words):
        return Role.MAYBE_SECRET
    return Role.ENDPOINT if _ENDPOINT.search(words) else Role.PLAIN


def is_secret_name(name: str) -> bool:
    return role_of(name) in (Role.SECRET, Role.MAYBE_SECRET)
