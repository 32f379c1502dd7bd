"""`gcpkms://projects/…/cryptoKeyVersions/N[?endpoint=URL]`: an Ed25519 key in Google Cloud KMS.

Needs `cloudkms.cryptoKeyVersions.viewPublicKey` and `.useToSign` on the key, which the role
`roles/cloudkms.signerVerifier` has. Uses Application Default Credentials, except that an `http://`
endpoint is sent none.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import google_crc32c
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud.kms_v1 import CryptoKeyVersion, KeyManagementServiceClient
from google.cloud.kms_v1.services.key_management_service.transports import (
    KeyManagementServiceRestTransport,
)
from requests import RequestException
from requests.adapters import HTTPAdapter

from sanning_anchor import (
    ConfigurationError,
    PerProcess,
    SignerError,
    SignerUnavailableError,
    hookimpl,
    raw_public_key,
)
from sanning_anchor_backends.url_options import key_and_option

_VERSION = re.compile(
    r"projects/[\w.:-]+/locations/[\w-]+/keyRings/[\w-]+/cryptoKeys/[\w-]+/cryptoKeyVersions/\d+"
)
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+")
_ED25519 = CryptoKeyVersion.CryptoKeyVersionAlgorithm.EC_SIGN_ED25519
_TIMEOUT_SECONDS = 5
_CONNECTIONS = 64


class CloudKmsSigner:
    """Checks the name and every checksum of each answer."""

    def __init__(self, version: str, endpoint: str | None = None) -> None:
        if not _VERSION.fullmatch(version):
            raise ConfigurationError(
                "a Cloud KMS key is named with its version: "
                "gcpkms://projects/P/locations/L/keyRings/R/cryptoKeys/K/cryptoKeyVersions/N"
            )
        endpoint = (endpoint or "https://cloudkms.googleapis.com").lower().rstrip("/")
        if not _ENDPOINT.fullmatch(endpoint):
            raise ConfigurationError("a Cloud KMS endpoint is https:// or http:// and HOST[:PORT]")
        self._version = version
        self._client = PerProcess(partial(_connect, endpoint))
        self._public_key: bytes | None = None

    def __repr__(self) -> str:
        return f"CloudKmsSigner({self._version})"

    def public_key(self) -> bytes:
        if self._public_key is None:
            with self._calling("read the public key of"):
                said = self._client.get().get_public_key(
                    name=self._version, retry=None, timeout=_TIMEOUT_SECONDS
                )
            self._check(said.name, said.pem.encode(), said.pem_crc32c)
            if said.algorithm != _ED25519:
                algorithm = getattr(said.algorithm, "name", said.algorithm)
                raise SignerError(f"{self._version} is {algorithm}, and must be EC_SIGN_ED25519")
            self._public_key = raw_public_key(said.pem.encode())
        return self._public_key

    def sign(self, message: bytes) -> bytes:
        request = {"name": self._version, "data": message, "data_crc32c": _crc32c(message)}
        with self._calling("sign with"):
            said = self._client.get().asymmetric_sign(request, retry=None, timeout=_TIMEOUT_SECONDS)
        if not said.verified_data_crc32c:
            raise SignerUnavailableError("Cloud KMS did not get the message's checksum")
        self._check(said.name, said.signature, said.signature_crc32c)
        return said.signature

    def close(self) -> None:
        if client := self._client.discard():
            client.transport.close()  # type: ignore[no-untyped-call]

    def _check(self, name: str, data: bytes, checksum: object) -> None:
        if name != self._version:
            raise SignerUnavailableError(f"Cloud KMS answered for another key than {self._version}")
        if checksum != _crc32c(data):
            raise SignerUnavailableError("Cloud KMS's answer does not match its checksum")

    @contextmanager
    def _calling(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (GoogleAPICallError, GoogleAuthError, RequestException) as error:
            passing, why = _cause(error)
            kind = SignerUnavailableError if passing else SignerError
            raise kind(f"cannot {doing} {self._version}: {why}") from None


def _crc32c(data: bytes) -> int:
    return int(google_crc32c.value(data))


def _connect(endpoint: str) -> KeyManagementServiceClient:
    """Over REST, since gRPC does not survive a fork."""
    anonymous = endpoint.startswith("http://")
    transport = KeyManagementServiceRestTransport(
        host=endpoint,
        credentials=AnonymousCredentials() if anonymous else None,  # type: ignore[no-untyped-call]
    )
    # The transport keeps ten connections, and offers no other way to keep more.
    transport._session.mount(endpoint, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return KeyManagementServiceClient(transport=transport)


def _cause(error: Exception) -> tuple[bool, str]:
    """Whether a retry may cure it, and words for it. google-auth's own may quote a private key."""
    if isinstance(error, GoogleAPICallError):
        status = int(error.code or 0)
        words = " ".join(re.sub(r"^[A-Z]+ http\S+: ", "", error.message).split())[:400]
        garbled = status == 400 and "crc32c" in words
        return garbled or status in (408, 429, 499) or status >= 500, f"HTTP {status}: {words}"
    if isinstance(error, DefaultCredentialsError):
        return False, "no Application Default Credentials could be loaded"
    if isinstance(error, GoogleAuthError):
        passing = error.retryable or isinstance(error, TransportError)
        return passing, f"Google gave no access token for the credentials ({type(error).__name__})"
    return True, f"Cloud KMS did not answer ({type(error).__name__})"


@hookimpl
def open_signer(url: str) -> CloudKmsSigner:
    return CloudKmsSigner(*key_and_option(url, "endpoint"))
