import pytest

from sanning_anchor import open_chain_store, open_log_store
from sanning_anchor.testing import ChainStoreConformance, LogStoreConformance
from tests.support.gcs_bucket import PAGE_SIZE


class TestGcs(LogStoreConformance, ChainStoreConformance):
    many = PAGE_SIZE + 10

    @pytest.fixture
    def log_store(self, gcs_url):
        return open_log_store(gcs_url)

    @pytest.fixture
    def chain_store(self, gcs_url):
        return open_chain_store(gcs_url)
