"""The promises of `LogStore`, as tests."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

import msgspec

from sanning_anchor._support.retrying import retried
from sanning_anchor.errors import DamagedError, StoreError, StoreUnavailableError
from sanning_anchor.formats.batch import Batch, Entry
from sanning_anchor.formats.statement import Signed
from sanning_anchor.plugins.protocols import Depth, Drainable, LogStore, Selection
from sanning_anchor.testing.samples import SampleWriter, race

_ODD_CONTENTS = (
    *(b"", b"\0", b"\n", b"null", b'"quoted"', b'{"a":\n1}', b"{\xff\xfe", b"\r\n", b"\\x00"),
    *(b'{"a":"\\u0000\\ud83d","n":1.0e2}', "é😀".encode(), bytes(range(256)), None),
)


def _stored(store: LogStore, selection: Selection | None = None) -> list[Batch]:
    refs = store.find(selection or Selection())
    return [store.read(ref) for ref in sorted(refs, key=lambda ref: (ref.writer, ref.number))]


def _assert_same(read: list[Batch], written: list[Batch]) -> None:
    assert len(read) == len(written), f"{len(written)} batches were stored and {len(read)} found"
    for got, wanted in zip(read, written, strict=True):
        assert not got.problems, f"an untouched batch has problems: {got.problems}"
        assert got.signed == wanted.signed, "a checkpoint came back changed"
        assert got.index_bytes == wanted.index_bytes, "an index came back changed"
        # Compared outside the `assert`, as pytest would take hours to show how megabytes differ.
        pairs = enumerate(zip_longest(got.entries, wanted.entries))
        changed = [position for position, (back, sent) in pairs if back != sent]
        assert not changed, "the entries at these positions came back changed"


def _with_content(batch: Batch, content: bytes) -> Batch:
    """Another batch of the same name."""
    return replace(batch, entries=[batch.entries[0]._replace(content=content)])


def _is_accepted(store: LogStore, batch: Batch) -> bool:
    """Retries as a writer does, since a race may first end in "try again"."""
    try:
        retried(lambda: store.append(batch), 3)
    except StoreUnavailableError as error:
        raise AssertionError(f"a refusal that no retry cures is a StoreError: {error!r}") from None
    except StoreError:
        return False
    return True


class LogStoreConformance:
    """Needs a fixture `log_store`: an empty store for each test, ready to be read."""

    many = 1050
    """More than one page of a listing."""

    def test_an_empty_store_finds_nothing(self, log_store: LogStore) -> None:
        assert not list(log_store.find(Selection()))

    def test_a_batch_comes_back_byte_for_byte(self, log_store: LogStore) -> None:
        writer = SampleWriter("Odd.agent:id")
        names = {"gen_ai": {"tool": {"name": "a\0'b\"%s😀"}, "request": {"model": 1e-7}}}
        written = [
            writer.batch(_ODD_CONTENTS, run_id=str(uuid.uuid4()), metadata=names),
            writer.batch([]),
            writer.batch([random.Random(1).randbytes(6 * 2**20)]),
        ]
        for batch in written:
            log_store.append(batch)
        _assert_same(_stored(log_store), written)

    def test_a_ref_tells_of_its_checkpoint(self, log_store: LogStore) -> None:
        batch = SampleWriter().batch()
        log_store.append(batch)
        (ref,) = log_store.find(Selection())
        checkpoint = batch.checkpoint
        assert (ref.writer, ref.number) == (checkpoint.writer, checkpoint.batch)
        assert (ref.start, ref.end) == (checkpoint.interval_start, checkpoint.interval_end)
        assert ref.problem is None

    def test_a_listed_label_is_the_batchs_own(self, log_store: LogStore) -> None:
        """A store need not list labels."""
        batch = SampleWriter().batch(run_id=str(uuid.uuid4()), case_id="4471")
        log_store.append(batch)
        (ref,) = log_store.find(Selection())
        assert ref.label in (None, batch.label)

    def test_a_batch_that_is_not_there_is_damage(self, log_store: LogStore) -> None:
        log_store.append(SampleWriter().batch())
        (ref,) = log_store.find(Selection())
        absent = ref._replace(name=ref.name + "0", number=10, version=None)
        for depth in Depth:
            try:
                log_store.read(absent, depth)
            except DamagedError:
                continue
            except Exception as error:
                raise AssertionError(f"verify needs a DamagedError, and got {error!r}") from None
            raise AssertionError("a batch that was never stored was read")

    def test_a_drainable_store_removes_only_that_batch(self, log_store: LogStore) -> None:
        """A store need not be `Drainable`."""
        if isinstance(log_store, Drainable):
            writer = SampleWriter()
            first, second, third = (writer.batch() for _ in range(3))
            log_store.append(first)
            (ref,) = log_store.find(Selection())
            log_store.append(second)
            for _ in range(2):
                log_store.remove_batch(ref)
                log_store.tidy()
            log_store.append(third)
            _assert_same(_stored(log_store), [second, third])

    def test_shallow_reads_leave_content_out(self, log_store: LogStore) -> None:
        batch = SampleWriter().batch([b"{}"] * 400)
        log_store.append(batch)
        (ref,) = log_store.find(Selection())
        _assert_same([log_store.read(ref, Depth.INDEX)], [replace(batch, entries=[])])
        without_content = [Entry(entry.envelope, entry.record, None) for entry in batch.entries]
        _assert_same(
            [log_store.read(ref, Depth.RECORDS)], [replace(batch, entries=without_content)]
        )

    def test_appending_again_stores_nothing_twice(self, log_store: LogStore) -> None:
        batch = SampleWriter().batch()
        log_store.append(batch)
        log_store.append(batch)
        _assert_same(_stored(log_store), [batch])

    def test_racing_retries_store_a_batch_once(self, log_store: LogStore) -> None:
        writer = SampleWriter()
        written = [writer.batch([b"{}"] * 20) for _ in range(5)]
        race(8, lambda _: list(map(log_store.append, written)))
        _assert_same(_stored(log_store), written)

    def test_a_stored_batch_is_never_replaced(self, log_store: LogStore) -> None:
        batch = SampleWriter().batch([b"first"])
        log_store.append(batch)
        accepted = _is_accepted(log_store, _with_content(batch, b"other"))
        assert not accepted, "another batch of the same name was not refused"
        _assert_same(_stored(log_store), [batch])

    def test_one_of_racing_namesakes_is_accepted(self, log_store: LogStore) -> None:
        batch = SampleWriter().batch()
        rivals = [_with_content(batch, b"racer %d" % racer) for racer in range(8)]
        accepted = race(8, lambda racer: _is_accepted(log_store, rivals[racer]))
        assert accepted.count(True) == 1, f"{accepted.count(True)} batches took one name"
        _assert_same(_stored(log_store), [rivals[accepted.index(True)]])

    def test_a_reader_never_sees_part_of_a_batch(self, log_store: LogStore) -> None:
        writer = SampleWriter()
        written = [writer.batch([random.Random(n).randbytes(2000)] * 100) for n in range(10)]
        finished = threading.Event()

        def watch() -> None:
            seen: set[str] = set()
            while not finished.is_set():
                for ref in log_store.find(Selection()):
                    if ref.name not in seen:
                        seen.add(ref.name)
                        _assert_same([log_store.read(ref)], [written[ref.number]])

        with ThreadPoolExecutor(1) as executor:
            watcher = executor.submit(watch)
            try:
                for batch in written:
                    log_store.append(batch)
            finally:
                finished.set()
            watcher.result()

    def test_racing_writers_all_arrive_past_a_page(self, log_store: LogStore) -> None:
        def write(_: int) -> list[tuple[str, int]]:
            writer = SampleWriter()
            batches = [writer.batch() for _ in range(self.many // 6 + 1)]
            for batch in batches:
                log_store.append(batch)
            return [(batch.checkpoint.writer, batch.checkpoint.batch) for batch in batches]

        written = sorted(name for names in race(6, write) for name in names)
        assert sorted((ref.writer, ref.number) for ref in log_store.find(Selection())) == written

    def test_a_period_finds_only_that_period(self, log_store: LogStore) -> None:
        writer = SampleWriter()
        times = [f"2027-01-{day:02}T{hour:02}:00:00.000Z" for day in (1, 2, 9) for hour in (0, 23)]
        written = [writer.batch(time=moment) for moment in times]
        for batch in written:
            log_store.append(batch)
        _assert_same(_stored(log_store, Selection(start=times[1], end=times[3])), written[1:4])
        _assert_same(_stored(log_store, Selection(start=times[4])), written[4:])
        _assert_same(_stored(log_store, Selection(end=times[0])), written[:1])

    def test_a_period_finds_a_batch_that_reaches_into_it(self, log_store: LogStore) -> None:
        start, midnight, end = (
            f"2027-01-{hour}:00:00.000Z" for hour in ("01T23", "02T00", "02T01")
        )
        writer = SampleWriter()
        batch = writer.batch(time=start)
        longer = msgspec.structs.replace(batch.checkpoint, interval_end=end)
        batch = replace(batch, signed=Signed.of("checkpoint", longer, writer.sign))
        log_store.append(batch)
        for first, last in ((None, start), (midnight, midnight), (end, None)):
            _assert_same(_stored(log_store, Selection(start=first, end=last)), [batch])

    def test_selections_miss_no_batch(self, log_store: LogStore) -> None:
        run, lost_run = str(uuid.uuid4()), str(uuid.uuid4())
        writer = SampleWriter("one")
        plain = SampleWriter("two").batch(case_id="4471")
        of_run = writer.batch(run_id=run, case_id="a_b")
        named = writer.batch(run_id="Not%a_uuid")
        losing = writer.batch([], lost_from=(lost_run, "lost-case"))
        for batch in (plain, of_run, named, losing):
            log_store.append(batch)
        for selection, wanted in (
            (Selection(agent="two"), plain),
            (Selection(case="4471"), plain),
            (Selection(runs=(run,)), of_run),
            (Selection(runs=("nothing", run[:5])), of_run),
            (Selection(agent="one", runs=(run[:15],), case="a_b"), of_run),
            (Selection(runs=("Not%a",)), named),
            (Selection(runs=(lost_run,)), losing),
            (Selection(case="lost-case"), losing),
        ):
            found = [batch.signed for batch in _stored(log_store, selection)]
            assert wanted.signed in found, f"{selection} missed a batch"
