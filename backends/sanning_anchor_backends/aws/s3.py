"""`s3://BUCKET/PREFIX` as a log store, chain store or key store."""

from sanning_anchor import ObjectBackedStore, hookimpl
from sanning_anchor_backends.aws.s3_bucket import S3Bucket
from sanning_anchor_backends.aws.s3_keys import S3KeyStore


@hookimpl
def open_log_store(url: str) -> ObjectBackedStore:
    return ObjectBackedStore(S3Bucket(url))


@hookimpl
def open_chain_store(url: str) -> ObjectBackedStore:
    return open_log_store(url)


@hookimpl
def open_key_store(url: str) -> S3KeyStore:
    return S3KeyStore(url)
