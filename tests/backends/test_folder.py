import pytest

from sanning_anchor import FsLogStore
from sanning_anchor.testing import ChainStoreConformance, LogStoreConformance


class TestFolder(LogStoreConformance, ChainStoreConformance):
    @pytest.fixture
    def log_store(self, tmp_path):
        return FsLogStore(tmp_path / "store")

    @pytest.fixture
    def chain_store(self, log_store):
        return log_store
