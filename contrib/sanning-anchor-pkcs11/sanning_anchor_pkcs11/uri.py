"""Reads an RFC 7512 URI. No error quotes a part that may be the PIN."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from sanning_anchor import ConfigurationError, SignerError

_OF_TOKEN = ("token", "serial", "manufacturer", "model", "slot-id")
_KNOWN = (*_OF_TOKEN, "object", "id", "type", "module-path", "pin-value", "pin-source")


@dataclass(frozen=True)
class Uri:
    module_path: str
    token: dict[str, str]
    """What the token must match."""
    label: str | None
    id: bytes | None
    pin_value: str | None = field(repr=False)
    pin_source: Path | None = field(repr=False)

    @classmethod
    def parse(cls, uri: str) -> "Uri":
        raw = _attributes(uri)
        given = {name: unquote(value) for name, value in raw.items()}
        if "module-path" not in given:
            raise ConfigurationError("a pkcs11: URI needs ?module-path=, the token's library")
        if "object" not in given and "id" not in given:
            raise ConfigurationError("a pkcs11: URI needs object= or id=, to name the key")
        if given.get("type", "private") not in ("private", "public"):
            raise ConfigurationError("a pkcs11: URI must name a key: type=private")
        if "pin-value" in given and "pin-source" in given:
            raise ConfigurationError("a pkcs11: URI takes pin-value or pin-source, not both")
        module = os.path.expanduser(given["module-path"])
        source = re.sub("^file:(//)?", "", given.get("pin-source", ""))
        return cls(
            # python-pkcs11 cannot load one file under two names.
            module_path=os.path.realpath(module) if os.sep in module else module,
            token={name: given[name] for name in _OF_TOKEN if name in given},
            label=given.get("object"),
            id=unquote_to_bytes(raw["id"]) if "id" in raw else None,
            pin_value=given.get("pin-value"),
            pin_source=Path(source).expanduser().absolute() if source else None,
        )

    def pin(self) -> str | None:
        if self.pin_source is None:
            return self.pin_value
        try:
            return self.pin_source.read_text("utf-8-sig").rstrip("\n")
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise SignerError(f"cannot read the pin-source file: {why}") from None


def _attributes(uri: str) -> dict[str, str]:
    """Takes each attribute on either side of the `?`, as other tools write them."""
    path, _, query = uri.strip().partition(":")[2].lstrip("/").partition("?")
    found: dict[str, str] = {}
    for part in filter(None, [*path.split(";"), *query.split("&")]):
        if not (match := re.fullmatch(r"\s*([a-z-]+)=(.+)", part)):
            raise ConfigurationError(
                "each part of a pkcs11: URI is name=value; percent-encode ; ? & and % in a value"
            )
        name, value = match.groups()
        if name not in _KNOWN:
            raise ConfigurationError(
                f"unknown URI attribute {name!r}; known are: {', '.join(_KNOWN)}"
            )
        if name in found:
            raise ConfigurationError(f"the URI attribute {name!r} is given twice")
        if re.search("pin-(value|source)=", value):
            raise ConfigurationError("a pkcs11: URI has ; between parts before its ?, and & after")
        found[name] = value
    return found
