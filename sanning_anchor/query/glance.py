"""What a step was given, or gave, in one short line. `values` has the whole of it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from sanning_anchor.query.values import encodable, parse_exactly, parse_json_text, untagged

WIDTH = 240
_VALUE_WIDTH = 80
_MAX_DEPTH = 6


def glance_at(data: bytes, is_step: bool = True) -> str | None:
    """A line on some JSON or text. It ends in an ellipsis if it was cut. None for other bytes."""
    with suppress(ValueError):
        value = parse_exactly(data)
        return None if value is None else _cut(_line(value, is_step), WIDTH)
    with suppress(UnicodeError):
        return _cut(data.decode(), WIDTH)
    return None


def _cut(text: str, width: int) -> str:
    """Cuts after a whole word where it can, and never so that a number reads as a smaller one."""
    line = encodable(" ".join(text[: 8 * width].split()))
    if len(line) <= width and len(text) <= 8 * width:
        return line
    line = line[:width]
    words = line.rpartition(" ")[0]
    return (words if len(words) > width // 2 else line.rstrip("0123456789.,")) + "…"


def _line(value: Any, is_step: bool, depth: int = 0) -> str:
    value = untagged(value)[1] if _is_object(value) and is_step else value
    if is_step and depth < _MAX_DEPTH and (gist := _gist(value, depth)) is not None:
        return gist
    if type(value) is str:
        inner = parse_json_text(value)
        return value if inner is None else _line(inner, False)
    if isinstance(value, dict) and value and not (is_step and untagged(value)[0]):
        return _joined(_members(value, is_step, 0))
    return _short(value, is_step, 0)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"$py", "class", "fields"}


def _gist(value: Any, depth: int) -> str | None:
    """What matters in the shapes that agents pass around. None for any other."""

    def of(inner: Any) -> str:
        return _line(inner, True, depth + 1)

    match value:
        case {"generations": [[{"message": inner} | {"text": inner}, *_], *_]}:
            return of(inner)
        case {"choices": [{"message": inner}, *_]}:
            return of(inner)
        case {"messages": [*_, last] | (str() as last), **more}:
            others = {key: each for key, each in more.items() if each not in (None, [], {})}
            return f"{of(last)}; {of(others)}" if others else of(last)
        case {"action_requests": [*requests], "review_configs": _}:
            return _joined(map(_call, requests))
        case {"graph": _, "update": update, "resume": resume, "goto": goto}:
            return of(resume if resume is not None else update if update is not None else goto)
        case {"value": inner, "id": str(), **more} if more.keys() <= {"response_schema"}:
            return of(inner)
        case {"type": "Document", "page_content": str(text)}:
            return text
        case [{"type": "Document"} as first, *_]:
            return f"{len(value):,} document(s), the first: {of(first)}"
        case [*_, last] if _is_message(last):
            return of(last)
        case [only] if isinstance(only, list) or _is_object(only):
            return of(only)
        case ["user" | "human", str(text)]:
            return text
    return _message(value) if _is_message(value) else None


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and "content" in value
        and (value.keys() >= {"type", "additional_kwargs"} or value.get("role") in _ROLES)
    )


_ROLES = ("user", "assistant", "system", "developer", "tool")


def _message(message: dict[str, Any]) -> str:
    content, calls = message["content"], message.get("tool_calls")
    if isinstance(content, list):
        content = " ".join(map(_block, content[:WIDTH]))
    said = "" if content is None else _line(content, False)
    if not (calls and isinstance(calls, list)):
        return said
    return "; ".join(
        filter(None, (_cut(said, _VALUE_WIDTH), f"calls {_joined(map(_call, calls))}"))
    )


def _block(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": "tool_use" | "tool_call" | "function_call"}:
            return ""
        case {"type": str(kind)}:
            return f"[{kind}]"
    return _short(block, True, 0)


def _call(call: Any) -> str:
    match call:
        case {"name": str(name), "args": dict(arguments)}:
            return f"{name}({_joined(_members(arguments, True, 0))})"
        case {"function": {"name": str(name), "arguments": str(text)}}:
            return f"{name}({_line(text, False)})"
    return _short(call, True, 0)


def _members(members: dict[str, Any], has_tags: bool, depth: int) -> Iterator[str]:
    return (f"{key}={_short(each, has_tags, depth + 1)}" for key, each in members.items())


def _joined(parts: Iterator[str]) -> str:
    """Stops once there is more than a line can hold."""
    line = ""
    for part in islice(parts, WIDTH):
        line += f", {part}" if line else part
        if len(line) > WIDTH:
            return f"{line}, …"
    return line


def _short(value: Any, has_tags: bool, depth: int) -> str:
    note, value = untagged(value) if has_tags else (None, value)
    if type(value) is str:
        return json.dumps(_cut(value, _VALUE_WIDTH), ensure_ascii=False)
    if not isinstance(value, dict | list):
        return str(value) if isinstance(value, str) else json.dumps(value)
    if note and not value:
        return f"<{note}>"
    if depth > _MAX_DEPTH:
        return "…"
    if isinstance(value, list):
        return f"[{_joined(_short(each, has_tags, depth + 1) for each in value)}]"
    if has_tags and _is_message(value):
        return _short(_message(value), False, depth)
    return f"{{{_joined(_members(value, has_tags, depth))}}}"
