"""A folder that is listed while it is written can show an object, yet not an earlier one."""

import pytest

from sanning_anchor import Filters, bundle, copy, export, heads
from sanning_anchor.testing import MemoryStore
from tests.audit.forging import batches_of
from tests.audit.scenes import VERIFIED, a_moment, judged, keys_of, whole_run
from tests.support.trail import KEY, anchorer_on


def overlooking(store, key):
    """The first listing that would show `key` misses it."""
    whole, missed = store.objects.list, []

    def list_objects(prefix, *bounds):
        if key.startswith(prefix) and not missed:
            missed.append(key)
            return [each for each in whole(prefix) if each.key != key]
        return whole(prefix)

    store.objects.list = list_objects
    return store


def copied(store, move=copy):
    move(store, twin := MemoryStore())
    return twin


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("read", ["whole", "case", "copy", "export", "bundle"])
def test_an_overlooked_batch_is_not_taken_for_removed(store, scene, tmp_path, read, position):
    run = scene.runs[1]
    overlooking(store, batches_of(store, run)[position][0])
    verdict = {
        "whole": lambda: judged(store)[0],
        "case": lambda: judged(store, case="5000")[0],
        "copy": lambda: judged(copied(store))[0],
        "export": lambda: judged(copied(store, export), run=run)[0],
        "bundle": lambda: bundle(store, tmp_path / "pack.zip", Filters(run=run), keys=KEY).verdict,
    }
    assert verdict[read]() == "verified"


@pytest.mark.parametrize("chain", ["/leases/", "/named/"])
@pytest.mark.parametrize("position", [0, 1])
def test_an_overlooked_link_is_not_taken_for_removed(store, chain, position):
    assert judged(overlooking(store, keys_of(store, chain)[position])) == VERIFIED


def test_a_writer_may_come_and_go_while_heads_are_expected(store):
    expected, find = heads(store), store.find

    def find_later(selection):
        store.find = find
        a_moment()
        with anchorer_on(store) as anchorer:
            whole_run(anchorer)
            anchorer.anchor(b"payout", chain="ledger")
        return find(selection)

    store.find = find_later
    assert judged(store, expect=expected) == VERIFIED
    del store.objects.data[keys_of(store, "/leases/")[-1]]
    a_moment()
    assert judged(store, expect=expected) == ("incomplete", {"missing_link"})
