"""Finds the files that a tool's result says it has. Nothing is picked out of prose."""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sanning_anchor.capture.conversions import BINARY

_MAX_PATH = 4096
_MAX_NAME = 255
_QUICK_TO_PARSE = 2**16
_MAX_REPR = 2**20
_REPR_START = re.compile(r"[\[(]?(\{'|[A-Za-z_][\w.<>]*\(\w+=)|(?P<bare>\w+=)")
_NOT_PYTHON = re.compile(
    r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|<(?:[^<>]|<[^<>]*>)*+>|(?<!,) (?=\w+=)"""
)


class DeclaredFile(NamedTuple):
    path: str | None = None
    data: bytes | None = None
    name: str | None = None
    content_type: str | None = None
    only_if_it_exists: bool = False
    """True of a bare string, which is a path only if a regular file is there."""
    unparsed: str | None = None
    """In place of all else, a long result that may hold files. `parsed` finds them."""


def parsed(files: Iterable[DeclaredFile]) -> Iterator[DeclaredFile]:
    """Searches the long results among `files`, which is too slow for an event loop."""
    for file in files:
        yield from (file,) if file.unparsed is None else _in_text(file.unparsed)


def files_returned(result: object) -> Iterator[DeclaredFile]:
    """The files that a tool's result is or names."""
    if isinstance(result, list | tuple):
        for item in result:
            if not isinstance(item, str):
                yield from _object(item, needs_name=True)
    else:
        yield from _whole(result)


def files_attached(attached: object) -> Iterator[DeclaredFile]:
    """The files among one value or a list of them, given beside a result and meant as files."""
    if attached is not None:
        for item in attached if isinstance(attached, list | tuple) else (attached,):
            yield from _one(item, needs_name=False)


def files_in_blocks(blocks: list[Any]) -> Iterator[DeclaredFile]:
    """The files in a message's blocks of content."""
    for block in blocks:
        # MCP tools wrap their whole result in one block of text.
        if len(blocks) == 1 and isinstance(block, dict) and block.get("type") == "text":
            yield from _whole(block.get("text"))
        else:
            yield from _object(block, needs_name=True)


def _whole(result: object) -> Iterator[DeclaredFile]:
    """Under an agent a result arrives as text: JSON where it could be, else its `repr`."""
    yield from _one(result, needs_name=True)
    if isinstance(result, str):
        is_long = len(result) > _QUICK_TO_PARSE
        yield from (DeclaredFile(unparsed=result),) if is_long else _in_text(result)


def _in_text(text: str) -> Iterator[DeclaredFile]:
    if text.startswith(("b'", 'b"', "bytearray(b")):
        yield from _bytes_in_repr(text)
    elif "path" in text and "name" in text:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = _fields_in_repr(text)
        for item in value if isinstance(value, list) else (value,):
            yield from _object(item, needs_name=True)


def _literal(node: ast.expr) -> object:
    if isinstance(node, ast.Call) and len(node.args) == 1:
        node = node.args[0]
    return node.value if isinstance(node, ast.Constant) else None


def _expression(text: str) -> ast.expr | None:
    """Parsed, never run."""
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _bytes_in_repr(text: str) -> Iterator[DeclaredFile]:
    node = _expression(text)
    data = _literal(node) if node else None
    if isinstance(data, bytes) and (text == repr(data) or text == repr(bytearray(data))):
        yield DeclaredFile(data=data)


def _fields_in_repr(text: str) -> object:
    if len(text) > _MAX_REPR or "\n" in text or not (start := _REPR_START.match(text)):
        return None
    source = _NOT_PYTHON.sub(_as_python, text)
    return _fields(_expression(f"_({source})" if start["bare"] else source))


def _as_python(match: re.Match[str]) -> str:
    """A pydantic model prints its fields with spaces between; an enum or local class has `<…>`."""
    return {" ": ", ", "<": "_"}.get(match[0][0], match[0])


def _fields(node: ast.expr | None) -> object:
    if isinstance(node, ast.List | ast.Tuple):
        return [_fields(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_literal(key): _literal(value) for key, value in pairs if key}
    if isinstance(node, ast.Call):
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    return None


def _may_be_a_path(text: str) -> bool:
    """Most results are ruled out here, and so cost no look at the disk."""
    if not 0 < len(text) <= _MAX_PATH or "\n" in text or "\0" in text:
        return False
    return max(map(len, text.replace("\\", "/").split("/"))) <= _MAX_NAME


def _one(item: object, needs_name: bool) -> Iterator[DeclaredFile]:
    if isinstance(item, str):
        if _may_be_a_path(item):
            yield DeclaredFile(path=item, only_if_it_exists=True)
    elif isinstance(item, BINARY):
        yield DeclaredFile(data=bytes(item))
    elif isinstance(item, os.PathLike):
        yield DeclaredFile(path=os.fsdecode(item))
    else:
        yield from _object(item, needs_name)


def _object(item: object, needs_name: bool) -> Iterator[DeclaredFile]:
    def member(key: str) -> Any:
        try:
            return item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
        except Exception:
            return None

    path = member("path")
    if not isinstance(path, str | bytes | os.PathLike):
        return
    name, content_type = member("name"), member("content_type") or member("contentType")
    if os.fspath(path) and (isinstance(name, str) or not needs_name):
        yield DeclaredFile(
            path=os.fsdecode(path),
            name=name if isinstance(name, str) else None,
            content_type=content_type if isinstance(content_type, str) else None,
        )
