"""The shipped test doubles keep every promise."""

import pytest

from sanning_anchor.testing import ChainStoreConformance, LogStoreConformance, MemoryStore


class TestMemoryStore(LogStoreConformance, ChainStoreConformance):
    @pytest.fixture
    def log_store(self):
        return MemoryStore()

    @pytest.fixture
    def chain_store(self):
        return MemoryStore()
