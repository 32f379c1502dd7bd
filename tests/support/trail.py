"""One key and one subject for every test."""

from sanning_anchor import Anchorer, LocalEd25519Signer

SEED = "11" * 32
SIGNER = LocalEd25519Signer.from_seed_hex(SEED)
KEY = SIGNER.public_key().hex()
SUBJECT = {"type": "agent", "agent_id": "claims-triage"}


def anchorer_on(log_store, **options):
    defaults = {"environment": "dev", "signer": SIGNER, "subject": SUBJECT}
    return Anchorer(log_store=log_store, **{**defaults, **options})
