"""Every release must judge, and drain, what a kill and an outage left of the first one."""

import shutil
from pathlib import Path

import pytest

from sanning_anchor import Filters, copy, runs, verify
from tests.support.trail import KEY, anchorer_on, assert_verified, kinds

VECTOR = Path(__file__).parents[1] / "vectors/format-1/crashed"
KILLED_RUN = "01a2d617-9807-76a9-b696-59643ef7f78c"
KILLED_WRITER = "90a4efb15313a805"
STORED = [("4471", "completed"), ("5000", "open")]
DRAINED = [*STORED, ("6000", "completed")]


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(VECTOR / "store", tmp_path / "store")


@pytest.fixture
def spool(tmp_path):
    return shutil.copytree(VECTOR / "spool", tmp_path / "spool")


def assert_only_the_kill_shows(store, records, cases):
    result = verify(store, KEY)
    assert (result.verdict, result.records, result.runs) == ("incomplete", records, len(cases))
    findings = sorted(result.findings, key=lambda finding: finding.kind)
    assert [finding.kind for finding in findings] == ["run_not_closed", "writer_not_closed"]
    assert findings[0].run_id == KILLED_RUN
    assert KILLED_WRITER in findings[1].message
    assert [(run.case_id, run.status) for run in runs(store).runs] == cases


def test_it_is_incomplete(store):
    """The store has never heard of the writer that spooled."""
    assert_only_the_kill_shows(store, 22, STORED)
    # The killed writer may have lost a run of any case, but this run is whole.
    assert kinds(verify(store, KEY, Filters(case="4471"))) == {"writer_not_closed"}
    whole = runs(store, Filters(case="4471")).runs[0]
    assert assert_verified(store, filters=Filters(run=whole.run_id)).records == 15


def test_copy_drains_the_spool(store, spool):
    assert copy(spool, store).problems == []
    assert_only_the_kill_shows(store, 37, DRAINED)
    again = copy(spool, store)
    assert (again.copied, again.problems) == (0, [])


def test_the_next_anchorer_drains_the_spool(store, spool):
    with anchorer_on(store, spool=spool) as anchorer:
        assert anchorer.anchor(b"back").status == "delivered"
    assert_only_the_kill_shows(store, 38, DRAINED)
    assert copy(spool, store).copied == 0
