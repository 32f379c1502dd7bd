"""`postgresql://` URLs: a database as log store, chain store or key store."""

from sanning_anchor import hookimpl
from sanning_anchor_backends.postgres.key_store import PostgresKeyStore
from sanning_anchor_backends.postgres.store import PostgresStore


@hookimpl
def open_log_store(url: str) -> PostgresStore:
    return PostgresStore(url)


@hookimpl
def open_chain_store(url: str) -> PostgresStore:
    return PostgresStore(url)


@hookimpl
def open_key_store(url: str) -> PostgresKeyStore:
    return PostgresKeyStore(url)
