"""Contents as people read them: one value to a line, and every value exactly."""

import hashlib
import re
from collections.abc import Iterator

from sanning_anchor.query.values import Value

_AMBIGUOUS = re.compile(r'null|true|false|-?\d[\d.eE+-]*|[\s"\[{(].*|.*[\s)]|', re.DOTALL)
"""Text that would pass for another value, or whose edges would not show, unless it is quoted."""
_EMPTY = {"list": "[]", "object": "{}", "text": '""', "null": "null"}


class ContentView:
    """Draws the contents of one run. A message that a later step repeats is drawn once."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def lines(self, value: Value) -> Iterator[str]:
        note = f" ({value.note})" if value.note else ""
        if value.children:
            yield f"{value.label}:{note}"
            yield from _indented(self._inner_lines(value))
        elif "\n" in value.text:
            yield f"{value.label}:{note}"
            yield from (f"  > {line}" for line in value.text.split("\n"))
        else:
            yield f"{value.label}: {_scalar(value)}{note}"

    def _inner_lines(self, value: Value) -> Iterator[str]:
        empty = [each for each in value.children if value.kind == "object" and _is_empty(each)]
        repeated: list[int] = []
        for child in value.children:
            if value.kind == "object" and _is_empty(child):
                continue
            number, is_new = self._number_of(child)
            if not is_new:
                repeated.append(number)
                continue
            yield from _as_above(repeated)
            label = f"{child.label} [message {number}]" if number else child.label
            yield from self.lines(child._replace(label=label))
        yield from _as_above(repeated)
        if empty:
            yield ", ".join(f"{each.label}: {_EMPTY[each.kind]}" for each in empty)

    def _number_of(self, value: Value) -> tuple[int, bool]:
        """The number of a message in a list, and whether it is new. Any other value is 0, new."""
        labels = {each.label for each in value.children}
        if not (value.label.isdigit() and labels >= {"content", "type", "additional_kwargs"}):
            return 0, True
        digest = hashlib.sha256(repr(value.children).encode()).digest()
        is_new = digest not in self._numbers
        return self._numbers.setdefault(digest, len(self._numbers) + 1), is_new


def _as_above(numbers: list[int]) -> Iterator[str]:
    """Names the messages that were left out, and empties the list."""
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        yield f"[messages {numbers[0]} to {numbers[-1]}, as above]"
    else:
        yield from (f"[message {number}, as above]" for number in numbers)
    numbers.clear()


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _is_empty(value: Value) -> bool:
    return value.kind == "null" or not (value.children or value.text or value.note)


def _scalar(value: Value) -> str:
    if value.kind == "binary":
        return f"{value.text} (bytes, in hex)"
    if value.kind == "text" and not value.note and _AMBIGUOUS.fullmatch(value.text):
        return f'"{value.text}"'
    return value.text or _EMPTY[value.kind]
