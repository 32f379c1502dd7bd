"""Copies between stores, and exports to the plain layout. Both can be run again to resume."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sanning_anchor._support.retrying import Dependency, until
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.batch import Batch
from sanning_anchor.formats.links import chains_prefix, is_parked, parse_link
from sanning_anchor.plugins.loading import call_optional, won
from sanning_anchor.plugins.protocols import (
    BatchRef,
    ChainStore,
    Depth,
    Link,
    LogStore,
    Selection,
    StoredObject,
)
from sanning_anchor.storage import plain
from sanning_anchor.storage.layout import PLAIN_LAYOUT, PLAIN_MARKER
from sanning_anchor.storage.object_backed import ObjectBackedStore
from sanning_anchor.storage.opening import OpenStore, Progress, StoreLike, open_existing, overlooked
from sanning_anchor.storage.plain import PlainLayout

Step = Callable[[], bool | None]
"""Moves one thing. False if it was there already, None if there was nothing to move."""


@dataclass
class Transfer:
    """Counts are of batches, links and plain-layout files. What is damaged is named, not moved."""

    copied: int = 0
    already_there: int = 0
    problems: list[str] = field(default_factory=list)


class _Mover:
    """Runs lanes side by side, and the steps of each lane in order."""

    def __init__(self, jobs: int, timeout: float, progress: Progress | None) -> None:
        self._timeout = timeout
        self.result = Transfer()
        self._jobs = jobs
        self._progress = progress
        self._lock = threading.Lock()
        self._done = self._total = 0
        self._stopped = False

    def run(self, *phases: Iterable[Sequence[tuple[str, Step]]]) -> Transfer:
        lanes_by_phase = [list(lanes) for lanes in phases]
        self._total = sum(len(lane) for lanes in lanes_by_phase for lane in lanes)
        for lanes in lanes_by_phase:
            if self._jobs == 1:
                for lane in lanes:
                    self._run_lane(lane)
                continue
            with ThreadPoolExecutor(self._jobs) as executor:
                try:
                    list(executor.map(self._run_lane, lanes))
                except BaseException:
                    self._stopped = True
                    raise
        return self.result

    def patiently(self, step: Step) -> bool | None:
        return Dependency("store").call(step, until(time.monotonic() + self._timeout))

    def _run_lane(self, lane: Sequence[tuple[str, Step]]) -> None:
        for name, step in lane:
            if self._stopped:
                return
            try:
                copied, problem = self.patiently(step), None
            except DamagedError as error:
                copied, problem = None, f"{name}: {error}"
            with self._lock:
                if problem:
                    self.result.problems.append(problem)
                self.result.copied += copied is True
                self.result.already_there += copied is False
                self._done += 1
                if self._progress:
                    self._progress(self._done, self._total)


def _whole(source: LogStore, ref: BatchRef) -> Batch:
    """A copy must not make a damaged store look sound."""
    if ref.problem:
        raise DamagedError(ref.problem)
    batch = source.read(ref)
    if batch.problems:
        raise DamagedError(batch.problems[0])
    return batch


def _in_order(source: LogStore, selection: Selection) -> list[BatchRef]:
    refs = list(source.find(selection))
    refs += overlooked(source, selection, refs) if refs else ()
    return sorted(refs, key=lambda ref: (ref.writer, ref.number))


def _batch_lanes(
    source: LogStore, destination: LogStore, agent: str | None
) -> Iterable[Sequence[tuple[str, Step]]]:
    """Each writer's batches go in order, so an interrupted copy has no hole."""
    refs = _in_order(source, Selection(agent=agent))
    if not refs:
        return []
    since = min(ref.start for ref in refs) or None
    held = {(ref.writer, ref.number) for ref in destination.find(Selection(agent, start=since))}

    def step(ref: BatchRef) -> Step:
        def move() -> bool:
            if (ref.writer, ref.number) in held and not ref.problem:
                return False
            destination.append(_whole(source, ref))
            return True

        return move

    lanes = defaultdict(list)
    for ref in refs:
        lanes[ref.writer].append((ref.name, step(ref)))
    return lanes.values()


def _place_parked(destination: ChainStore, link: Link) -> bool:
    """A parked link goes to the end of the chain that it was meant for."""
    chain = parse_link(link.data)[0].chain
    held = [each for each in destination.links(chain) if each.chain == chain]
    if any(each.data == link.data for each in held):
        return False
    number = max((each.number + 1 for each in held), default=0)
    while not won(destination, Link(chain, number, link.data)):
        number += 1
    return True


def _link_lanes(
    links: list[Link], destination: ChainStore | None, prefix: str
) -> Iterable[Sequence[tuple[str, Step]]]:
    if not links or destination is None:
        return []
    held = {}
    if not all(is_parked(link.chain) for link in links):
        held = {(link.chain, link.number): link.data for link in destination.links(prefix)}

    def step(link: Link) -> Step:
        def move() -> bool:
            if link.problem:
                raise DamagedError(link.problem)
            if is_parked(link.chain):
                return _place_parked(destination, link)
            if held.get((link.chain, link.number)) == link.data:
                return False
            if not won(destination, link):
                raise DamagedError(
                    "the destination holds another link there: it has its own history"
                )
            return True

        return move

    lanes = defaultdict(list)
    for link in sorted(links, key=lambda link: link.number):
        lanes[link.chain].append((f"link {link.number} of {link.chain}", step(link)))
    return lanes.values()


def _plain_destination(destination: OpenStore) -> PlainLayout:
    if not isinstance(destination.logs, ObjectBackedStore):
        raise UsageError(
            "the plain layout has no checkpoints, so only a folder or bucket can hold it"
        )
    layout = PlainLayout(destination.logs.objects)
    layout.objects.put_if_absent(PLAIN_LAYOUT.marker_key, PLAIN_MARKER)
    return layout


def _plain_lanes(source: OpenStore, destination: OpenStore) -> Iterable[Sequence[tuple[str, Step]]]:
    if source.plain is None:
        return []
    origin, target = source.plain, _plain_destination(destination)

    def step(stored: StoredObject) -> Step:
        def move() -> bool:
            if stored.key.startswith(plain.LOSSES):
                return target.put(stored.key, origin.small(stored.key, stored.version) or b"")
            entry, problems = origin.read(stored, Depth.CONTENTS)
            if problems:
                raise DamagedError(problems[0])
            return target.write_entry(entry)

        return move

    listed = (*origin.list(plain.LOSSES), *origin.list(plain.ENVELOPES))
    return [[(stored.key, step(stored))] for stored in listed]


def copy(
    source: StoreLike,
    destination: StoreLike,
    *,
    agent: str | None = None,
    jobs: int = 8,
    timeout: float = 30,
    progress: Progress | None = None,
) -> Transfer:
    """Adds to `destination` what it lacks: batches, then the chain store's links.

    A write that is throttled or cut off is retried for `timeout` seconds.
    """
    mover = _Mover(jobs, timeout, progress)
    prefix = chains_prefix(agent)
    with (
        open_existing(source) as origin,
        open_existing(destination, may_be_empty=True) as target,
    ):
        if origin.plain is None or origin.marker is not None:
            mover.patiently(lambda: call_optional(target.logs, "prepare"))
        # Read first and written last, so that no head arrives ahead of its batch.
        links = list(origin.chains.links(prefix)) if origin.chains is not None else []
        return mover.run(
            _batch_lanes(origin.logs, target.logs, agent),
            _plain_lanes(origin, target),
            _link_lanes(links, target.chains, prefix),
        )


def export(
    source: StoreLike,
    destination: StoreLike,
    *,
    jobs: int = 8,
    timeout: float = 30,
    progress: Progress | None = None,
) -> Transfer:
    """Writes every record of `source` in the plain layout, which Sanning's own tools read."""
    with (
        open_existing(source) as origin,
        open_existing(destination, may_be_empty=True) as target,
    ):
        if target.marker is not None:
            raise UsageError("the destination is a store of batches; export to a folder of its own")
        layout = _plain_destination(target)

        def step(ref: BatchRef) -> Step:
            return lambda: layout.write(_whole(origin.logs, ref))

        refs = _in_order(origin.logs, Selection())
        batches = [[(ref.name, step(ref))] for ref in refs]
        return _Mover(jobs, timeout, progress).run(batches, _plain_lanes(origin, target))
