"""Applies the numbered migrations, and says whether a database is fit to write to."""

from functools import cache
from importlib.resources import files

from psycopg.errors import InsufficientPrivilege

from sanning_anchor import StoreError
from sanning_anchor_backends.postgres.address import Address
from sanning_anchor_backends.postgres.pool import Connection

EVIDENCE_TABLES = ("batches", "links", "mentions", "records")

_MIGRATION_LOCK = int.from_bytes(b"sanning1")
# The catalogue's own tables, as its caches may not yet show what the lock's last holder made.
TABLES = """
    pg_class as tables join pg_namespace as schemas
    on schemas.oid = relnamespace and nspname = %(schema)s and relname = any(%(tables)s)
"""


@cache
def migrations() -> list[str]:
    folder = files(__package__) / "migrations"
    scripts = sorted((each for each in folder.iterdir() if each.name.endswith(".sql")), key=str)
    return [script.read_text("utf-8") for script in scripts]


def version(connection: Connection, address: Address) -> int:
    """0 where there is no store. Raises `StoreError` on a version newer than ours."""
    place = {"schema": address.schema, "tables": ["sanning_migrations"]}
    if not connection.execute(f"select 1 from {TABLES}", place).rowcount:
        return 0
    ((found,),) = connection.execute(
        f'select coalesce(max(version), 0) from "{address.schema}".sanning_migrations'
    )
    if found > len(migrations()):
        raise StoreError(
            f"{address.shown} has schema version {found}, and this release knows version "
            f"{len(migrations())}: upgrade sanning-anchor"
        )
    return int(found)


def _migrate(connection: Connection, address: Address) -> None:
    schema = f'"{address.schema}"'
    with connection.transaction():
        connection.execute(
            "set transaction isolation level read committed;"
            "set local idle_in_transaction_session_timeout = '20s';"
            f"set local search_path = {schema}, pg_temp;"
            f"select pg_advisory_xact_lock({_MIGRATION_LOCK})"
        )
        # "If not exists" would need the right to create it even when it does.
        if not connection.execute(
            "select 1 from pg_namespace where nspname = %s", [address.schema]
        ).rowcount:
            connection.execute(f"create schema {schema}")
        applied = version(connection, address)
        for number, script in enumerate(migrations()[applied:], applied + 1):
            connection.execute(script)
            connection.execute("insert into sanning_migrations values (%s)", [number])


def missing_rights(connection: Connection, address: Address) -> list[str]:
    """What a writer needs and this role lacks."""
    lacking = connection.execute(
        f"""
        select privilege || ' on ' || string_agg(relname, ', ' order by relname)
        from {TABLES}, unnest('{{INSERT,SELECT}}'::text[]) as privilege
        where not has_table_privilege(tables.oid, privilege) group by privilege
        union all
        select 'EXECUTE on ' || proname
        from pg_proc join pg_namespace as schemas on schemas.oid = pronamespace
        where nspname = %(schema)s and not has_function_privilege(pg_proc.oid, 'EXECUTE')
            and proname in ('append_batch', 'create_link', 'commit_durably')
        """,
        {"schema": address.schema, "tables": list(EVIDENCE_TABLES)},
    )
    return sorted(right for (right,) in lacking)


def prepare(connection: Connection, address: Address) -> None:
    role = connection.info.user
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise StoreError(f"{address.shown} is encoded as {encoding}, and must be UTF8")
    # Where writes are refused, as on a standby, this fails as a write would.
    connection.execute(
        "do $$ begin if current_setting('transaction_read_only')::boolean then "
        "raise read_only_sql_transaction using message = 'the database is read-only'; "
        "end if; end $$"
    )
    if version(connection, address) < len(migrations()):
        try:
            _migrate(connection, address)
        except InsufficientPrivilege as error:
            raise StoreError(
                f"{address.shown} needs its tables created or upgraded, which the role {role} may "
                f"not do ({error.diag.message_primary}): open it once as the owner"
            ) from None
    if lacking := missing_rights(connection, address):
        raise StoreError(f"{address.shown}: the role {role} lacks {' and '.join(lacking)}")
