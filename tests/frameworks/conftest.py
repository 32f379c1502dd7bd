import pytest

from tests.frameworks.model_server import scripted_model


@pytest.fixture
def model():
    with scripted_model() as script:
        yield script
