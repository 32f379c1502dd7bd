import pytest

from sanning_anchor import open_chain_store, open_log_store
from sanning_anchor.testing import ChainStoreConformance, LogStoreConformance


class TestS3LogStore(LogStoreConformance):
    @pytest.fixture
    def log_store(self, s3_url):
        return open_log_store(s3_url)


class TestS3ChainStore(ChainStoreConformance):
    many = 60

    @pytest.fixture
    def chain_store(self, s3_url):
        store = open_chain_store(s3_url)
        store.objects.page_size = 25
        return store
