"""A selection proves that no match is missing, on every kind of store and in both formats."""

import shutil

import pytest

from sanning_anchor import (
    Filters,
    FsLogStore,
    Selection,
    UsageError,
    bundle,
    heads,
    open_log_store,
    runs,
)
from sanning_anchor.testing import MemoryStore
from tests.audit.forging import batches_of, rewrite
from tests.audit.scenes import VECTORS, VERIFIED, Run, clone, judged, keys_of
from tests.support.trail import KEY, anchorer_on
from tests.tampering.acting import clock_at
from tests.tampering.model import in_memory

LONG_AGO = 1_780_000_000


@pytest.fixture(params=["folder", "s3_url", "gcs_url", "postgres_url"])
def stored(request, tmp_path):
    """Puts what a store in memory holds, forged or not, into a real store, and returns its URL."""
    url = (
        tmp_path / "store" if request.param == "folder" else request.getfixturevalue(request.param)
    )

    def put(memory):
        store = open_log_store(url)
        if request.param == "postgres_url":
            for ref in memory.find(Selection()):
                store.append(memory.read(ref))
            for link in memory.links():
                store.create(link)
        else:
            for key, data in memory.objects.data.items():
                store.objects.put_if_absent(key, data)
        store.close()
        return url

    return put


@pytest.fixture(scope="module")
def honest():
    """Three writers. The middle one has three runs of a case, and a named chain, among others."""
    store, runs = MemoryStore(), []
    with clock_at(LONG_AGO):
        for cases in (["first"], ["a", "4471", "b", "4471", "c", "4471", "d"], ["last"]):
            with anchorer_on(store) as anchorer:
                runs += [Run(anchorer, case).tool(name=f"tool {case}").end().id for case in cases]
                for word in ("approved", "REVOKED", "paid") if len(cases) > 1 else ():
                    anchorer.anchor(
                        word.encode(), case_id="5000", chain="ledger", metadata={"is": word}
                    )
    return store, runs[4]


def delete_the_middle_run(store, run):
    for key, _ in batches_of(store, run):
        del store.objects.data[key]


def hide_the_middle_run(store, run):
    for key, batch in batches_of(store, run):
        rewrite(store, key, batch, index_bytes=batch.index_bytes.replace(b"4471", b"4472"))


def remove_the_middle_writer(store, run, with_its_claim=True):
    writer = batches_of(store, run)[0][1].checkpoint.writer
    for key in keys_of(store, writer) + keys_of(store, "/leases/")[1:2] * with_its_claim:
        del store.objects.data[key]


def test_an_honest_store_proves_every_selection(honest, stored):
    url = stored(honest[0])
    for selection in (
        {"case": "4471"},
        {"case": "5000"},
        {"tool": "tool 4471"},
        {"start": "2026-01-01"},
    ):
        assert judged(url, **selection) == VERIFIED
    listed = runs(url, Filters(case="4471"), keys=KEY)
    assert (listed.verification.verdict, len(listed.runs)) == ("verified", 3)
    with pytest.raises(UsageError, match="no record matches"):
        runs(url, Filters(case="nope"), keys=KEY)


@pytest.mark.parametrize(
    "forge", [delete_the_middle_run, hide_the_middle_run, remove_the_middle_writer]
)
def test_a_case_that_lacks_a_run_fails(honest, stored, forge, tmp_path):
    forge(store := clone(honest[0]), honest[1])
    url, case = stored(store), Filters(case="4471")
    assert judged(url, case="4471")[0] == judged(url, tool="tool 4471")[0] == "failed"
    assert runs(url, case, keys=KEY).verification.verdict == "failed"
    result = bundle(url, tmp_path / "pack.zip", case, keys=KEY)
    assert (result.verdict, result.written) == ("failed", (tmp_path / "pack.zip").exists())


def test_a_record_deleted_from_a_named_chain_or_a_renamed_tool_fails(honest, stored):
    store = clone(honest[0])
    for ref in list(store.find(Selection())):
        batch = store.read(ref)
        if any(b"REVOKED" in each.record for each in batch.entries):
            without_revoked = clone(honest[0])
            del without_revoked.objects.data[ref.name]
        elif honest[1] in batch.index.runs:
            edited = [
                each._replace(record=each.record.replace(b"tool 4471", b"tool 4472"))
                for each in batch.entries
            ]
            rewrite(store, ref.name, batch, entries=edited)
    assert judged(without_revoked, case="5000") == ("failed", {"missing_batch"})
    assert judged(stored(store), tool="tool 4471") == ("failed", {"altered"})


def test_expected_heads_never_improve_on_a_writer_that_cannot_be_at_work(honest, stored):
    store, older = clone(honest[0]), heads(honest[0])
    older["heads"] = sorted(older["heads"], key=lambda head: head["checkpoint"]["interval_end"])[:1]
    remove_the_middle_writer(store, honest[1], with_its_claim=False)
    url = stored(store)
    for expect in (None, older, heads(url)):
        assert judged(url, expect=expect)[0] == "incomplete"


@pytest.mark.parametrize("source", ["format 1", "format 2"])
def test_a_batch_renamed_to_another_bloom_filter_fails(honest, source):
    store = clone(honest[0]) if source == "format 2" else in_memory(VECTORS / "format-1" / "store")
    ref = sorted(store.find(Selection(case="4471")), key=lambda ref: ref.number)[-1]
    words = ref.name.removesuffix(".zst").split("_")
    words[6] = "0" * len(words[6])
    store.objects.data["_".join(words) + ".zst"] = store.objects.data.pop(ref.name)
    assert ref.name not in [each.name for each in store.find(Selection(case="4471"))]
    assert judged(store, case="4471")[0] == "failed"


class OnlyLogs:
    """A store with nothing but the methods of `LogStore`, which lists no labels."""

    def __init__(self, store):
        self.append, self.read = store.append, store.read
        self.find = lambda selection: [ref._replace(label=None) for ref in store.find(selection)]


def test_a_store_with_no_chain_store_cannot_show_that_no_writer_is_missing(honest):
    store = clone(honest[0])
    assert judged(OnlyLogs(store), chain_store=store, case="4471") == VERIFIED
    assert judged(OnlyLogs(store), run=honest[1]) == VERIFIED
    delete_the_middle_run(lacking := clone(store), honest[1])
    assert judged(OnlyLogs(lacking), case="4471")[0] == "failed"
    remove_the_middle_writer(store, honest[1])
    assert judged(OnlyLogs(store)) == ("incomplete", {"no_chain_store"})


def test_removing_the_last_writer_of_format_1_shows_in_the_claims_of_format_2(tmp_path):
    shutil.copytree(VECTORS / "format-1" / "store", tmp_path / "store")
    with anchorer_on(FsLogStore(tmp_path / "store")) as anchorer:
        anchorer.anchor(b"upgraded")
    store = in_memory(tmp_path / "store")
    assert judged(store) == VERIFIED
    for key in (
        keys_of(store, "0fa9aaeadbe4d692")
        + keys_of(store, "/writers/")[1:]
        + keys_of(store, "/named/")
    ):
        del store.objects.data[key]
    assert "missing_writer" in judged(store)[1] & judged(store, start="2020-01-01")[1]
