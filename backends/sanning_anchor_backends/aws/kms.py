"""`awskms://KEY[?region=REGION]`: an Ed25519 key in AWS KMS, by id, `alias/NAME` or ARN.

Needs `kms:GetPublicKey` and `kms:Sign` on the key. Credentials and the endpoint are boto3's.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import boto3
from botocore import exceptions
from botocore.config import Config

from sanning_anchor import (
    ConfigurationError,
    PerProcess,
    SignerError,
    SignerUnavailableError,
    hookimpl,
    raw_public_key,
)
from sanning_anchor_backends.url_options import key_and_option

if TYPE_CHECKING:
    from mypy_boto3_kms import KMSClient

_KEY = re.compile(
    r"(arn:[a-z-]+:kms:(?P<region>[a-z0-9-]+):\d{12}:)?"
    r"(alias/[\w/-]+|(?(1)key/)([0-9a-f-]{36}|mrk-[0-9a-f]{32}))"
)
_KEY_SPEC = "ECC_NIST_EDWARDS25519"
_PASSING_CODES = {"ThrottlingException", "LimitExceededException", "RequestTimeoutException"}
# One attempt: the anchorer retries for as long as the record is wanted.
_CONFIG = Config(
    connect_timeout=3,
    read_timeout=5,
    max_pool_connections=64,
    retries={"mode": "standard", "total_max_attempts": 1},
)


class AwsKmsSigner:
    """Signs with the key that `key` named at first use, wherever an alias is moved later."""

    def __init__(self, key: str, region: str | None = None) -> None:
        match = _KEY.fullmatch(key)
        if not match:
            raise ConfigurationError("an AWS KMS key is awskms:// and its id, alias/NAME or ARN")
        if region and match["region"] not in (None, region):
            raise ConfigurationError(f"the key's ARN is in {match['region']}, not in {region}")
        self._key = key
        self._client = PerProcess(partial(_connect, match["region"] or region))
        self._pinned: tuple[str, bytes] | None = None

    def __repr__(self) -> str:
        return f"AwsKmsSigner({self._key})"

    def public_key(self) -> bytes:
        return self._pin()[1]

    def sign(self, message: bytes) -> bytes:
        arn = self._pin()[0]
        with self._calling("kms:Sign"):
            return self._client.get().sign(
                KeyId=arn, Message=message, MessageType="RAW", SigningAlgorithm="ED25519_SHA_512"
            )["Signature"]

    def close(self) -> None:
        if client := self._client.discard():
            client.close()

    def _pin(self) -> tuple[str, bytes]:
        if self._pinned is None:
            with self._calling("kms:GetPublicKey"):
                said = self._client.get().get_public_key(KeyId=self._key)
            if said["KeySpec"] != _KEY_SPEC:
                raise SignerError(f"{self._key} is {said['KeySpec']}, and must be {_KEY_SPEC}")
            found = said["KeyId"], raw_public_key(said["PublicKey"])
            # Of threads that ask at once, the first answer holds.
            self._pinned = self._pinned or found
        return self._pinned

    @contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            passing, why = _cause(error)
            kind = SignerUnavailableError if passing else SignerError
            raise kind(f"{action} on {self._key} failed: {why}") from None


def _connect(region: str | None) -> "KMSClient":
    session = boto3.Session(region_name=region)
    # A client made without credentials would never look for them again.
    if not session.get_credentials():
        raise exceptions.NoCredentialsError
    return session.client("kms", config=_CONFIG)


def _cause(error: Exception) -> tuple[bool, str]:
    """Whether a retry may cure it, and words for it that quote no header."""
    if isinstance(error, exceptions.ClientError):
        said, status = error.response["Error"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        # Past its first line, a refused request signature quotes the session token.
        code, words = said.get("Code"), (said.get("Message") or "").partition("\n")[0]
        if code == "UnsupportedOperationException":
            words = f"the key has no public half, and must be {_KEY_SPEC}"
        passing = code in _PASSING_CODES or status in (408, 429) or status >= 500
        return passing, f"{code}: {words}".rstrip(": ")
    if isinstance(error, exceptions.NoRegionError):
        return False, "no region is set; add ?region=, or name the key by its ARN"
    if isinstance(error, exceptions.CredentialRetrievalError):
        return True, "the AWS credentials did not load"
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        if isinstance(error.kwargs.get("error"), ValueError):
            return False, "an AWS credential holds a character that no header can carry"
        return True, f"AWS KMS did not answer ({type(error).__name__})"
    return False, " ".join(str(error).split())


@hookimpl
def open_signer(url: str) -> AwsKmsSigner:
    return AwsKmsSigner(*key_and_option(url, "region"))
