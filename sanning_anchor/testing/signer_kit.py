"""The promises of `Signer`, as tests."""

import random

from sanning_anchor.formats.ed25519 import is_signed, is_sound_key
from sanning_anchor.plugins.protocols import Signer
from sanning_anchor.recorder.anchorer import Anchorer
from sanning_anchor.recorder.signing import CONCURRENT_SIGNATURES
from sanning_anchor.testing.memory import MemoryStore
from sanning_anchor.testing.samples import race


def _assert_signs(signer: Signer, message: bytes) -> None:
    signature = signer.sign(message)
    assert isinstance(signature, bytes), "a signature is bytes"
    assert is_signed(signer.public_key(), message, signature), (
        f"the signature of {len(message)} bytes does not verify as plain Ed25519"
    )


class SignerConformance:
    """Needs a fixture `signer`."""

    def test_the_public_key_is_raw_and_stays_the_same(self, signer: Signer) -> None:
        key = signer.public_key()
        assert isinstance(key, bytes), "a public key is bytes"
        assert is_sound_key(key), "a public key is the 32 raw bytes of an Ed25519 point"
        signer.sign(b"message")
        assert signer.public_key() == key

    def test_messages_of_every_size_and_byte(self, signer: Signer) -> None:
        for length in (1, 32, 64, 400, 4095):
            _assert_signs(signer, random.Random(length).randbytes(length))
        _assert_signs(signer, bytes(range(256)))

    def test_a_message_has_one_signature(self, signer: Signer) -> None:
        assert signer.sign(b"again") == signer.sign(b"again")

    def test_threads_get_their_own_signatures(self, signer: Signer) -> None:
        race(CONCURRENT_SIGNATURES, lambda racer: _assert_signs(signer, b"thread %d" % racer))

    def test_an_anchorer_records_with_it(self, signer: Signer) -> None:
        subject = {"type": "agent", "agent_id": "conformance"}
        with Anchorer(
            environment="dev", signer=signer, subject=subject, log_store=MemoryStore()
        ) as anchorer:
            outcome = anchorer.anchor(content=b"hello", chain="conformance")
        assert outcome.status == "delivered", outcome.error
