"""The closed list of fields that go into a record's metadata. What is unknown is absent."""

import math
import sys
from collections.abc import Mapping
from typing import Any
from uuid import UUID

import orjson

from sanning_anchor._version import __version__
from sanning_anchor.capture.walk import readable
from sanning_anchor.formats.canonical import MAX_SAFE_INTEGER, canonical_plain, number
from sanning_anchor.formats.facts import reply_fields
from sanning_anchor.formats.replies.reply import Reply, Stream, reply_in, reply_in_failure
from sanning_anchor.langchain.providers import provider_of
from sanning_anchor.langchain.request_settings import request_settings

Fields = dict[str, Any]

_SCOPE = {
    "name": "sanning_anchor.langchain",
    "schema_url": "https://opentelemetry.io/schemas/1.41.0",
    "version": __version__,
}
_OTEL_WITHOUT_SPAN = orjson.Fragment(canonical_plain({"scope": _SCOPE}))
_MAX_TEXT = 4096
_NOTHING: Mapping[str, Any] = {}


def text(value: object) -> str | None:
    """Text too long to promote is still in the content."""
    if isinstance(value, str) and 0 < len(value) <= _MAX_TEXT:
        return readable(str.__str__(value))
    return None


def _number(value: object) -> object:
    if isinstance(value, float):
        return number(float(value)) if math.isfinite(value) else None
    if isinstance(value, bool) or not isinstance(value, int):
        return None
    # Canonical JSON would round it, so it goes as its digits.
    return int(value) if abs(value) <= MAX_SAFE_INTEGER else f"{value:d}"


def known(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value or value == 0}


def mapping(value: object) -> Mapping[str, Any]:
    return value if type(value) is dict or isinstance(value, Mapping) else _NOTHING


def otel() -> object:
    trace = sys.modules.get("opentelemetry.trace")
    # It may be in the middle of its import, on another thread.
    if current_span := getattr(trace, "get_current_span", None):
        span = current_span().get_span_context()
        if span.is_valid:
            ids = {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
            return {"scope": _SCOPE, **ids}
    return _OTEL_WITHOUT_SPAN


def thread_id(metadata: Mapping[str, Any]) -> str | None:
    value = metadata.get("thread_id")
    return None if value is None else text(str(value) if isinstance(value, int | UUID) else value)


def class_of(serialized: Mapping[str, Any]) -> str | None:
    path = serialized.get("id")
    return text(path[-1]) if isinstance(path, list | tuple) and path else None


def model_request(given: Fields) -> Fields:
    """The members of `gen_ai` that state a model call's request."""
    parameters, metadata = mapping(given.get("invocation_params")), mapping(given.get("metadata"))
    serialized = mapping(given["serialized"])
    settings = request_settings(serialized, parameters, metadata)
    request = {
        name: text(value) if name == "model" else _number(value) for name, value in settings.items()
    }
    return known(
        provider=known(name=provider_of(serialized, parameters)),
        prompt=known(name=text(metadata.get("gen_ai.prompt.name"))),
        request=known(**request),
    )


def _stated(reply: Reply) -> tuple[Fields, Fields]:
    openai = {"response": {"system_fingerprint": reply.fingerprint}} if reply.fingerprint else {}
    return reply_fields(reply), openai


def model_response(result: object, stream: Stream | None = None) -> tuple[Fields, Fields]:
    """The members of `gen_ai` and of `openai` that state a model's reply."""
    return _stated(reply_in(result, stream))


def model_failure(
    error: BaseException, result: object, stream: Stream | None = None
) -> tuple[Fields, Fields]:
    """As `model_response`, for what a model had answered when its call failed."""
    return _stated(reply_in_failure(error, result, stream))
