"""Google's storage client, and its errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY
from urllib3.exceptions import HTTPError

from sanning_anchor import StoreError, StoreUnavailableError, redact

_TIMEOUT = (5, 20)
_CONNECTIONS = 64

READ = {"timeout": _TIMEOUT, "retry": DEFAULT_RETRY.with_delay(0.1, 2, 2).with_timeout(5)}
WRITE = {"timeout": _TIMEOUT, "retry": None}
"""Tries once: the anchorer decides whether to try again or to spool."""


def connect(bucket: str) -> Any:
    """With `STORAGE_EMULATOR_HOST` set, the library goes there, with no credentials."""
    client = Client(project=None)
    # The library has no setting for its pool, which holds ten.
    for adapter in client._http.adapters.values():
        adapter.init_poolmanager(1, _CONNECTIONS)
    return client.bucket(bucket)


def said(error: GoogleAPICallError) -> str:
    """The server's own words, without the request that the library quotes around them."""
    try:
        return str(error.response.json()["error"]["message"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return str(getattr(error.response, "text", ""))[:300]


def _why(error: Exception, needs: str) -> tuple[type[StoreError], str]:
    """google-auth's own text is left out: it may quote a key pasted where its path belongs."""
    if isinstance(error, RetryError):
        return _why(error.cause, needs)
    if isinstance(error, DefaultCredentialsError):
        return StoreError, "no usable Google credentials; see GOOGLE_APPLICATION_CREDENTIALS"
    if isinstance(error, GoogleAuthError):
        if error.retryable or isinstance(error, TransportError):
            return StoreUnavailableError, "no access token could be fetched"
        return StoreError, "the credentials are wrong or expired"
    if not isinstance(error, GoogleAPICallError):
        return StoreUnavailableError, f"the connection failed ({type(error).__name__})"
    status, words = int(error.code or 0), said(error).rstrip(". ")
    damaged_in_transit = status == 400 and "crc32c" in words.lower()
    if damaged_in_transit or status in (408, 410, 429) or (status >= 500 and status != 501):
        return StoreUnavailableError, f"{status} {words}"
    reasons = {
        401: "the credentials are wrong or expired",
        403: f"permission denied; it takes {needs} ({words})",
        404: "the bucket does not exist",
    }
    return StoreError, reasons.get(status, f"{status} {words}")


@contextmanager
def explained(doing: str, needs: str) -> Iterator[None]:
    """Raises `StoreError` in place of Google's. `needs` is the permission that it takes."""
    try:
        yield
    except (
        GoogleAPICallError,
        RetryError,
        GoogleAuthError,
        DataCorruption,
        HTTPError,
        OSError,
    ) as error:
        kind, why = _why(error, needs)
        raise kind(f"cannot {doing}: {redact(' '.join(why.split()))}") from None
