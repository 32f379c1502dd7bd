"""Joins the records of each run, in whatever order they come, and judges what does not join."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass

from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.part import Parsed
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.formats.steps import Closing, closing_of

_Joint = tuple[str, int, str | None, str]
"""A run, a `seq`, and the event id and hash of the record before it."""

_DIGEST_BYTES = 12


@dataclass(slots=True)
class Fragment:
    """Records of one run that follow each other."""

    start: _Joint
    ids: list[str]
    last_hash: str
    writer: str | None
    closings: list[tuple[int, Closing]]

    @property
    def run_id(self) -> str:
        return self.start[0]

    @property
    def first(self) -> int:
        return self.start[1]

    @property
    def end(self) -> _Joint:
        return self.start[0], self.start[1] + len(self.ids), self.ids[-1], self.last_hash

    def extend(self, other: "Fragment") -> "Fragment":
        self.ids += other.ids
        self.closings += other.closings
        self.last_hash = other.last_hash
        return self


@dataclass(frozen=True)
class Excuses:
    """What may be absent without having been removed."""

    lost: Container[str]
    starts_earlier: Callable[[str | None], bool]
    """Whether a writer has batches before those that were read."""
    goes_on: Callable[[str | None], bool]


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=_DIGEST_BYTES).digest()


class Trails:
    """A run that is whole and closed shrinks to two digests, so memory stays small."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._by_start: dict[_Joint, Fragment] = {}
        self._by_end: dict[_Joint, Fragment] = {}
        self._closed = bytearray()
        self.runs = 0
        self.partly_read = 0
        self.with_holes: set[str] = set()

    def add(self, parsed: Parsed, writer: str | None) -> None:
        linkage, record, envelope = parsed.linkage, parsed.record, parsed.envelope
        assert linkage is not None
        start = linkage.root_run_id, linkage.seq, linkage.prev_event_id, record.previous_hash
        closing = closing_of(record)
        closings = [(linkage.seq, closing)] if closing else []
        self._join(Fragment(start, [envelope.event_id], envelope.payload_hash, writer, closings))

    def merge(self, other: "Trails") -> None:
        self._closed += other._closed
        self.runs += other.runs
        for fragment in other._by_end.values():
            self._join(fragment)

    def _join(self, fragment: Fragment) -> None:
        if before := self._by_end.pop(fragment.start, None):
            self._by_start.pop(before.start, None)
            fragment = before.extend(fragment)
        if after := self._by_start.pop(fragment.end, None):
            self._by_end.pop(after.end, None)
            fragment.extend(after)
        if fragment.first == 0 and fragment.closings:
            self._check_bounds([fragment])
            self._closed += _digest(fragment.run_id) + _digest(fragment.end)
            self.runs += 1
            return
        self._by_end[fragment.end] = fragment
        if fragment.first:
            self._by_start[fragment.start] = fragment

    def _check_bounds(self, fragments: list[Fragment]) -> Closing | None:
        """Checks the first record and the closing one, and returns the latter."""
        run_id, first = fragments[0].run_id, fragments[0]
        if first.first == 0 and first.start[2:] != (None, GENESIS):
            self._findings.add(
                "broken_link", "seq 0 points at an earlier record", run_id, first.ids[0]
            )
        closings = [closing for fragment in fragments for closing in fragment.closings]
        if not closings:
            return None
        if len(closings) > 1:
            self._findings.add("duplicate", "the run has two closing records", run_id)
        seq, closing = closings[0]
        listed = closing.record_ids
        agrees = closing.record_count == seq and (listed is None or len(listed) == seq)
        for fragment in fragments if listed else ():
            held = fragment.ids[: max(seq - fragment.first, 0)]
            agrees &= held == (listed or [])[fragment.first : fragment.first + len(held)]
        if not agrees:
            self._findings.add("broken_link", "the closing record lists other records", run_id)
        return closing

    def finish(self, excuses: Excuses, repeated: set[str]) -> None:
        """A run with a `repeated` record has failed already, and its joins would only mislead."""
        by_run = defaultdict(list)
        for fragment in sorted(self._by_end.values(), key=lambda each: (each.first, each.ids)):
            by_run[fragment.run_id].append(fragment)
        wanted = {_digest(run_id) for run_id in by_run}
        tails = defaultdict(set)
        for at in range(0, len(self._closed) if wanted else 0, 2 * _DIGEST_BYTES):
            pair = bytes(self._closed[at : at + 2 * _DIGEST_BYTES])
            if pair[:_DIGEST_BYTES] in wanted:
                tails[pair[:_DIGEST_BYTES]].add(pair[_DIGEST_BYTES:])
        for run_id, fragments in by_run.items():
            ends = tails[_digest(run_id)]
            if all(repeated.isdisjoint(fragment.ids) for fragment in fragments):
                for chain in _separate(fragments, ends):
                    self._judge(chain, ends, excuses)
            else:
                self.runs += not ends

    def _judge(self, fragments: list[Fragment], tails: set[bytes], excuses: Excuses) -> None:
        first = fragments[0]
        run_id, writer = first.run_id, first.writer
        closing = self._check_bounds(fragments)
        late = bool(tails) and first.first > 0 and closing is None
        self.runs += not late
        partial = first.first > 0 and not late and excuses.starts_earlier(writer)
        expected = 0
        if late:
            expected = first.first - (_digest(first.start) not in tails)
        elif partial:
            expected = first.first
        for position, fragment in enumerate(fragments):
            if fragment.first > expected:
                self._judge_hole(expected, fragment, closing, excuses)
            elif position:
                message = f"seq {fragment.first} does not point at the record before it"
                self._findings.add("broken_link", message, run_id, fragment.ids[0])
            expected = fragment.end[1]
        if closing is None and not late:
            if excuses.goes_on(writer):
                partial = True
            else:
                message = f"the run has no closing record; it stops after seq {expected - 1}"
                self._findings.add("run_not_closed", message, run_id, fragments[-1].ids[-1])
        self.partly_read += partial

    def _judge_hole(
        self, start: int, after: Fragment, closing: Closing | None, excuses: Excuses
    ) -> None:
        listed = (closing.record_ids or []) if closing else []
        absent = listed[start : after.first] or [after.start[2] or ""]
        admitted = set(closing.lost) if closing else set()
        stolen = [each for each in absent if each not in excuses.lost and each not in admitted]
        span = f"seq {start}" if after.first - start == 1 else f"seq {start} to {after.first - 1}"
        self.with_holes.add(after.run_id)
        if stolen:
            message = f"{span} is missing, and its writer reported no loss"
            self._findings.add("missing_record", message, after.run_id, stolen[0] or None)
        else:
            message = f"{span} is missing; its writer signed that it was lost"
            self._findings.add("lost", message, after.run_id, absent[0])


def _separate(fragments: list[Fragment], tails: set[bytes]) -> list[list[Fragment]]:
    """Two handlers on one run, or a run id used twice, give two chains with one root."""
    closed_by = {
        event_id: fragment.ids[0]
        for fragment in fragments
        for _, closing in fragment.closings
        if closing.record_ids
        for event_id in (*closing.record_ids, fragment.ids[0])
    }

    def may_follow(chain: list[Fragment], fragment: Fragment) -> bool:
        last, closer = chain[-1], closed_by.get(fragment.ids[0])
        if fragment.start[2] == last.ids[-1]:
            return True
        if fragment.first <= last.end[1] or _digest(fragment.start) in tails:
            return False
        if any(each.closings for each in chain):
            return closer is None and not fragment.closings
        return closer == closed_by.get(last.ids[0])

    chains: list[list[Fragment]] = []
    for fragment in fragments:
        if chain := next((each for each in chains if may_follow(each, fragment)), None):
            chain.append(fragment)
        else:
            chains.append([fragment])
    return chains
