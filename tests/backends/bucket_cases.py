"""What S3 and GCS must both do. A subclass gives the fixture `site`."""

import multiprocessing
import pickle
import random
import re
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass

import pytest

import sanning_anchor
from sanning_anchor import (
    ConfigurationError,
    Link,
    Selection,
    StoreError,
    StoreUnavailableError,
    open_log_store,
)
from sanning_anchor.testing import SampleWriter
from sanning_anchor.testing.samples import race
from tests.support.fault_proxy import FaultProxy
from tests.support.servers import eventually
from tests.support.trail import KEY, SIGNER, anchorer_on

WRITES = ("PUT", "POST")


@dataclass
class Site:
    """An empty store in a versioned bucket, behind a proxy, and an administrator's hands."""

    url: str
    url_of_missing_bucket: str
    proxy: FaultProxy
    delete: Callable
    overwrite: Callable


def record(url, count=3, **options):
    with anchorer_on(url, **options) as anchorer:
        outcomes = [anchorer.anchor(b"%d" % number, chain="cases") for number in range(count)]
    assert [outcome.status for outcome in outcomes] == ["delivered"] * count


def assert_verified(url, records):
    report = sanning_anchor.verify(url, keys=[KEY])
    assert (report.verdict, report.records, list(report.findings)) == ("verified", records, [])


def refusal(url, secret="never shown"):
    """The one line with which an anchorer refuses to start."""
    with pytest.raises(ConfigurationError) as caught:
        anchorer_on(url, timeout=2)
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def states(url):
    return {each.name: each.state for each in open_log_store(url).protections()}


def run_example(page, folder):
    """The Python block of a manual page, which asserts its own result."""
    (code,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    SIGNER.save(folder / "agent.key")
    with chdir(folder):
        exec(code, {})


def _batches(store):
    return [store.read(ref).signed for ref in store.find(Selection())]


def _anchor_and_close(anchorer):
    assert anchorer.anchor(b"child").status == "delivered"
    assert anchorer.close() == []


class BucketCases:
    def test_a_put_is_one_request(self, site):
        assert open_log_store(site.url).objects.put_if_absent("key", b"data")
        assert site.proxy.count() == 1

    def test_ranges_of_empty_short_and_absent_objects(self, site):
        objects = open_log_store(site.url).objects
        assert objects.put_if_absent("empty", b"")
        assert objects.put_if_absent("odd name+%20é", b"12345")
        assert [objects.get("empty", None, length) for length in (None, 0, 9)] == [b""] * 3
        read = [objects.get("odd name+%20é", None, length) for length in (None, 0, 2, 9)]
        assert read == [b"12345", b"", b"12", b"12345"]
        assert objects.get("absent", None, 9) is None
        assert sorted(each.key for each in objects.list("")) == ["empty", "odd name+%20é"]

    def test_a_large_object_is_created_only_once(self, site):
        objects, data = open_log_store(site.url).objects, random.Random(0).randbytes(9 * 2**20)
        assert objects.put_if_absent("large", data)
        assert not objects.put_if_absent("large", data[::-1])
        assert objects.get("large") == data

    def test_a_listing_keeps_to_its_bounds_and_includes_them(self, site):
        objects = open_log_store(site.url).objects
        for day in range(1, 6):
            objects.put_if_absent(f"days/{day}/a", b"")
        site.delete("days/3/a")
        listed = objects.list("days/", "days/2/a", "days/4/a")
        assert sorted(each.key for each in listed) == ["days/2/a", "days/3/a", "days/4/a"]

    def test_folders_include_those_that_were_deleted(self, site):
        store = open_log_store(site.url)
        for name in ("kept", "gone"):
            store.create(Link(f"{name}/named/x", 0, b"link"))
        site.delete("chains/gone/named/x/000000000000.json")
        before = site.proxy.count()
        assert sorted(store.first_words()) == ["gone", "kept"]
        assert site.proxy.count() - before == 1

    def test_a_part_of_a_chain_takes_few_requests(self, site):
        store = open_log_store(site.url)
        numbers = [*range(60), 999, 1000, 1001, *range(2000, 9000, 1000)]
        store.prepare()
        race(len(numbers), lambda at: store.create(Link("a/leases", numbers[at], b"link")))
        for first, last, requests in ((7, 7, 1), (21, 23, 5), (999, 1001, 8), (8000, None, 3)):
            before = site.proxy.count()
            found = sorted(link.number for link in store.links_between("a/leases", first, last))
            assert found == [each for each in numbers if first <= each <= (last or each)]
            assert site.proxy.count() - before <= requests

    @pytest.mark.parametrize(
        "change", ["delete", "overwrite", "delete overwrite", "overwrite delete"]
    )
    def test_an_expiry_is_told_from_an_overwrite(self, site, change):
        objects = open_log_store(site.url).objects
        objects.put_if_absent("key", b"first")
        for step in change.split():
            getattr(site, step)("key")
        (listed,) = objects.list("")
        assert ("delete" in listed.problem) == (change == "delete")

    def test_stores_whose_prefixes_start_alike_are_kept_apart(self, site):
        record(site.url.replace("/trail", "/trail-2"))
        assert not list(open_log_store(site.url).objects.list(""))

    def test_a_url_as_people_type_it(self, site):
        scheme, rest = site.url.split("://")
        record(f"  {scheme.upper()}://{rest.replace('/trail', '//trail/')}\n")
        assert_verified(site.url, 3)

    def test_a_store_at_the_top_of_its_bucket(self, site):
        url = site.url.replace("/trail", "")
        record(url)
        assert_verified(url, 3)

    def test_a_missing_bucket_is_never_an_empty_store(self, site):
        url = site.url_of_missing_bucket
        assert refusal(url).endswith("no-such-bucket/trail: the bucket does not exist")
        store = open_log_store(url)
        for ask in (lambda: store.head("a/b"), store.protections, lambda: list(store.links())):
            with pytest.raises(StoreError, match="the bucket does not exist") as caught:
                ask()
            assert not isinstance(caught.value, StoreUnavailableError)

    def test_protections_write_nothing(self, site):
        assert states(site.url)["versioning"] == "on"
        assert {request.method for request in site.proxy.requests} == {"GET"}

    @pytest.mark.parametrize("fault", ["throttle", "too_many", "drop", "lose_reply"])
    def test_failed_writes_lose_nothing_and_store_nothing_twice(self, site, fault):
        with anchorer_on(site.url) as anchorer:
            for number in range(2):
                site.proxy.fail(fault, 3, WRITES)
                assert anchorer.anchor(b"%d" % number, chain="cases").status == "delivered"
                site.proxy.fail(fault, 2, WRITES)
                assert anchorer.anchor(b"on no chain").status == "delivered"
            site.proxy.fail(fault, 1, WRITES)
        assert site.proxy.faults() == [fault] * 11
        assert_verified(site.url, 4)

    @pytest.mark.parametrize("fault", ["throttle", "drop", "cut_reply"])
    def test_reads_survive_a_fault(self, site, fault):
        store, batch = open_log_store(site.url), SampleWriter().batch()
        store.append(batch)
        site.proxy.fail(fault, 1)
        (ref,) = store.find(Selection())
        site.proxy.fail(fault, 1)
        assert store.read(ref).entries == list(batch.entries)
        assert site.proxy.faults() == [fault] * 2

    def test_throttling_at_construction_is_outlasted(self, site):
        site.proxy.fail("throttle", 10, WRITES)
        record(site.url)
        assert_verified(site.url, 3)

    def test_a_spool_is_drained_when_the_bucket_is_back(self, site, tmp_path):
        with anchorer_on(site.url, spool=tmp_path / "spool") as anchorer:
            site.proxy.fail("drop", methods=WRITES)
            assert anchorer.anchor(b"during").status == "buffered"
            site.proxy.heal()
            eventually(lambda: any(open_log_store(site.url).find(Selection())))
        assert_verified(site.url, 1)

    @pytest.mark.parametrize("prefix", ["batches/", "chains/"])
    @pytest.mark.parametrize("change", ["delete", "overwrite", "delete overwrite"])
    def test_a_change_fails_verify_and_hides_nothing(self, site, prefix, change):
        record(site.url)
        key = min(each.key for each in open_log_store(site.url).objects.list(prefix))
        for step in change.split():
            getattr(site, step)(key)
        report = sanning_anchor.verify(site.url, keys=[KEY])
        assert (report.verdict, report.records) == ("failed", 3)
        (finding,) = report.findings
        assert "delete" in finding.message or "overwritten" in finding.message

    def test_versions_of_one_key_across_pages(self, site):
        objects = open_log_store(site.url).objects
        # As long as a page of the GCS stand-in.
        objects.page_size = 50
        for key in "abc":
            objects.put_if_absent(key, b"first")
        for _ in range(52):
            site.overwrite("b")
        site.delete("b")
        listed = list(objects.list(""))
        assert [(each.key, bool(each.problem)) for each in listed] == [
            ("a", False),
            ("b", True),
            ("c", False),
        ]
        assert [objects.get(each.key, each.version) for each in listed] == [b"first"] * 3

    def test_sixteen_start_at_once(self, site, caplog):
        store = open_log_store(site.url)
        site.proxy.delay = 0.05
        race(16, lambda _: store.prepare())
        assert [each[::2] for each in store.objects.list("")] == [("sanning-anchor.json", None)]
        assert "pool is full" not in caplog.text

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_fork_after_construction(self, site):
        with anchorer_on(site.url) as anchorer:
            anchorer.anchor(b"before")
            child = multiprocessing.get_context("fork").Process(
                target=_anchor_and_close, args=(anchorer,), daemon=True
            )
            child.start()
            anchorer.anchor(b"meanwhile")
            child.join(30)
            assert child.exitcode == 0
            anchorer.anchor(b"after")
        assert_verified(site.url, 4)

    def test_a_used_store_is_pickled_for_another_process(self, site):
        store, batch = open_log_store(site.url), SampleWriter().batch()
        store.append(batch)
        assert b"password" not in pickle.dumps(store)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(_batches, store).result() == [batch.signed]
