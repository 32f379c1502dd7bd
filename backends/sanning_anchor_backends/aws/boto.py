"""What S3 and KMS share: a boto3 session, and the sorting of botocore's errors."""

import boto3
from botocore import exceptions
from urllib3.exceptions import HTTPError

from sanning_anchor_backends.failures import Failure, is_passing_status

ERRORS = (exceptions.ClientError, exceptions.BotoCoreError, HTTPError, ValueError)
BROKEN_TRANSFER = (exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)

_PASSING_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"),
    *(
        "ConditionalRequestConflict",
        "OperationAborted",
        "RequestTimeout",
        "RequestTimeoutException",
    ),
    *("KMS.ThrottlingException", "LimitExceededException", "SlowDown"),
    *("Throttling", "ThrottlingException"),
}
_WRONG_CREDENTIALS = {
    *("ExpiredToken", "InvalidAccessKeyId", "InvalidClientTokenId"),
    *("InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"),
}


def signed_in(region: str | None) -> boto3.Session:
    """A session with credentials. A client made without any would never look for them again."""
    session = boto3.Session(region_name=region)
    if session.get_credentials() is None:
        raise exceptions.NoCredentialsError
    return session


def code(error: Exception) -> str:
    """AWS's name for a refusal. Empty for any other error."""
    if isinstance(error, exceptions.ClientError):
        return error.response.get("Error", {}).get("Code", "")
    return ""


def _refusal(error: exceptions.ClientError, needs: str) -> Failure:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    name = code(error)
    # Past its first line, a refused request signature quotes the session token.
    message = (error.response.get("Error", {}).get("Message") or "").partition("\n")[0]
    words = f"{name}: {message}".rstrip(".: ")
    if name in _PASSING_CODES or is_passing_status(status):
        return Failure(True, words)
    if name == "NoSuchBucket":
        return Failure(False, "the bucket does not exist")
    if name in _WRONG_CREDENTIALS:
        return Failure(False, f"the credentials are wrong or expired ({name})")
    if name == "AccessDenied":
        return Failure(False, f"permission denied; it takes {needs} ({words})", denied=True)
    return Failure(False, words, denied=status in (405, 501))


def failure_of(error: Exception, needs: str) -> Failure:
    """Sorts one of `ERRORS`. `needs` is the permission that the call takes.

    botocore's own text is left out where it may quote a header or a credential helper's output.
    """
    if isinstance(error, exceptions.ClientError):
        return _refusal(error, needs)
    if isinstance(error, exceptions.NoCredentialsError):
        return Failure(False, f"no AWS credentials were found ({error})")
    if isinstance(error, exceptions.NoRegionError):
        return Failure(False, "no region is set; add ?region= to the URL")
    if isinstance(error, exceptions.CredentialRetrievalError):
        return Failure(True, f"the {error.kwargs['provider']} credentials did not load")
    if isinstance(error, exceptions.HTTPClientError) and isinstance(
        error.kwargs.get("error"), ValueError
    ):
        return Failure(
            False, "a credential holds a line break, or another character that no header can carry"
        )
    if isinstance(error, (exceptions.ConnectionError, *BROKEN_TRANSFER)):
        return Failure(True, f"the server did not answer ({type(error).__name__})")
    return Failure(False, str(error))
