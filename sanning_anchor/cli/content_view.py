"""Contents as people read them: one value to a line, and every value exactly."""

import re
from collections.abc import Iterator
from itertools import chain, filterfalse, groupby

from sanning_anchor.query.values import Value

_AMBIGUOUS = re.compile(r'null|true|false|-?\d[\d.eE+-]*|[\s"\[{(].*|.*[\s)]|', re.DOTALL)
"""Text that would pass for another value, or whose edges would not show, unless it is quoted."""
_EMPTY = {"list": "[]", "object": "{}", "text": '""', "null": "null"}


def lines_of(value: Value) -> Iterator[str]:
    label = f"{value.label} [message {value.message}]" if value.message else value.label
    note = f" ({value.note})" if value.note else ""
    if value.children:
        yield f"{label}:{note}"
        inner = _members(value) if value.kind == "object" else _items(value)
        yield from (f"  {line}" for line in inner)
    elif "\n" in value.text:
        yield f"{label}:{note}"
        yield from (f"  > {line}" for line in value.text.split("\n"))
    else:
        yield f"{label}: {_scalar(value)}{note}"


def _members(value: Value) -> Iterator[str]:
    """The null and empty ones share the last line."""
    for each in filterfalse(_is_empty, value.children):
        yield from lines_of(each)
    if empty := list(filter(_is_empty, value.children)):
        yield ", ".join(f"{each.label}: {_EMPTY[each.kind]}" for each in empty)


def _items(value: Value) -> Iterator[str]:
    """Repeated messages that follow one another as they did before share a line."""

    def offset(item: Value) -> int | None:
        return int(item.label) - (item.message or 0) if item.kind == "repeat" else None

    for of_group, group in groupby(value.children, offset):
        first, *rest = items = list(group)
        if of_group is None:
            yield from chain.from_iterable(map(lines_of, items))
        elif rest:
            messages = f"messages {first.message} to {rest[-1].message}"
            yield f"{first.label} to {rest[-1].label}: [{messages} above]"
        else:
            yield f"{first.label}: [message {first.message} above]"


def _is_empty(value: Value) -> bool:
    return value.kind == "null" or not (value.children or value.text or value.note)


def _scalar(value: Value) -> str:
    if value.kind == "binary":
        return f"{value.text} (bytes, in hex)"
    if value.kind == "text" and not value.note and _AMBIGUOUS.fullmatch(value.text):
        return f'"{value.text}"'
    return value.text or _EMPTY[value.kind]
