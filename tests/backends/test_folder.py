import pytest

from sanning_anchor import FsLogStore, Selection, verify
from sanning_anchor.testing import ChainStoreConformance, LogStoreConformance, SampleWriter
from tests.support.trail import KEY, anchorer_on


class TestFolder(LogStoreConformance, ChainStoreConformance):
    @pytest.fixture
    def log_store(self, tmp_path):
        return FsLogStore(tmp_path / "store")

    @pytest.fixture
    def chain_store(self, log_store):
        return log_store


@pytest.mark.parametrize("target", ["planted", ".", "absent"])
def test_a_planted_symlink_is_a_finding(target, tmp_path):
    with anchorer_on(tmp_path) as anchorer:
        anchorer.anchor(content=b"x")
    (tmp_path / "batches/planted").symlink_to(target)
    result = verify(tmp_path, KEY)
    assert (result.verdict, result.records) == ("failed", 1)
    assert "batches/planted" in result.findings[0].message


def test_a_write_makes_again_a_folder_that_another_process_tidied_away(tmp_path):
    store, other, writer = FsLogStore(tmp_path), FsLogStore(tmp_path), SampleWriter()
    store.append(writer.batch())
    other.remove_batch(*other.find(Selection()))
    other.tidy()
    assert [path.name for path in tmp_path.iterdir()] == ["sanning-anchor.json"]
    store.append(writer.batch())
    assert [ref.number for ref in other.find(Selection())] == [1]
