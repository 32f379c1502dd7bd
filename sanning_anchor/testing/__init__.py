"""Stores for your own tests, and the conformance kit for plugin authors.

Subclass a kit in a pytest file and give it the fixtures that it names:

    class TestMyStore(LogStoreConformance):
        @pytest.fixture
        def log_store(self):
            return MyStore(...)  # empty, for each test
"""

import sys

if pytest := sys.modules.get("pytest"):
    # Otherwise a failed check in an installed module shows none of the values that it compared.
    _KITS = ("chain_store", "key_store", "log_store", "signer", "witness")
    pytest.register_assert_rewrite(*(f"{__name__}.{kit}_kit" for kit in _KITS))

from sanning_anchor.testing.chain_store_kit import ChainStoreConformance
from sanning_anchor.testing.key_store_kit import KeyStoreConformance
from sanning_anchor.testing.log_store_kit import LogStoreConformance
from sanning_anchor.testing.memory import MemoryKeyStore, MemoryObjects, MemoryStore
from sanning_anchor.testing.samples import SampleWriter
from sanning_anchor.testing.signer_kit import SignerConformance
from sanning_anchor.testing.witness_kit import WitnessConformance

__all__ = [
    "ChainStoreConformance",
    "KeyStoreConformance",
    "LogStoreConformance",
    "MemoryKeyStore",
    "MemoryObjects",
    "MemoryStore",
    "SampleWriter",
    "SignerConformance",
    "WitnessConformance",
]
