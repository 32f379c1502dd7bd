"""Records with one key and one subject, and reads back what was stored."""

from collections import defaultdict
from typing import NamedTuple

import orjson

import sanning_anchor
from sanning_anchor import (
    AnchorCallbackHandler,
    Anchorer,
    LocalEd25519Signer,
    Selection,
    open_log_store,
    verify,
)
from sanning_anchor.formats.contents import Decoder

SEED = "11" * 32
SIGNER = LocalEd25519Signer.from_seed_hex(SEED)
KEY = SIGNER.public_key().hex()
SUBJECT = {"type": "agent", "agent_id": "claims-triage"}


def anchorer_on(log_store, **options):
    defaults = {"environment": "dev", "signer": SIGNER, "subject": SUBJECT}
    return Anchorer(log_store=log_store, **{**defaults, **options})


def record(anchorer, runnable, value, config=None, **handler_options):
    """One run under a handler of its own. Returns the outcomes."""
    with AnchorCallbackHandler(anchorer, **handler_options) as handler:
        runnable.invoke(value, {**(config or {}), "callbacks": [handler]})
    return handler.results


class Step(NamedTuple):
    type: str
    record: dict
    content: bytes | None

    @property
    def metadata(self):
        return self.record["metadata"]

    @property
    def value(self):
        """The content, which must be strict JSON in UTF-8."""
        return orjson.loads(self.content)


def stored_steps(store, event_type=None, key_store=None):
    """What a store holds, decoded, in writing order. Types are without `langchain.`."""
    store = open_log_store(store)
    refs = sorted(store.find(Selection()), key=lambda ref: (ref.writer, ref.number))
    find_key = None if key_store is None else sanning_anchor.open_key_store(key_store).get
    decoders = defaultdict(lambda: Decoder(find_key))
    steps = []
    for ref in refs:
        batch = store.read(ref)
        for entry, content in zip(batch.entries, decoders[ref.writer].contents(batch), strict=True):
            record = orjson.loads(entry.record)
            steps.append(Step(record["event_type"].removeprefix("langchain."), record, content))
    return [step for step in steps if event_type in (None, step.type)]


def kinds(verification):
    return {finding.kind for finding in verification.findings}


def assert_verified(store, **options):
    result = verify(store, KEY, **options)
    assert (result.verdict, result.findings) == ("verified", [])
    return result
