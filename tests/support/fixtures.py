"""Fixtures for the whole suite."""

import pytest

from tests.support.faults import FaultyStore
from tests.support.providers import model_provider
from tests.support.trail import anchorer_on


@pytest.fixture
def store():
    """In memory, and sound until told otherwise."""
    faulty = FaultyStore()
    yield faulty
    faulty.fault = faulty.links_fault = None


@pytest.fixture
def anchorer(store):
    with anchorer_on(store) as opened:
        yield opened


@pytest.fixture(scope="session")
def provider():
    with model_provider() as url:
        yield url


@pytest.fixture
def no_warnings(caplog):
    yield
    assert [each.getMessage() for each in caplog.get_records("call")] == []
