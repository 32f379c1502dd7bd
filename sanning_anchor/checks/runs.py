"""Step 3: joins the records of each run, in whatever order they come, and judges the result."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator

import msgspec

from sanning_anchor.checks.absences import Absence, AllowedAbsences, judge_absence
from sanning_anchor.checks.checkpoints import Author
from sanning_anchor.checks.findings import Finding, Findings
from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.formats.steps import Closing, closing_of

_Joint = tuple[str, int, str | None, str]
"""Where a record attaches: its run, its `seq`, and the event id and hash of the record before."""

_DIGEST_BYTES = 12
_CHANGED_AUTHOR = "has another key, agent or environment than the record before it"


class Fragment(msgspec.Struct, gc=False):
    """Consecutive records of one run."""

    start: _Joint
    event_ids: list[str]
    last_hash: str
    author: Author
    first_writer: str | None
    last_writer: str | None
    closings: list[tuple[int, Closing]]
    """Its closing records, each with its `seq`. An honest run has one."""

    @property
    def run_id(self) -> str:
        return self.start[0]

    @property
    def first(self) -> int:
        return self.start[1]

    @property
    def end(self) -> _Joint:
        start = self.start
        return start[0], start[1] + len(self.event_ids), self.event_ids[-1], self.last_hash


class _Chain(msgspec.Struct):
    """The fragments that one handler made of one run, in order."""

    fragments: list[Fragment]
    closed_ends: dict[bytes, bytes]
    """Where each whole and closed run with this id ends, and its author, as digests."""

    @property
    def closing(self) -> Closing | None:
        return next((each for part in self.fragments for _, each in part.closings), None)

    @property
    def is_late(self) -> bool:
        """Whether these are steps that ended after their run was closed."""
        return bool(self.closed_ends) and self.fragments[0].first > 0 and self.closing is None

    @property
    def is_open(self) -> bool:
        return self.closing is None and not self.is_late


def _digest(value: tuple[object, ...] | str) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=_DIGEST_BYTES).digest()


class Runs:
    """A run that is whole and closed shrinks to three digests, so memory stays small."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._by_start: dict[_Joint, Fragment] = {}
        self._by_end: dict[_Joint, Fragment] = {}
        self._closed = bytearray()
        self.count = 0
        self.began_earlier: set[str] = set()
        """The runs whose start lies before the period."""
        self.going_on: list[Fragment] = []
        """The fragments of the runs whose end lies beyond what was read."""
        self.with_absences: set[str] = set()

    def add(self, checked: CheckedRecord) -> None:
        linkage, record, envelope = checked.linkage, checked.record, checked.envelope
        assert linkage is not None
        try:
            closing = closing_of(record)
        except DamagedError as error:
            self._findings.add("damaged", str(error), linkage.root_run_id, envelope.event_id)
            return
        writer = checked.checkpoint.checkpoint.writer if checked.checkpoint else None
        run_id, event_id, payload_hash = (
            linkage.root_run_id,
            envelope.event_id,
            envelope.payload_hash,
        )
        start = run_id, linkage.seq, linkage.prev_event_id, record.previous_hash
        closings = [(linkage.seq, closing)] if closing else []
        self.join(
            Fragment(start, [event_id], payload_hash, checked.author, writer, writer, closings)
        )

    def merge(self, other: "Runs") -> None:
        self._closed += other._closed
        self.count += other.count
        for fragment in other._by_end.values():
            self.join(fragment)

    @property
    def lack_a_start(self) -> bool:
        """Whether the first record of some run is absent."""
        return any(chain.fragments[0].first and not chain.is_late for chain in self._chains())

    def forget(self, run_ids: Container[str]) -> None:
        """Drops the fragments of runs that are about to be read again, whole."""
        for fragments in (self._by_start, self._by_end):
            for joint in [joint for joint in fragments if joint[0] in run_ids]:
                del fragments[joint]

    def join(self, fragment: Fragment) -> None:
        end = fragment.end
        if before := self._by_end.pop(fragment.start, None):
            fragment = self._extend(before, fragment)
        if self._by_start and (after := self._by_start.pop(end, None)):
            end = after.end
            self._by_end.pop(end, None)
            self._extend(fragment, after)
        if fragment.closings and fragment.first == 0:
            for finding in _check_ends([fragment]):
                self._findings.keep(finding)
            self._closed += _digest(fragment.run_id) + _digest(end) + _digest(fragment.author)
            self.count += 1
            return
        self._by_end[end] = fragment
        if fragment.start[1]:
            self._by_start[fragment.start] = fragment

    def _extend(self, fragment: Fragment, following: Fragment) -> Fragment:
        if following.author != fragment.author:
            self._findings.keep(_broken(following, _CHANGED_AUTHOR))
        fragment.event_ids += following.event_ids
        fragment.closings += following.closings
        fragment.last_hash, fragment.last_writer = following.last_hash, following.last_writer
        return fragment

    def _chains(self) -> Iterator[_Chain]:
        by_run = defaultdict(list)
        for fragment in sorted(
            self._by_end.values(), key=lambda each: (each.first, each.event_ids)
        ):
            by_run[fragment.run_id].append(fragment)
        ends: dict[bytes, dict[bytes, bytes]] = {_digest(run_id): {} for run_id in by_run}
        size, closed = _DIGEST_BYTES, bytes(self._closed) if ends else b""
        for at in range(0, len(closed), 3 * size):
            if (of_run := ends.get(closed[at : at + size])) is not None:
                of_run[closed[at + size : at + 2 * size]] = closed[at + 2 * size : at + 3 * size]
        for run_id, fragments in by_run.items():
            yield from _tell_apart(fragments, ends[_digest(run_id)])

    def unexplained(
        self, allowed: AllowedAbsences, crashed: Callable[[str | None], bool]
    ) -> set[str]:
        """The runs whose findings might go if their records outside the period were read too."""
        run_ids = set()
        for chain in self._chains():
            first, last = chain.fragments[0], chain.fragments[-1]
            is_cut = chain.is_open and not allowed.later_end(last.last_writer, last.run_id)
            by_a_crash = first.first == 0 and crashed(last.last_writer)
            if (is_cut and not by_a_crash) or any(
                finding and finding.kind != "lost" for finding in _check_joints(chain, allowed)
            ):
                run_ids.add(first.run_id)
        return run_ids

    def finish(self, allowed: AllowedAbsences, repeated: set[str], open_runs_wait: bool) -> None:
        """Judges the runs that are not whole. With `open_runs_wait`, not those that go on."""
        chains = list(self._chains())
        # A run with a repeated record has failed already, and its joints would only mislead.
        doubled = {
            part.run_id
            for chain in chains
            for part in chain.fragments
            if not repeated.isdisjoint(part.event_ids)
        }
        for run_id in doubled:
            self._findings.count_against(run_id, "failed")
        for chain in chains:
            last = chain.fragments[-1]
            goes_on = chain.is_open and allowed.later_end(last.last_writer, last.run_id)
            if goes_on:
                self.going_on += chain.fragments
            if not (goes_on and open_runs_wait):
                self.count += not chain.is_late
                if last.run_id not in doubled:
                    self._judge(chain, allowed, goes_on)

    def _judge(self, chain: _Chain, allowed: AllowedAbsences, goes_on: bool) -> None:
        last = chain.fragments[-1]
        for finding in _check_ends(chain.fragments):
            self._findings.keep(finding)
        for of_joint in _check_joints(chain, allowed):
            if of_joint is None:
                self.began_earlier.add(last.run_id)
            else:
                self.with_absences.add(last.run_id)
                self._findings.keep(of_joint)
        if chain.is_open and not goes_on:
            message = f"the run has no closing record; it stops after seq {last.end[1] - 1}"
            self._findings.add("run_not_closed", message, last.run_id, last.event_ids[-1])


def _broken(fragment: Fragment, how: str) -> Finding:
    return Finding(
        "broken_link", f"seq {fragment.first} {how}", fragment.run_id, fragment.event_ids[0]
    )


def _check_ends(fragments: list[Fragment]) -> Iterator[Finding]:
    """Checks a chain's first record and its closing record."""
    first = fragments[0]
    if first.first == 0 and first.start[2:] != (None, GENESIS):
        yield _broken(first, "points at an earlier record")
    closings = [closing for fragment in fragments for closing in fragment.closings]
    if len(closings) > 1:
        yield Finding("duplicate", "the run has two closing records", first.run_id)
    for seq, closing in closings[:1]:
        listed = closing.record_ids
        agrees = closing.record_count == seq and (listed is None or len(listed) == seq)
        for fragment in fragments if listed else ():
            held = fragment.event_ids[: max(seq - fragment.first, 0)]
            agrees &= held == (listed or [])[fragment.first : fragment.first + len(held)]
        if not agrees:
            yield Finding("broken_link", "the closing record lists other records", first.run_id)


def _check_joints(chain: _Chain, allowed: AllowedAbsences) -> Iterator[Finding | None]:
    """Judges what lies before each fragment. Yields None for a start before the period."""
    first, expected = chain.fragments[0], 0
    if chain.is_late:
        author = chain.closed_ends.get(_digest(first.start))
        expected = first.first - (author is None)
        if author not in (None, _digest(first.author)):
            yield _broken(first, _CHANGED_AUTHOR)
    writer = first.first_writer
    for fragment in chain.fragments:
        if fragment.first > expected:
            absence = Absence(
                fragment.run_id,
                first=expected,
                last=fragment.first - 1,
                last_event_id=fragment.start[2],
                writer=fragment.first_writer,
                is_between_writers=fragment.first_writer != writer,
            )
            yield judge_absence(absence, chain.closing, allowed)
        elif fragment is not first:
            yield _broken(fragment, "does not point at the record before it")
        expected, writer = fragment.end[1], fragment.last_writer


def _tell_apart(fragments: list[Fragment], closed_ends: dict[bytes, bytes]) -> Iterable[_Chain]:
    """Sorts the fragments of one run id into chains: two handlers, or a reused id, give two."""
    closed_by = {
        event_id: fragment.event_ids[0]
        for fragment in fragments
        for _, closing in fragment.closings
        if closing.record_ids
        for event_id in (*closing.record_ids, fragment.event_ids[0])
    }

    def may_follow(chain: _Chain, fragment: Fragment) -> bool:
        last, closer = chain.fragments[-1], closed_by.get(fragment.event_ids[0])
        if fragment.start[2] == last.event_ids[-1]:
            return True
        if fragment.first <= last.end[1] or fragment.author != last.author:
            return False
        if _digest(fragment.start) in closed_ends:
            return False
        if chain.closing:
            return closer is None and not fragment.closings
        return closer == closed_by.get(last.event_ids[0])

    chains: list[_Chain] = []
    for fragment in fragments:
        if chain := next((each for each in chains if may_follow(each, fragment)), None):
            chain.fragments.append(fragment)
        else:
            chains.append(_Chain([fragment], closed_ends))
    return chains
