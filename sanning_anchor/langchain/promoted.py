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
from sanning_anchor.langchain.providers import provider_of

Fields = dict[str, Any]

_SCOPE = {
    "name": "sanning_anchor.langchain",
    "schema_url": "https://opentelemetry.io/schemas/1.41.0",
    "version": __version__,
}
_OTEL_WITHOUT_SPAN = orjson.Fragment(canonical_plain({"scope": _SCOPE}))
_MAX_TEXT = 4096
_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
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
    """`invocation_params` is the one place that follows `bind`."""
    parameters, metadata = mapping(given.get("invocation_params")), mapping(given.get("metadata"))
    model = parameters.get("model") or parameters.get("model_name") or parameters.get("model_id")
    limits = [parameters[name] for name in _MAX_TOKENS if parameters.get(name) is not None]
    return known(
        provider=known(name=provider_of(mapping(given["serialized"]), parameters)),
        prompt=known(name=text(metadata.get("gen_ai.prompt.name"))),
        request=known(
            model=text(model or metadata.get("ls_model_name")),
            temperature=_number(parameters.get("temperature", metadata.get("ls_temperature"))),
            max_tokens=_number(limits[0] if limits else metadata.get("ls_max_tokens")),
            seed=_number(parameters.get("seed")),
            top_p=_number(parameters.get("top_p")),
        ),
    )


def _finish_reason(said: Mapping[str, Any]) -> str | None:
    cut_short = mapping(said.get("incomplete_details")).get("reason")
    return text(
        said.get("finish_reason") or said.get("stop_reason") or cut_short or said.get("status")
    )


def _response_id(*candidates: object) -> str | None:
    for candidate in candidates:
        if (found := text(candidate)) and not found.startswith(("run-", "lc_")):
            return found
    return None


def _usage(message: object, output: Mapping[str, Any]) -> Fields:
    usage = mapping(getattr(message, "usage_metadata", None))
    usage = usage or mapping(output.get("token_usage") or output.get("usage"))
    details = mapping(usage.get("output_token_details") or usage.get("completion_tokens_details"))
    reasoning = details.get("reasoning", details.get("reasoning_tokens"))
    return known(
        input_tokens=_number(usage.get("input_tokens", usage.get("prompt_tokens"))),
        output_tokens=_number(usage.get("output_tokens", usage.get("completion_tokens"))),
        reasoning=known(output_tokens=_number(reasoning)),
    )


def model_response(result: object) -> tuple[Fields, Fields]:
    """The `gen_ai` and `openai` members. Every choice repeats the usage, so one is read."""
    choices = [choice for group in getattr(result, "generations", ()) for choice in group]
    messages = [getattr(choice, "message", None) for choice in choices]
    details = [
        {**mapping(choice.generation_info), **mapping(getattr(message, "response_metadata", None))}
        for choice, message in zip(choices, messages, strict=True)
    ]
    output = mapping(getattr(result, "llm_output", None))
    first = messages[0] if messages else None
    said = {**output, **details[0]} if details else output
    gen_ai = known(
        response=known(
            # A completion client reports the model that was asked for as if it had answered.
            model=None if first is None else text(said.get("model_name") or said.get("model")),
            id=_response_id(said.get("id"), getattr(first, "id", None)),
            finish_reasons=[reason for each in details if (reason := _finish_reason(each))],
        ),
        usage=_usage(first, output),
    )
    return gen_ai, known(response=known(system_fingerprint=text(said.get("system_fingerprint"))))
