import pytest

from sanning_anchor import ConfigurationError, StoreUnavailableError, copy, verify
from tests.support.agents import QUESTION, agent_with
from tests.support.faults import FaultyStore
from tests.support.servers import eventually
from tests.support.trail import KEY, anchorer_on, assert_verified, kinds, record


def statuses(results):
    return {outcome.status for outcome in results}


@pytest.mark.parametrize("fail_closed", [False, True])
@pytest.mark.parametrize("fault", ["refuse", "down", "hang", "lose reply"])
def test_the_anchorer_drains_it_when_the_store_is_back(fault, fail_closed, store, tmp_path):
    with anchorer_on(store, spool=tmp_path, fail_closed=fail_closed, timeout=2) as anchorer:
        store.fault = store.links_fault = fault
        results = record(anchorer, agent_with(), QUESTION)
        assert statuses(results) == {"buffered"}
        assert {outcome.content for outcome in results} == {None}
        store.fault = store.links_fault = None
        eventually(lambda: statuses(results) == {"delivered"})
        assert statuses(record(anchorer, agent_with(), QUESTION)) == {"delivered"}
    assert assert_verified(store).runs == 2


def test_a_busy_writer_still_leaves_the_spool(tmp_path):
    store = FaultyStore(delay=0.005)
    with anchorer_on(store, spool=tmp_path) as anchorer:
        store.fault = "down"
        for _ in range(20):
            anchorer.anchor(content=b"x")
        store.fault = None
        eventually(
            lambda: any(anchorer.anchor(content=b"x").status == "delivered" for _ in range(50))
        )
    assert_verified(store)


@pytest.mark.parametrize("drained_by", ["copy", "the next anchorer"])
@pytest.mark.parametrize("down_from_the_start", [False, True])
def test_what_a_closed_writer_left_behind(down_from_the_start, drained_by, store, tmp_path):
    with anchorer_on(store) as earlier:
        earlier.anchor(content=b"earlier")
    with anchorer_on(store, spool=tmp_path) as anchorer:
        if not down_from_the_start:
            anchorer.anchor(content=b"before")
            eventually(lambda: len(list(store.links())) >= 4)
        store.fault = store.links_fault = "down"
        assert anchorer.anchor(content=b"during").status == "buffered"
    store.fault = store.links_fault = None
    assert kinds(verify(store, KEY)) <= {"writer_not_closed"}
    with anchorer_on(store) as later:
        later.anchor(content=b"later")

    for _ in range(2):
        if drained_by == "copy":
            assert copy(tmp_path, store).problems == []
        else:
            anchorer_on(store, spool=tmp_path).close()
        assert assert_verified(store).records == 4 - down_from_the_start


def test_a_store_that_is_down_at_the_start(store, tmp_path, monkeypatch, caplog):
    def prepare():
        raise StoreUnavailableError("connection refused")

    monkeypatch.setattr(store, "prepare", prepare)
    with pytest.raises(ConfigurationError, match="connection refused"):
        anchorer_on(store, timeout=0.1)
    with anchorer_on(store, spool=tmp_path) as anchorer:
        assert anchorer.anchor(content=b"x").status == "buffered"
        monkeypatch.undo()
    assert "starting on the spool" in caplog.text
    assert_verified(store)


def test_with_both_down_it_is_a_gap(store):
    spool = FaultyStore()
    with anchorer_on(store, spool=spool) as anchorer:
        store.fault = spool.fault = "refuse"
        assert anchorer.anchor(content=b"x").status == "undelivered"
        store.fault = None
    assert kinds(verify(store, KEY)) == {"lost"}


def test_a_failing_spool_costs_nothing_while_the_store_is_merely_unsteady(store):
    spool = FaultyStore()
    with anchorer_on(store, spool=spool) as anchorer:
        spool.fault, store.fault = "refuse", "down"
        store.only = lambda batch: store.attempts < 3
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert_verified(store)
