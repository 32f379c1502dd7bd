import os

import pytest
from hypothesis import settings

from tests.support.isolation import isolate

isolate(os.environ)

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

pytest.register_assert_rewrite("sanning_anchor.testing")

pytest_plugins = [
    "tests.support.fixtures",
    "tests.support.gcs",
    "tests.support.postgres",
    "tests.support.s3",
]
