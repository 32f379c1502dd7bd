"""boto3's clients, and its errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import boto3
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config
from urllib3.exceptions import HTTPError

from sanning_anchor import StoreError, StoreUnavailableError, redact
from sanning_anchor_backends.aws.s3_options import Options

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

BROKEN_TRANSFER = (exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)

_READ_ATTEMPTS = 7
_SMALL_BODY_BYTES = 2**18
_CONFIG = Config(
    connect_timeout=5,
    read_timeout=20,
    max_pool_connections=64,
    tcp_keepalive=True,
    # Some servers send the whole object's checksum with a range. What we read is signed anyway.
    response_checksum_validation="when_required",
)
_PASSING_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"),
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown"),
    *("KMS.ThrottlingException", "Throttling", "ThrottlingException"),
}
_WRONG_CREDENTIALS = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"}
_WRONG_CREDENTIALS |= {"SignatureDoesNotMatch", "InvalidClientTokenId"}


class Clients(NamedTuple):
    reads: "S3Client"
    writes: "S3Client"
    """Tries once: the anchorer decides whether to try again or to spool."""


def connect(options: Options) -> Clients:
    session = boto3.Session(region_name=options.region)
    # A client made now would stay without credentials even after they appear.
    if session.get_credentials() is None:
        raise exceptions.NoCredentialsError

    def client(attempts: int) -> "S3Client":
        retries = Config(retries={"mode": "standard", "total_max_attempts": attempts})
        return session.client(
            "s3", endpoint_url=options.endpoint_url, config=_CONFIG.merge(retries)
        )

    clients = Clients(reads=client(_READ_ATTEMPTS), writes=client(1))
    clients.writes.meta.events.register("before-send.s3.PutObject", _send_small_body_at_once)
    return clients


def _send_small_body_at_once(request: AWSPreparedRequest, **_: object) -> None:
    """Waiting for `100 Continue` would double the round trips of a put."""
    headers = request.headers
    if "Expect" in headers and int(headers["Content-Length"]) <= _SMALL_BODY_BYTES:
        del headers["Expect"]


def code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _refusal(error: exceptions.ClientError, needs: str) -> tuple[type[StoreError], str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    name = code(error)
    said = f"{name}: {error.response.get('Error', {}).get('Message', '')}".rstrip(".: ")
    if name in _PASSING_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return StoreUnavailableError, said
    if name == "NoSuchBucket":
        return StoreError, "the bucket does not exist"
    if name in _WRONG_CREDENTIALS:
        return StoreError, f"the credentials are wrong or expired ({name})"
    if name == "AccessDenied":
        return StoreError, f"permission denied; it takes {needs} ({said})"
    return StoreError, said


def _failure(error: Exception) -> tuple[type[StoreError], str]:
    """botocore's own text is left out where it may quote a header or a helper's output."""
    name = type(error).__name__
    if isinstance(error, exceptions.NoCredentialsError):
        return StoreError, "no AWS credentials were found"
    if isinstance(error, exceptions.CredentialRetrievalError):
        return StoreUnavailableError, f"the {error.kwargs['provider']} credentials did not load"
    if isinstance(error, exceptions.HTTPClientError) and isinstance(
        error.kwargs.get("error"), ValueError
    ):
        return StoreError, "a credential or option holds a line break or another invalid character"
    if isinstance(error, (exceptions.ConnectionError, *BROKEN_TRANSFER)):
        return StoreUnavailableError, f"the connection failed ({name})"
    return StoreError, str(error)


@contextmanager
def explained(doing: str, needs: str) -> Iterator[None]:
    """Raises `StoreError` in place of botocore's. `needs` is the permission that it takes."""
    try:
        yield
    except exceptions.ClientError as error:
        kind, why = _refusal(error, needs)
    except (exceptions.BotoCoreError, HTTPError, ValueError) as error:
        kind, why = _failure(error)
    else:
        return
    raise kind(f"cannot {doing}: {redact(' '.join(why.split()))}") from None
