"""Broken connections, a full server, restarts, forks and exits."""

import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from sanning_anchor import Link, Selection, StoreUnavailableError, open_log_store
from sanning_anchor.testing import SampleWriter
from tests.support.postgres import database_of, new_role, on_port, running_postgres, sql
from tests.support.servers import eventually
from tests.support.tcp_proxy import proxying
from tests.support.trail import anchorer_on

ROOT = Path(__file__).parents[2]
SESSIONS = (
    "select pid from pg_stat_activity "
    "where application_name = 'sanning-anchor' and datname = current_database()"
)


def contents(url):
    with closing(open_log_store(url)) as store:
        batches = [store.read(ref) for ref in store.find(Selection())]
    assert not any(batch.problems for batch in batches)
    return sorted(entry.content for batch in batches for entry in batch.entries)


@pytest.fixture
def proxy(postgres_server):
    with proxying(postgres_server.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def lazy_server():
    """Left to itself it keeps a commit in memory for ten seconds."""
    settings = {"synchronous_commit": "off", "wal_writer_delay": "10s", "max_connections": 8}
    with running_postgres(**settings) as server:
        yield server


@pytest.mark.parametrize("fault", ["cut_request", "lose_reply"])
@pytest.mark.parametrize("call", [b".append_batch(", b".place_link("])
def test_a_broken_write_is_stored_once(postgres_url, proxy, fault, call):
    with anchorer_on(on_port(postgres_url, proxy.port)) as anchorer:
        anchorer.anchor(b"0", chain="ledger")
        eventually(lambda: sql(postgres_url, "select count(*) = 3 from sanning_anchor.links")[0][0])
        for _ in range(3):
            getattr(proxy, fault)(call)
        assert anchorer.anchor(b"1", chain="ledger").status == "delivered"
        assert not proxy.faults
    assert contents(postgres_url) == [b"0", b"1"]
    query = "select number from sanning_anchor.links where chain like '%/named/%' order by 1"
    assert sql(postgres_url, query) == [(0,), (1,)]


def test_the_reply_that_is_lost_is_that_of_the_commit(postgres_url, proxy):
    batch = SampleWriter().batch([b"once"])
    with closing(open_log_store(on_port(postgres_url, proxy.port))) as store:
        proxy.lose_reply(b".append_batch(")
        proxy.lose_reply(b".append_batch(")
        with pytest.raises(StoreUnavailableError):
            store.append(batch)
        assert contents(postgres_url) == [b"once"]
        store.append(batch)
    assert contents(postgres_url) == [b"once"]


def test_a_lost_reply_to_the_migration_does_no_harm(postgres_url, proxy):
    proxy.lose_reply(b"COMMIT")
    with anchorer_on(on_port(postgres_url, proxy.port)) as anchorer:
        anchorer.anchor(b"hello")
    assert not proxy.faults
    assert contents(postgres_url) == [b"hello"]


def test_an_append_is_one_round_trip(postgres_url, proxy):
    with closing(open_log_store(on_port(postgres_url, proxy.port))) as store:
        store.prepare()
        before = proxy.requests
        store.append(SampleWriter().batch([b"{}"] * 3))
        assert proxy.requests - before == 1


def test_a_read_outlives_its_connection_quietly(postgres_url, proxy, caplog):
    with closing(open_log_store(on_port(postgres_url, proxy.port))) as store:
        store.append(SampleWriter().batch())
        (ref,) = store.find(Selection())
        read = store.read(ref)
        sql(postgres_url, f"select pg_terminate_backend(pid, 5000) from ({SESSIONS}) as ours")
        assert store.read(ref) == read
        proxy.cut_all()
        assert store.read(ref) == read
        proxy.lose_reply(b".batches")
        assert store.read(ref) == read
    assert not proxy.faults
    assert not caplog.text


def test_too_many_connections_pass(lazy_server):
    url = lazy_server.new_database()
    role, role_url = new_role(url)
    sql(url, f"grant create on database {database_of(url)} to {role}")
    with anchorer_on(role_url) as anchorer, psycopg.connect(url, autocommit=True) as admin:
        anchorer.anchor(b"0")
        crowd = [psycopg.connect(url) for _ in range(4)]
        admin.execute(f"select pg_terminate_backend(pid, 5000) from ({SESSIONS}) as ours")
        with pytest.raises(StoreUnavailableError, match=r"connection slots|too many"):
            open_log_store(role_url).prepare()
        threading.Timer(0.3, lambda: [each.close() for each in crowd]).start()
        assert anchorer.anchor(b"1").status == "delivered"
    assert contents(url) == [b"0", b"1"]


@pytest.mark.parametrize("kind", ["batch", "link"])
def test_a_write_survives_a_crash_though_commits_are_lazy(lazy_server, kind):
    url, link = lazy_server.new_database(), Link("a/chain", 0, b"kept")
    with closing(open_log_store(url)) as store:
        store.prepare()
        sql(url, "checkpoint")
        if kind == "batch":
            store.append(SampleWriter().batch([b"kept"]))
        else:
            store.create(link)
        lazy_server.stop(crash=True)
        lazy_server.start()
        assert contents(url) + [each.data for each in store.links()] == [b"kept"]


def test_a_restart_under_load_loses_nothing(lazy_server):
    url, restarted, outcomes = lazy_server.new_database(), threading.Event(), []

    def record():
        while not restarted.is_set():
            outcomes.append(anchorer.anchor(b"%06d" % len(outcomes)))

    with anchorer_on(url) as anchorer:
        agent = threading.Thread(target=record)
        agent.start()
        eventually(lambda: len(outcomes) > 20)
        lazy_server.stop(crash=True)
        lazy_server.start()
        restarted.set()
        agent.join()
    assert {outcome.status for outcome in outcomes} == {"delivered"}
    assert contents(url) == [b"%06d" % n for n in range(len(outcomes))]


def test_a_writer_that_started_during_an_outage_migrates_later(lazy_server, tmp_path):
    url = lazy_server.new_database()
    lazy_server.stop()
    with anchorer_on(url, spool=tmp_path) as anchorer:
        lazy_server.start()
        anchorer.anchor(b"hello", chain="ledger")
    assert contents(url) == [b"hello"]


def run_quietly(script, url):
    start = "import os, sys\nfrom tests.support.trail import anchorer_on\nurl = sys.argv[1]\n"
    warnings = ["-W", "error::ResourceWarning", "-W", "ignore:This process"]
    command = [sys.executable, *warnings, "-c", start + script, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("ending", ["", "anchorer.close()"])
def test_a_fork_leaves_the_parent_its_connections(postgres_url, ending):
    script = f"""
from tests.support.postgres import sql
anchorer = anchorer_on(url)
anchorer.anchor(b"before")
sessions = set(sql(url, {SESSIONS!r}))
if os.fork() == 0:
    anchorer.anchor(b"child")
    {ending}
    sys.exit()
assert os.wait()[1] == 0
anchorer.anchor(b"parent")
assert sessions and sessions <= set(sql(url, {SESSIONS!r}))
"""
    run_quietly(script, postgres_url)
    assert contents(postgres_url) == [b"before", b"child", b"parent"]


def test_records_pending_at_exit_are_written_after_a_disconnect(postgres_url):
    script = f"""
from langchain_core.runnables import RunnableLambda
from sanning_anchor import AnchorCallbackHandler
from tests.support.postgres import sql
anchorer = anchorer_on(url)
sql(url, "select pg_terminate_backend(pid) from (" + {SESSIONS!r} + ") as ours")
handler = AnchorCallbackHandler(anchorer)
RunnableLambda(str).invoke(1, {{"callbacks": [handler]}})
"""
    run_quietly(script, postgres_url)
    assert len(contents(postgres_url)) == 3
    checkpoints = sql(postgres_url, "select checkpoint from sanning_anchor.batches order by batch")
    assert b'"final":true' in checkpoints[-1][0]


def test_a_silent_server_does_not_hold_up_close(postgres_url, proxy):
    with anchorer_on(on_port(postgres_url, proxy.port), timeout=0.5) as anchorer:
        proxy.silent = True
        assert anchorer.anchor(b"unheard").status == "undelivered"
    assert len(anchorer.gaps) == 1
