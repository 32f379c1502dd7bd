"""URLs, migrations, roles and `protections`."""

import pickle
import shutil
import subprocess
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from urllib.parse import quote

import pytest

from sanning_anchor import (
    ConfigurationError,
    FsLogStore,
    Selection,
    StoreError,
    StoreUnavailableError,
    UsageError,
    copy,
    open_log_store,
)
from sanning_anchor.testing import SampleWriter
from tests.support.postgres import (
    POLICIES,
    database_of,
    new_role,
    on_port,
    psql,
    running_postgres,
    sql,
)
from tests.support.servers import free_port, program
from tests.support.trail import anchorer_on

ODD_PASSWORDS = [
    *("hunter2", "hun@ter2", "hun/ter2", "hun#ter2", "hun?ter2", "hun:ter2", "12345/hunter2"),
    *("hun ter2", "hun%ter2", "hun%abter2", "hun'\"\\ter2", "[hunter2", "hunéter2", "hun?x=@/ter2"),
]


def refusal(url):
    """The one line with which an anchorer refuses to start."""
    with pytest.raises(ConfigurationError) as raised:
        anchorer_on(url, timeout=2)
    shown = "".join(traceback.format_exception(raised.value))
    assert "hun" not in shown
    assert "ter2" not in shown
    assert "\n" not in str(raised.value)
    return str(raised.value)


def prepare(url):
    with closing(open_log_store(url)) as store:
        store.prepare()


def found(url):
    with closing(open_log_store(url)) as store:
        return list(store.find(Selection()))


def protections(url):
    with closing(open_log_store(url)) as store:
        return {each.name: each for each in store.protections()}


def states(url):
    return {name: each.state for name, each in protections(url).items()}


def has_schema(url):
    return bool(sql(url, "select 1 from pg_namespace where nspname = 'sanning_anchor'"))


def granted(url, policy):
    role, role_url = new_role(url)
    psql(url, POLICIES / f"{policy}.sql", role=role, schema="sanning_anchor")
    return role, role_url


def test_odd_passwords_work_and_never_show(postgres_url, caplog):
    caplog.set_level("DEBUG")
    for password in ODD_PASSWORDS:
        role, url = new_role(postgres_url, password, "superuser")
        escaped = quote(password, safe="")
        prepare(url)
        prepare(url.replace(password, escaped))
        prepare(f"{postgres_url}?user={role}&password={escaped}")
        assert "password authentication failed" in refusal(url.replace(password, password + "x"))
        assert "ter2" not in repr(vars(open_log_store(url))) + repr(open_log_store(url))
    assert "ter2" not in caplog.text


def test_urls_as_people_type_them(postgres_url, postgres_server):
    database, port = database_of(postgres_url), postgres_server.port
    with anchorer_on(postgres_url) as anchorer:
        anchorer.anchor(b"hello")
    for url in (
        f"  {postgres_url}/\n",
        postgres_url.replace("postgresql:", "POSTGRES:"),
        f"{postgres_url}?sslmode=disable&application_name=a@b&schema=sanning_anchor",
        f"postgresql://postgres@127.0.0.1:{free_port()},127.0.0.1:{port}/{database}",
        f"postgresql:///{database}?host=127.0.0.1&port={port}&user=postgres",
    ):
        assert found(url) == found(postgres_url) != []


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("?shema=x", "unknown option shema"),
        ("?password=hun&ter2", "write & as %26"),
        ("?schema=a;b", "the schema option"),
        ("?sslmode=sure", 'invalid sslmode value: "sure"'),
        ("?sslmode=require", "does not support SSL"),
        ("?connect_timeout=soon", "connect_timeout"),
        ("%00", "a PostgreSQL URL is"),
        ("_missing", '_missing" does not exist'),
    ],
)
def test_a_bad_url_gets_one_line(postgres_server, ending, cause):
    assert cause in refusal(new_role(postgres_server.url())[1] + ending)


def test_refusals_are_lasting_and_an_absent_server_is_not(postgres_url):
    _, url = new_role(postgres_url)
    for refused in (url, url + "_missing", url.replace("secret", "wrong")):
        with pytest.raises(StoreError) as raised:
            prepare(refused)
        assert raised.type is StoreError
    with pytest.raises(StoreUnavailableError, match="Connection refused"):
        prepare(on_port(url, free_port()))


def test_a_role_without_rights_is_told_which(postgres_url):
    role, url = new_role(postgres_url)
    assert f"which the role {role} may not do" in refusal(url)
    prepare(postgres_url)
    assert "permission denied for schema sanning_anchor" in refusal(url)
    psql(postgres_url, POLICIES / "reader.sql", role=role, schema="sanning_anchor")
    assert f"{role} lacks INSERT on batches, links, mentions, records" in refusal(url)
    sql(postgres_url, f"revoke connect on database {database_of(url)} from public")
    assert "permission denied for database" in refusal(url)


def test_a_database_that_cannot_take_records_is_refused(postgres_server, postgres_url):
    latin = postgres_server.new_database("encoding 'LATIN1' template template0")
    assert "encoded as LATIN1" in refusal(latin)
    prepare(postgres_url)
    database = database_of(postgres_url)
    sql(postgres_url, f"alter database {database} set default_transaction_read_only = on")
    assert "read-only" in refusal(postgres_url)
    assert found(postgres_url) == []


def test_owning_an_empty_schema_is_enough_to_migrate(postgres_url):
    role, url = new_role(postgres_url)
    sql(postgres_url, f"create schema trail authorization {role}")
    with anchorer_on(url + "?schema=trail") as anchorer:
        anchorer.anchor(b"hello")
    assert sql(postgres_url, "select count(*) from trail.records") == [(1,)]
    assert states(url + "?schema=trail")["this role cannot lift the triggers"] == "off"
    assert not has_schema(postgres_url)


def prepare_when_all_are_ready(url, barrier):
    barrier.wait(60)
    prepare(url)


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_sixteen_processes_migrate_at_once(postgres_url, isolation):
    database = database_of(postgres_url)
    sql(postgres_url, f"alter database {database} set default_transaction_isolation='{isolation}'")
    context = get_context("fork")
    arguments = (postgres_url, context.Barrier(16))
    racers = [context.Process(target=prepare_when_all_are_ready, args=arguments) for _ in range(16)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 16
    assert sql(postgres_url, "table sanning_anchor.sanning_migrations") == [(1,), (2,), (3,)]


def test_a_newer_schema_is_refused(postgres_url, postgres_store):
    sql(postgres_url, "insert into sanning_anchor.sanning_migrations values (99)")
    assert "schema version 99" in refusal(postgres_url)
    for read in (found, protections):
        with pytest.raises(StoreError, match=r"schema version 99.*upgrade sanning-anchor"):
            read(postgres_url)


def test_readers_create_nothing(postgres_url):
    _, url = new_role(postgres_url, options="superuser")
    with closing(open_log_store(url)) as store:
        for read in (lambda: found(url), lambda: store.head("a"), lambda: list(store.links())):
            with pytest.raises(UsageError, match=r"^there is no store at postgresql://127[^@]*$"):
                read()
    assert states(url)["write-once triggers"] == "unknown"
    assert not has_schema(postgres_url)


def test_copy_makes_its_destination_and_needs_only_the_reader_policy(postgres_url, tmp_path):
    with anchorer_on(tmp_path / "first") as anchorer:
        anchorer.anchor(b"hello", chain="ledger")
    there = copy(tmp_path / "first", postgres_url)
    back = copy(granted(postgres_url, "reader")[1], tmp_path / "second")

    assert there == back
    assert there.copied > 0
    first, second = (FsLogStore(tmp_path / name) for name in ("first", "second"))
    assert sorted(first.links()) == sorted(second.links())
    assert sorted(first.find(Selection())) == sorted(second.find(Selection()))


def test_a_pickled_store_reads_in_another_process(postgres_store):
    batch = SampleWriter().batch()
    postgres_store.append(batch)
    (ref,) = pickle.loads(pickle.dumps(postgres_store)).find(Selection())
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert executor.submit(postgres_store.read, ref).result().entries == batch.entries


def test_protections_of_each_role(postgres_url, postgres_store):
    role, url = granted(postgres_url, "writer")
    sound = dict.fromkeys(states(url), "on") | {"TLS": "off", "synchronous replication": "off"}
    assert states(url) == sound
    assert states(granted(postgres_url, "reader")[1]) == sound | {"writable by this role": "off"}
    assert states(postgres_url) == sound | {
        "this role cannot change rows": "off",
        "this role cannot lift the triggers": "off",
    }
    sql(postgres_url, f"grant update (model) on sanning_anchor.records to {role}")
    rights = protections(url)["this role cannot change rows"]
    assert rights[1:] == ("off", "it holds UPDATE on records")


@pytest.mark.parametrize(
    "change",
    [
        "alter table links disable trigger write_once",
        "alter table links enable replica trigger write_once",
        "drop trigger write_once on links",
        "create or replace trigger write_once before update on links "
        "execute function refuse_change()",
        "create or replace function refuse_change() returns trigger language plpgsql "
        "as 'begin return null; end'",
    ],
)
def test_a_lifted_trigger_shows(postgres_url, postgres_store, change):
    sql(postgres_url, f"set search_path = sanning_anchor; {change}")
    triggers = protections(postgres_url)["write-once triggers"]
    assert triggers.state == "off"
    assert "links" in triggers.detail


def test_could_not_ask_is_unknown(postgres_url, postgres_store):
    _, url = granted(postgres_url, "writer")
    sql(postgres_url, "revoke select on pg_trigger from public")
    triggers = protections(url)["write-once triggers"]
    assert triggers.state == "unknown"
    assert "permission denied" in triggers.detail


def test_tls_and_fsync_are_read_from_the_server():
    with running_postgres(fsync="off") as server:
        key, certificate = server.folder / "server.key", server.folder / "server.crt"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        shutil.chown(key, server.folder.owner())
        sql(server.url(), "alter system set ssl = on")
        server.stop()
        server.start()
        assert states(server.url()).items() >= {"TLS": "on", "fsync": "off"}.items()
