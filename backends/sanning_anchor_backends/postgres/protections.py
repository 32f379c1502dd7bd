"""What `doctor` shows. Everything here only reads the catalogue."""

from collections.abc import Callable
from typing import Any

from sanning_anchor import Protection, StoreError
from sanning_anchor_backends.postgres import schema
from sanning_anchor_backends.postgres.address import Address
from sanning_anchor_backends.postgres.pool import Connection, Pool

Answer = tuple[bool | None, str]
"""Whether it holds, or None if that cannot be told, and the detail."""

_NO_STORE: Answer = (None, "there is no store here yet")
_BEFORE_UPDATE_DELETE_TRUNCATE = 2 | 16 | 8 | 32


def _of_tables(connection: Connection, address: Address, expression: str) -> dict[str, Any]:
    place = {"schema": address.schema, "tables": list(schema.EVIDENCE_TABLES)}
    query = f"select relname::text, ({expression}) from {schema.TABLES} order by 1"
    return dict(connection.execute(query, place).fetchall())


def _triggers(connection: Connection, address: Address) -> Answer:
    bodies = _of_tables(
        connection,
        address,
        f"""
        select prosrc from pg_trigger join pg_proc on pg_proc.oid = tgfoid
        where tgrelid = tables.oid and tgname = 'write_once' and tgenabled in ('A', 'O')
            and tgtype = {_BEFORE_UPDATE_DELETE_TRUNCATE} and tgqual is null and tgattr = ''
        """,
    )
    if not bodies:
        return _NO_STORE
    ours = "".join(schema.migrations())
    bare = [name for name in schema.EVIDENCE_TABLES if f"$${bodies.get(name)}$$" not in ours]
    if bare:
        return False, f"missing, disabled or altered on {', '.join(bare)}"
    return True, "UPDATE, DELETE and TRUNCATE are refused"


def _cannot_change(connection: Connection, address: Address) -> Answer:
    rights = _of_tables(
        connection,
        address,
        """
        array[case when has_any_column_privilege(tables.oid, 'UPDATE') then 'UPDATE' end,
              case when has_table_privilege(tables.oid, 'DELETE') then 'DELETE' end,
              case when has_table_privilege(tables.oid, 'TRUNCATE') then 'TRUNCATE' end]
        """,
    )
    if not rights:
        return _NO_STORE
    held = sorted({right for each in rights.values() for right in each if right})
    if held:
        tables = ", ".join(name for name, each in rights.items() if any(each))
        return False, f"it holds {', '.join(held)} on {tables}"
    return True, "it holds no UPDATE, DELETE or TRUNCATE"


def _not_owner(connection: Connection, address: Address) -> Answer:
    if connection.info.parameter_status("is_superuser") == "on":
        return False, "it is a superuser"
    owns = _of_tables(
        connection, address, "pg_has_role(relowner, 'MEMBER') or pg_has_role(nspowner, 'MEMBER')"
    )
    if not owns:
        return _NO_STORE
    if any(owns.values()):
        return False, "it owns the tables or their schema"
    return True, "it is neither an owner nor a superuser"


def _writable(connection: Connection, address: Address) -> Answer:
    if not schema.version(connection, address):
        return _NO_STORE
    if lacking := schema.missing_rights(connection, address):
        return False, f"it lacks {' and '.join(lacking)}"
    return True, connection.info.user


def _tls(connection: Connection, address: Address) -> Answer:
    mode = connection.info.get_parameters().get("sslmode", "prefer")
    return connection.pgconn.ssl_in_use, f"sslmode={mode}"


def _fsync(connection: Connection, address: Address) -> Answer:
    ((setting,),) = connection.execute("select current_setting('fsync')")
    return setting == "on", "" if setting == "on" else "a power cut can lose or damage records"


_QUESTIONS: dict[str, Callable[[Connection, Address], Answer]] = {
    "writable by this role": _writable,
    "write-once triggers": _triggers,
    "this role cannot change rows": _cannot_change,
    "this role cannot lift the triggers": _not_owner,
    "TLS": _tls,
    "fsync": _fsync,
}


def _ask(pool: Pool, address: Address, name: str) -> Protection:
    try:
        holds, detail = pool.run(lambda connection: _QUESTIONS[name](connection, address))
    except StoreError as error:
        holds, detail = None, f"could not ask: {error}"
    return Protection(name, "unknown" if holds is None else "on" if holds else "off", detail)


def protections(pool: Pool, address: Address) -> list[Protection]:
    """Raises `StoreError` if the store cannot be reached, is denied, or is too new."""
    pool.run(lambda connection: schema.version(connection, address))
    return [_ask(pool, address, name) for name in _QUESTIONS]
