"""An honest history is never `failed`, and a changed answer is never `verified`.

`SEEDS=0:2000` runs it for longer.
"""

import json
import os

import pytest

from tests.support.released import Release
from tests.tampering import acting
from tests.tampering.history import make_history
from tests.tampering.model import asking_the_release, violations

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:7").split(":")))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Calls a function of `acting` under release 0.1."""
    code = f"import runpy; runpy.run_path({acting.__file__!r}, run_name='__main__')"
    with Release(tmp_path_factory.mktemp("release")).start(
        "-W", "ignore", "-c", QUIET + code
    ) as server:

        def call(*call):
            print(json.dumps(call), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline() or pytest.fail(server.stderr.read()))

        yield call


QUIET = "import logging; logging.disable(); "


@pytest.mark.parametrize("seed", SEEDS)
def test_no_answer_breaks_a_promise(seed, release, tmp_path):
    assert list(violations(make_history(seed, tmp_path, release), seed)) == []


def test_the_model_finds_the_faults_of_release_0_1(release, tmp_path):
    ask, commands = asking_the_release(release, tmp_path / "asked"), ("verify", "runs")
    for seed in range(20):
        history = make_history(seed, tmp_path / str(seed), release, versions=[1])
        for what, question, edits in violations(history, seed, ask, commands):
            if edits and "case" in question["filters"]:
                assert what.startswith("a changed answer is verified")
                assert list(violations(history, seed, commands=commands)) == []
                return
    pytest.fail("release 0.1 verifies a case that lacks a run, and the model did not notice")
