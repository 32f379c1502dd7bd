"""The manual as it is now, and as it was released. The examples of both must run."""

from pathlib import Path

import pytest

CURRENT = Path(__file__).parents[2]
MANUALS = {"current": CURRENT, "0.1": CURRENT / "tests/vectors/manual-0.1"}


def pages_of(manual):
    return [manual / "README.md", *sorted(manual.glob("docs/*.md"))]


@pytest.fixture(params=MANUALS)
def docs(request):
    """The `docs` folder of each manual in turn."""
    return MANUALS[request.param] / "docs"
