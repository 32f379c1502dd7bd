"""A real PostgreSQL server, and pgbouncer in front of it."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg.sql import quote

from sanning_anchor import open_log_store
from tests.support.servers import eventually, free_port, program, running

POLICIES = Path(__file__).parents[2] / "contrib/policies/postgres"

# Both programs refuse to run as root.
_USER = "postgres" if os.geteuid() == 0 else None
_ACCESS = (
    "host all,replication postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
)


@contextmanager
def _private_folder():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if _USER:
            shutil.chown(folder, _USER)
        yield Path(folder)


def sql(url, statement, parameters=None):
    """Runs a statement on a connection of its own, and returns its rows if it has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def psql(url, script, **variables):
    settings = [f"--variable={name}={value}" for name, value in variables.items()]
    subprocess.run([program("psql"), "-Xq", url, *settings, "-f", script], check=True)


def new_role(url, password="hunter2-secret", options=""):
    """The name of a new role with no rights, and `url` with its credentials as they are typed."""
    name = f"role_{os.urandom(4).hex()}"
    sql(url, f"create role {name} login password {quote(password)} {options}")
    return name, url.replace("postgres@", f"{name}:{password}@")


def on_port(url, port):
    return url.replace(f":{urlsplit(url).port}/", f":{port}/")


def database_of(url):
    return url.rpartition("/")[2]


class Postgres:
    """The superuser `postgres` needs no password. Every other role does."""

    def __init__(self, folder, settings):
        self.folder = folder
        self.port = free_port()
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""} | settings
        self._numbers = itertools.count()
        self._process = None

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        sql(self.url(), f"create database {name} {options}")
        return self.url(name)

    def start(self):
        command = [program("postgres"), "-D", self.folder, "-p", str(self.port)]
        command += [f"--{name}={value}" for name, value in self._settings.items()]
        self._process = subprocess.Popen(
            command, user=_USER, cwd=self.folder, stderr=subprocess.DEVNULL
        )
        eventually(self._answers, 60)

    def _answers(self):
        assert self._process.poll() is None, f"postgres exited with {self._process.returncode}"
        return psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK

    def stop(self, crash=False):
        """After a crash the server keeps only what had reached its write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None


@contextmanager
def running_postgres(**settings):
    """Yields a started `Postgres`, with stock settings (so fsync is on) but for those given."""
    with _private_folder() as folder:
        initdb = [program("initdb"), "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8"]
        subprocess.run(
            [*initdb, "--no-locale", "-N"], user=_USER, cwd=folder, check=True, capture_output=True
        )
        (folder / "pg_hba.conf").write_text(_ACCESS)
        server = Postgres(folder, settings)
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


@contextmanager
def running_standby(primary):
    """Yields a started `Postgres` that streams from `primary`."""
    with _private_folder() as folder:
        backup = [program("pg_basebackup"), "-D", folder, "-R", "-N", "-c", "fast"]
        subprocess.run([*backup, "-d", primary.url()], user=_USER, cwd=folder, check=True)
        server = Postgres(folder, {})
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


def either(primary, standby, database="postgres"):
    """A URL that leads to whichever of the two takes writes."""
    hosts = f"127.0.0.1:{primary.port},127.0.0.1:{standby.port}"
    return f"postgresql://postgres@{hosts}/{database}?target_session_attrs=read-write"


@contextmanager
def running_pgbouncer(server):
    """Yields the port of a pgbouncer that shares two connections in transaction mode."""
    port = free_port()
    with _private_folder() as folder:
        (folder / "users.txt").write_text('"postgres" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )
        with running([program("pgbouncer"), "pgbouncer.ini"], port, user=_USER, cwd=folder):
            yield port


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database, as its superuser."""
    return postgres_server.new_database()


@pytest.fixture
def postgres_store(postgres_url):
    """The store in that database, with its tables made."""
    with closing(open_log_store(postgres_url)) as store:
        store.prepare()
        yield store
