"""boto3's clients, and its errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config

from sanning_anchor_backends.aws import boto
from sanning_anchor_backends.aws.s3_options import Options

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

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


class Clients(NamedTuple):
    patient: "S3Client"
    once: "S3Client"
    """For what a writer calls: the anchorer decides whether to try again or to spool."""


def connect(options: Options) -> Clients:
    session = boto.signed_in(options.region)

    def client(attempts: int) -> "S3Client":
        retries = Config(retries={"mode": "standard", "total_max_attempts": attempts})
        return session.client(
            "s3", endpoint_url=options.endpoint_url, config=_CONFIG.merge(retries)
        )

    clients = Clients(patient=client(_READ_ATTEMPTS), once=client(1))
    clients.once.meta.events.register("before-send.s3.PutObject", _send_small_body_at_once)
    return clients


def _send_small_body_at_once(request: AWSPreparedRequest, **_: object) -> None:
    """Waiting for `100 Continue` would double the round trips of a put."""
    headers = request.headers
    if "Expect" in headers and int(headers["Content-Length"]) <= _SMALL_BODY_BYTES:
        del headers["Expect"]


@contextmanager
def explained(doing: str, needs: str) -> Iterator[None]:
    """Raises `StoreError` in place of botocore's. `needs` is the permission that it takes."""
    try:
        yield
    except boto.ERRORS as error:
        raise boto.failure_of(error, needs).of_store(f"cannot {doing}") from None
