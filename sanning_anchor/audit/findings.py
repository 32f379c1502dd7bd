"""What verification finds, and the verdict that follows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["verified", "incomplete", "failed"]

MAX_PER_KIND = 1000

KINDS: dict[str, Verdict] = {
    "damaged": "failed",
    "altered": "failed",
    "bad_signature": "failed",
    "untrusted_key": "failed",
    "duplicate": "failed",
    "broken_link": "failed",
    "missing_record": "failed",
    "missing_content": "failed",
    "missing_batch": "failed",
    "missing_writer": "failed",
    "rolled_back": "failed",
    "bad_timestamp": "failed",
    "lost": "incomplete",
    "run_not_closed": "incomplete",
    "writer_not_closed": "incomplete",
    "missing_link": "incomplete",
    "missing_file": "incomplete",
    "not_witnessed": "incomplete",
    "no_checkpoints": "incomplete",
    "no_key": "incomplete",
}
"""Each kind of finding, and the best verdict that it allows."""

BEST_FIRST: tuple[Verdict, ...] = ("verified", "incomplete", "failed")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=BEST_FIRST.index, default="verified")


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    run_id: str | None = None
    event_id: str | None = None

    @property
    def verdict(self) -> Verdict:
        return KINDS[self.kind]

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Findings:
    """Keeps each once, and only so many of a kind, so that a wrong key does not fill memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str, str | None], Finding] = {}
        self._counts: Counter[str] = Counter()
        self._overflowed: set[str] = set()

    def add(
        self, kind: str, message: str, run_id: str | None = None, event_id: str | None = None
    ) -> None:
        if (kind, message, run_id) in self._kept:
            return
        if self._counts[kind] >= MAX_PER_KIND:
            self._overflowed.add(kind)
        else:
            self._counts[kind] += 1
            self._kept[kind, message, run_id] = Finding(kind, message, run_id, event_id)

    def merge(self, other: "Findings") -> None:
        for finding in other._kept.values():
            self.add(finding.kind, finding.message, finding.run_id, finding.event_id)
        self._overflowed |= other._overflowed

    def sorted(self) -> list[Finding]:
        """The gravest first, in an order that does not depend on how the work was shared out."""
        more = [Finding(kind, "there are more findings of this kind") for kind in self._overflowed]
        order = list(KINDS)
        return sorted(
            [*self._kept.values(), *more],
            key=lambda each: (
                order.index(each.kind),
                each in more,
                each.message,
                each.run_id or "",
            ),
        )
