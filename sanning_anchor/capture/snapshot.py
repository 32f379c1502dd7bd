"""Freezes what a callback was given into the bytes of a step's content."""

import os
from contextlib import suppress
from typing import Any

import orjson

from sanning_anchor.capture.conversions import CONVERSIONS
from sanning_anchor.capture.masking import LABELS, Masking, is_secret_name
from sanning_anchor.capture.walk import CarefulWalk, NeedsCare, Walk, class_name
from sanning_anchor.errors import UsageError

_CONFIGURATION = frozenset(("serialized", "metadata", "invocation_params", "options"))
_TRANSPORT = ("response_metadata", "generation_info")


class Snapshots:
    """One for each run, as a file or a secret seen in one step must stay out of the later ones."""

    __slots__ = ("_masking", "files")

    def __init__(self) -> None:
        self.files: dict[bytes, Any] = {}
        self._masking = Masking(set())

    def take(self, given: dict[str, Any]) -> bytes:
        """Strict JSON in UTF-8, whatever is given. Raises only past the limits on size."""
        try:
            return self._encode(Walk(CONVERSIONS, self.files), given)
        except (NeedsCare, orjson.JSONEncodeError, UsageError):
            # The quick walk may have passed a limit only by going round a cycle.
            pass
        return self._encode(CarefulWalk(CONVERSIONS, self.files), given)

    def _encode(self, walk: Walk, given: dict[str, Any]) -> bytes:
        frozen = walk.mapping(given, 0)
        for name in _CONFIGURATION.intersection(frozen):
            frozen[name] = self._masking.of(frozen[name], LABELS if name == "metadata" else ())
        if "error" in frozen:
            if "response" in frozen:
                self._mask_transport(frozen["response"])
            frozen["error"] = self._masking.scrub(frozen["error"])
        # Without it, a short content could be guessed from its hash once it is erased or withheld.
        frozen["salt"] = os.urandom(16).hex()
        return orjson.dumps(frozen, option=orjson.OPT_STRICT_INTEGER)

    def _mask_transport(self, value: Any) -> None:
        """A failed call's response has HTTP headers and a body beside any partial output."""
        if type(value) is list:
            for item in value:
                self._mask_transport(item)
        elif type(value) is dict:
            for name, item in value.items():
                if name in _TRANSPORT:
                    value[name] = self._masking.of(self._masking.scrub(item))
                else:
                    self._mask_transport(item)

    def describe_error(self, error: BaseException, from_model: bool = True) -> dict[str, Any]:
        described: dict[str, Any] = {"type": type(error).__name__, "class": class_name(type(error))}
        with suppress(Exception):
            described["message"] = str(error)
        if from_model:
            # A provider may quote the key that it refused.
            self._masking.note_keys_in(described.get("message", ""))
            with suppress(Exception):
                for name, value in error.request.headers.items():  # type: ignore[attr-defined]
                    if is_secret_name(name):
                        self._masking.note(value)
        return described

    def mask_text(self, text: str) -> str:
        """An error's text without the credentials that it quotes."""
        self._masking.note_keys_in(text)
        return str(self._masking.scrub(text))
