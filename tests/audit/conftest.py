import pytest

from sanning_anchor import Filters, bundle
from sanning_anchor.testing import MemoryStore
from tests.audit.scenes import busy_scene, clone


@pytest.fixture(scope="session")
def scene():
    """Not to be changed: `store` is a copy of it."""
    return busy_scene(MemoryStore())


@pytest.fixture
def store(scene):
    return clone(scene.store)


@pytest.fixture(scope="session")
def pack(scene, tmp_path_factory):
    """A zip of case 4471: one run, with a stored file, and nothing else."""
    path = tmp_path_factory.mktemp("pack") / "claim 4471.zip"
    bundle(scene.store, path, Filters(case="4471"))
    return path
