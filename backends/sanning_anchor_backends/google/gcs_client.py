"""Google's storage client, and its errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.api_core.exceptions import GoogleAPICallError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from sanning_anchor_backends.failures import Failure
from sanning_anchor_backends.google import errors

_TIMEOUT = (5, 20)
_CONNECTIONS = 64

PATIENTLY = {"timeout": _TIMEOUT, "retry": DEFAULT_RETRY.with_delay(0.1, 2, 2).with_timeout(30)}
"""Retries for longer than a connection may be silent, so a stalled read is tried again."""
ONCE = {"timeout": _TIMEOUT, "retry": None}
"""For what a writer calls: the anchorer decides whether to try again or to spool."""


def connect(bucket: str) -> Any:
    """With `STORAGE_EMULATOR_HOST` set, the library goes there, with no credentials."""
    client = Client(project=None)
    # The library has no setting for its pool, which holds ten.
    for adapter in client._http.adapters.values():
        adapter.init_poolmanager(1, _CONNECTIONS)
    return client.bucket(bucket)


@contextmanager
def explained(doing: str, needs: str) -> Iterator[None]:
    """Raises `StoreError` in place of Google's. `needs` is the permission that it takes."""
    try:
        yield
    except (*errors.ERRORS, DataCorruption) as error:
        failure = errors.failure_of(error, needs)
        if isinstance(error, GoogleAPICallError) and error.code in (404, 410):
            # The parts of a large upload are sent with PUT, to a session that the server may drop.
            if error.response.request.method == "PUT":
                failure = Failure(True, "the server dropped the upload")
            else:
                failure = Failure(False, "the bucket does not exist")
        raise failure.of_store(f"cannot {doing}") from None
