"""`gs://BUCKET/PREFIX` as a log store, chain store or key store."""

from sanning_anchor import ObjectBackedStore, hookimpl
from sanning_anchor_backends.google.gcs_bucket import GcsBucket
from sanning_anchor_backends.google.gcs_keys import GcsKeyStore


@hookimpl
def open_log_store(url: str) -> ObjectBackedStore:
    return ObjectBackedStore(GcsBucket(url))


@hookimpl
def open_chain_store(url: str) -> ObjectBackedStore:
    return open_log_store(url)


@hookimpl
def open_key_store(url: str) -> GcsKeyStore:
    return GcsKeyStore(url)
