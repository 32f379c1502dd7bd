"""Reads the promoted fields of a record. This is the only reader of `metadata.gen_ai`."""

from typing import NamedTuple

from sanning_anchor.formats.record import Record


class Usage(NamedTuple):
    """The tokens of one model call. None is unknown, which is not 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None


_USAGE_PATHS = (
    ("input_tokens",),
    ("output_tokens",),
    ("reasoning", "output_tokens"),
    ("cache_read", "input_tokens"),
    ("cache_creation", "input_tokens"),
)


def usage_of(record: Record) -> Usage:
    counts = (record.member("gen_ai", "usage", *path) for path in _USAGE_PATHS)
    return Usage(*(count if type(count) is int else None for count in counts))


def is_cache_hit(record: Record) -> bool:
    """Whether the framework answered from its own cache, so that no tokens were paid for."""
    return record.member("gen_ai", "response", "cached") is True


def models_of(record: Record) -> list[str]:
    """The model that was asked for, then the one that answered, as far as they are known."""
    names = (record.text("gen_ai", side, "model") for side in ("request", "response"))
    return [name for name in names if name]


def tool_of(record: Record) -> str | None:
    """The tool that this step is a call of."""
    return record.text("gen_ai", "tool", "name")


def tool_call_id_of(record: Record) -> str | None:
    return record.text("gen_ai", "tool", "call", "id")


def hosted_tools_of(record: Record) -> list[str]:
    """The tools that the provider ran during this model call."""
    names = record.member("gen_ai", "response", "hosted_tools")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
