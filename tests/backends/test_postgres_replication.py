"""A real primary and its standby."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sanning_anchor import (
    Link,
    StoreError,
    StoreUnavailableError,
    copy,
    doctor,
    open_key_store,
    open_log_store,
)
from sanning_anchor.testing import MemoryStore, SampleWriter
from sanning_anchor_backends.postgres import writing
from tests.audit.scenes import Run, a_moment, judged, keys_of, whole_run
from tests.backends.test_postgres_faults import contents
from tests.support.postgres import either, running_postgres, running_standby, sql
from tests.support.servers import eventually
from tests.support.trail import anchorer_on, assert_verified

WAITING = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
CLOSING_HEADS = """select 1 from sanning_anchor.links where position('"final":true' in data) > 0"""


@pytest.fixture
def pair():
    with running_postgres() as primary, running_standby(primary) as standby:
        yield primary, standby


def catch_up(primary, standby):
    ((written,),) = sql(primary.url(), "select pg_current_wal_lsn()::text")
    eventually(lambda: sql(standby.url(), "select pg_last_wal_replay_lsn() >= %s", [written])[0][0])


def fail_over(primary, stopped_standby):
    primary.stop(crash=True)
    stopped_standby.start()
    sql(stopped_standby.url(), "select pg_promote()")


def replication(url):
    return next(each for each in doctor(url).protections if each.name == "synchronous replication")


def test_no_write_returns_until_the_synchronous_standby_has_it(pair):
    primary, standby = pair
    url, batch = primary.url(), SampleWriter().batch([b"kept"])
    logs, keys = open_log_store(url), open_key_store(url + "?schema=keys")
    logs.prepare()
    keys.put("a/erased", b"old")
    eventually(lambda: "a failover can lose" in replication(url).detail)
    sql(url, "alter system set synchronous_standby_names = '*'")
    sql(url, "select pg_reload_conf()")
    eventually(lambda: sql(url, "select 1 from pg_stat_replication where sync_state = 'sync'"))
    assert replication(url).state == "on"
    standby.stop()
    writes = [
        lambda: logs.append(batch),
        lambda: logs.create(Link("a/chain", 0, b"link")),
        lambda: keys.put("a/new", b"new"),
        lambda: keys.delete("a/erased"),
    ]

    def ended(attempt, how):
        sql(url, f"select {how}(pid) from ({WAITING}) as waiting")
        time.sleep(0.05)
        return attempt.done()

    with ThreadPoolExecutor(1) as executor:
        for write in writes:
            for how in ("pg_terminate_backend", "pg_cancel_backend", "pg_terminate_backend"):
                attempt = executor.submit(write)
                eventually(lambda: ended(attempt, how))  # noqa: B023
                assert isinstance(attempt.exception(), StoreUnavailableError)
    standby.start()
    for write in writes:
        write()
    primary.stop(crash=True)
    sql(standby.url(), "select pg_promote()")
    assert contents(standby.url()) == [b"kept"]
    assert sql(standby.url(), "select data from sanning_anchor.links") == [(b"link",)]
    assert sql(standby.url(), "select name from keys.keys") == [("a/new",)]


def test_batches_that_are_sent_together_arrive_all_or_none(postgres_url):
    writer = SampleWriter()
    batches = [writer.batch([b"%d" % number]) for number in range(9)]
    with closing(open_log_store(postgres_url)) as store:
        store.prepare()
        sql(
            postgres_url,
            f"alter table {store._schema}.batches add constraint cut check (batch < 8)",
        )
        ((append_all,),) = store.append_rounds(batches)
        with pytest.raises(StoreError, match="cut"):
            append_all()
        assert contents(postgres_url) == []
        sql(postgres_url, f"alter table {store._schema}.batches drop constraint cut")
        store.append(batches[0])
        append_all()
    assert contents(postgres_url) == [b"%d" % number for number in range(9)]


def test_a_writer_sends_again_what_a_failover_lost(pair, caplog):
    primary, standby = pair
    url = either(*pair)
    with (
        anchorer_on(url) as anchorer,
        closing(open_key_store(url + "&schema=keys")) as keys,
        closing(open_key_store(url + "&schema=keys")) as eraser,
    ):
        anchorer.anchor(b"0", chain="ledger")
        keys.put("a/erased", b"key")
        eraser.delete("a/erased")
        catch_up(primary, standby)
        standby.stop()
        for number in range(1, 4):
            assert anchorer.anchor(b"%d" % number, chain="ledger").status == "delivered"
        keys.put("a/lost", b"key")
        fail_over(primary, standby)
        assert contents(url) == [b"0"]
        assert anchorer.anchor(b"4", chain="ledger").status == "delivered"
        keys.put("a/later", b"key")
        assert sorted(keys.names("")) == ["a/later", "a/lost"]
    assert assert_verified(url).records == 5
    assert "they were sent again" in caplog.text
    assert "ERROR" not in caplog.text


def test_claims_whose_places_were_taken_after_a_failover_are_only_missing(pair):
    primary, standby = pair
    with anchorer_on(url := either(*pair), lease=0.1) as anchorer:
        catch_up(primary, standby)
        standby.stop()
        for _ in range(3):
            anchorer.anchor(b"before")
            time.sleep(0.1)
        eventually(lambda: len(sql(url, CLOSING_HEADS)) == 3)
        fail_over(primary, standby)
        with anchorer_on(url) as other:
            other.anchor(b"first on the new primary")
        anchorer.anchor(b"after")
    assert judged(url) == ("incomplete", {"missing_link"})
    assert len(contents(url)) == 5


@pytest.mark.parametrize("separate", [False, True])
def test_a_loss_beyond_what_the_writer_keeps_is_signed(pair, monkeypatch, separate):
    primary, standby = pair
    monkeypatch.setattr(writing, "KEPT_BYTES", 16_000)
    url, chains = either(*pair), {"chain_store": MemoryStore()} if separate else {}
    with anchorer_on(url, lease=0.3, delegate=separate, **chains) as anchorer:
        before, spanning = whole_run(anchorer, "1"), Run(anchorer, "2").cut()
        anchorer.anchor(b"0", chain="ledger")
        catch_up(primary, standby)
        standby.stop()
        whole_run(anchorer, "3")
        for number in range(8):
            time.sleep(0.06)
            spanning.tool().cut()
            anchorer.anchor(b"%d" % number, chain="ledger")
        copy(url, old_primary := MemoryStore())
        fail_over(primary, standby)
        spanning.tool().cut()
        later = a_moment()
        spanning.end()
        anchorer.anchor(b"last", chain="ledger")
    assert {(gap.event_type, gap.status) for gap in anchorer.gaps} == {
        ("lost_batches", "undelivered")
    }
    assert "the log store lost batches" in anchorer.health().last_error
    copy(url, twin := MemoryStore(), agent="claims-triage")
    for store in (url, twin):
        for asked in ({}, {"case": "2"}, {"case": "3"}, {"run": spanning.id}, {"tool": "lookup"}):
            verdict, kinds = judged(store, **asked, **chains)
            assert (verdict, "absent_batch" in kinds) == ("incomplete", True), asked
        assert judged(store, start=later, **chains)[0] != "failed"
        assert judged(store, run=before.id, **chains)[0] != "failed"
    copy(old_primary, url)
    assert_verified(url, **chains)
    del twin.objects.data[keys_of(twin, "_0000000000_")[0]]
    assert judged(twin, **chains)[0] == "failed"
