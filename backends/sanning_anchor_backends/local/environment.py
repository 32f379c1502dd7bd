"""`env://VARIABLE`: a key in an environment variable."""

from sanning_anchor import hookimpl
from sanning_anchor_backends.local.signer import LocalEd25519Signer


@hookimpl
def open_signer(url: str) -> LocalEd25519Signer:
    return LocalEd25519Signer.from_env(url.removeprefix("env:").strip("/${} "))
