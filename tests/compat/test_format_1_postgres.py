"""Every release must read, and add to, a database that the first one wrote."""

import hashlib
from pathlib import Path

import pytest

from sanning_anchor import Filters, bundle, runs, show
from tests.support.agents import QUESTION, agent_with
from tests.support.postgres import sql
from tests.support.trail import KEY, anchorer_on, assert_verified, record, stored_steps

DUMP = Path(__file__).parents[1] / "vectors/format-1/postgres.sql"
LETTER = b"Claim 4471 is approved.\n"
RUN = "01a2d617-8982-777e-a04f-67346b8982f9"
RUNS = [("4471", 16), ("5000", 15), ("6000", 15)]


@pytest.fixture
def url(postgres_url):
    sql(postgres_url, DUMP.read_text())
    return postgres_url


def assert_holds(url, pack, records, cases):
    result = assert_verified(url)
    assert (result.records, result.runs) == (records, len(cases))

    listed = runs(url, keys=KEY)
    assert (listed.verification.verdict, listed.problems) == ("verified", [])
    assert [(run.case_id, run.records) for run in listed.runs] == cases

    shown = show(url, RUN, keys=KEY)
    assert (shown.verification.verdict, shown.problems) == ("verified", [])
    kinds = [step.kind for step in shown.run.steps]
    assert kinds == ["chain", "chain", "model", "chain", "tool", "chain", "model"]
    (file,) = shown.run.steps[kinds.index("tool")].files
    assert file.sha256 == hashlib.sha256(LETTER).hexdigest()
    assert LETTER in [step.content for step in stored_steps(url)]

    for filters, counts in ((Filters(case="4471"), (16, 1)), (Filters(), (records, len(cases)))):
        assert bundle(url, pack, filters, keys=KEY).verdict == "verified"
        packed = assert_verified(pack)
        assert (packed.records, packed.runs) == counts


def test_it_verifies_and_can_be_listed_shown_and_packed(url, tmp_path):
    assert_holds(url, tmp_path / "pack.zip", 49, RUNS)
    assert sql(url, "select max(version) from sanning_anchor.sanning_migrations") == [(2,)]


def test_it_can_be_written_to(url, tmp_path):
    with anchorer_on(url) as anchorer:
        record(anchorer, agent_with(), QUESTION, case_id="7000")
        link = anchorer.anchor(b"payout 7000", chain="ledger")
    assert link.status == "delivered"
    assert b"GENESIS" not in link.event_bytes
    assert_holds(url, tmp_path / "pack.zip", 65, [*RUNS, ("7000", 15)])
