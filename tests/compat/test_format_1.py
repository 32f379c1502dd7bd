"""Every release must read what the first one wrote."""

import shutil
from pathlib import Path

import pytest

from sanning_anchor import Filters, check, copy, verify
from sanning_anchor.testing import MemoryStore
from tests.support.agents import QUESTION, agent_with
from tests.support.trail import KEY, anchorer_on, assert_verified, record

VECTOR = Path(__file__).parents[1] / "vectors/format-1"
RUN = "01a2d504-d665-727c-b536-6845ede9a9fd"


@pytest.mark.parametrize(("trail", "records", "runs"), [("store", 25, 2), ("pack.zip", 16, 1)])
def test_it_verifies_with_its_timestamp_and_its_file(trail, records, runs, tmp_path):
    result = verify(VECTOR / trail, KEY, witness_root=VECTOR / "witness-root.pem")
    assert (result.verdict, result.records, result.runs) == ("verified", records, runs)
    assert result.witnessed[RUN] == "2027-01-02T06:09:54.000Z"
    (tmp_path / "letter").write_bytes(b"Claim 4471 is approved.\n")
    (step,) = check(VECTOR / trail, tmp_path / "letter", KEY, Filters(case="4471")).files[0].steps
    assert (step.verdict, step.run_id) == ("verified", RUN)


def test_it_can_be_copied_and_written_to_and_still_meets_its_heads(tmp_path):
    copy(VECTOR / "store", twin := MemoryStore())
    for store in (twin, shutil.copytree(VECTOR / "store", tmp_path / "store")):
        with anchorer_on(store) as anchorer:
            record(anchorer, agent_with(), QUESTION)
            assert b"GENESIS" not in anchorer.anchor(b"payout", chain="ledger").event_bytes
        assert_verified(store, expect=VECTOR / "heads.json")
