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


def test_an_anchorer_on_a_store_object_that_was_used_before_does_not_search_for_its_place(tmp_path):
    store, reads = FsLogStore(tmp_path), []
    get = store.objects.get
    store.objects.get = lambda key, *rest: reads[-1].append(key) or get(key, *rest)
    for _ in range(12):
        reads.append([])
        with anchorer_on(store) as anchorer:
            anchorer.anchor(b"x")
    assert len(reads[-1]) == len(reads[1])
    assert verify(tmp_path, KEY).verdict == "verified"
