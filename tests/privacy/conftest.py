import pytest

from tests.privacy.scene import Scene


@pytest.fixture
def scene():
    """Two runs and a loose record of case `jane`, and one run of case `john`, all encrypted."""
    scene = Scene()
    with scene.anchorer() as anchorer:
        scene.jane = [scene.run(anchorer, "jane"), scene.run(anchorer, "jane")]
        scene.john = scene.run(anchorer, "john")
        scene.note = anchorer.anchor(content=b"secret of jane", case_id="jane").event_id
    return scene
