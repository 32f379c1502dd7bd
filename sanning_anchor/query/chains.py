"""Sorts records into runs, in whatever order they come.

A run is a chain of records. Two handlers, or an id that is used again, give two with one run id.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.formats.steps import event_of

_Joint = tuple[str, int, str | None]
"""Where a record attaches: its run id, its `seq`, and the event id of the record before."""


class Digested(Protocol):
    """What is kept of some records of one run."""

    def merge(self, later: Self) -> None: ...


Kept = TypeVar("Kept", bound=Digested)


@dataclass(slots=True, eq=False)
class Chain(Generic[Kept]):
    """Records of one run. They are consecutive until `Chains.runs` joins them across absences."""

    start: _Joint
    end: _Joint
    owner: tuple[str | None, ...]
    """The key, agent, case and actor, which all of an honest run's records share."""
    kept: Kept
    is_closed: bool = False
    listed: list[str] | None = None
    """The event ids that its closing record lists, while the chain lacks its start."""

    @property
    def is_whole(self) -> bool:
        return self.is_closed and self.start[1] == 0

    def extend(self, later: "Chain[Kept]") -> None:
        self.end = later.end
        self.is_closed |= later.is_closed
        self.listed = (self.listed or later.listed) if self.start[1] else None
        self.kept.merge(later.kept)

    def may_precede(self, later: "Chain[Kept]") -> bool:
        """Whether only absent records could lie between the two."""
        _, length, last_id = self.end
        if length >= later.start[1] or self.owner != later.owner:
            return False
        if later.listed:
            return later.listed[length - 1 : length] == [last_id]
        return not (self.is_closed and later.is_closed)


class Chains(Generic[Kept]):
    """Can be pickled, so each task fills one and the main process merges them."""

    def __init__(self, new: Callable[[], Kept]) -> None:
        self._new = new
        self._all: dict[Chain[Kept], None] = {}
        self._by_start: dict[_Joint, Chain[Kept]] = {}
        self._by_end: dict[_Joint, Chain[Kept]] = {}

    def __iter__(self) -> Iterator[Chain[Kept]]:
        return iter(list(self._all))

    def place(self, checked: CheckedRecord) -> Chain[Kept]:
        """Returns the chain that now ends with this record. The caller adds it to `kept`."""
        linkage, record = checked.linkage, checked.record
        assert linkage is not None
        start = linkage.root_run_id, linkage.seq, linkage.prev_event_id
        end = linkage.root_run_id, linkage.seq + 1, checked.envelope.event_id
        chain = self._by_end.pop(start, None)
        if chain is None:
            owner = *checked.author[:2], record.context.case_id, record.context.actor
            chain = Chain(start, end, owner, self._new())
            self._all[chain] = None
        chain.end = end
        self._by_end[end] = chain
        if "closing" in record.metadata and event_of(record) == "run_closed":
            chain.is_closed = True
            listed = record.member("closing", "record_ids")
            chain.listed = listed if chain.start[1] and isinstance(listed, list) else None
        return chain

    def join(self, chain: Chain[Kept]) -> Chain[Kept]:
        """Adds a chain of another task, and returns the one that it has become part of."""
        if before := self._by_end.pop(chain.start, None):
            before.extend(chain)
            chain = before
        if after := self._by_start.pop(chain.end, None):
            self.drop(after)
            chain.extend(after)
        self._all[chain] = None
        self._by_end[chain.end] = chain
        if chain.start[1]:
            self._by_start[chain.start] = chain
        return chain

    def merge(self, other: "Chains[Kept]") -> None:
        for chain in other:
            self.join(chain)

    def drop(self, chain: Chain[Kept]) -> None:
        del self._all[chain]
        for index, joint in ((self._by_start, chain.start), (self._by_end, chain.end)):
            if index.get(joint) is chain:
                del index[joint]

    def runs(self) -> Iterator[Kept]:
        """Joins what is left, across absent records too, and yields each run. Call it last."""
        joined = Chains(self._new)
        joined.merge(self)
        by_id: dict[str, list[Chain[Kept]]] = defaultdict(list)
        for chain in sorted(joined, key=lambda each: (each.start[1], each.end)):
            earlier = by_id[chain.start[0]]
            fitting = (
                [each for each in earlier if each.may_precede(chain)] if chain.start[1] else []
            )
            if fitting:
                min(fitting, key=lambda each: each.is_closed).extend(chain)
            else:
                earlier.append(chain)
        return (chain.kept for chains in by_id.values() for chain in chains)
