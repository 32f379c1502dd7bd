"""Every release must read what format 2 wrote: in a folder, a pack and PostgreSQL."""

import shutil
from pathlib import Path

import pytest

from sanning_anchor import Filters, erase, steps, verify
from tests.support.postgres import sql
from tests.support.trail import KEY, SIGNER, anchorer_on, assert_verified

VECTOR = Path(__file__).parents[1] / "vectors/format-2"


@pytest.fixture(params=["folder", "PostgreSQL"])
def trail(request, tmp_path):
    """A store and its key store."""
    if request.param == "folder":
        return [shutil.copytree(VECTOR / name, tmp_path / name) for name in ("store", "keys")]
    url = request.getfixturevalue("postgres_url")
    sql(url, (VECTOR / "postgres.sql").read_text())
    return url, f"{url}?schema=sanning_keys"


def assert_holds_the_story(trail, **options):
    result = assert_verified(trail, witness_root=VECTOR / "witness-root.pem", **options)
    assert (result.records, result.runs, result.checked_references) == (41, 4, 1)
    assert sorted(filter(None, result.witnessed.values())) == ["2027-01-02T12:30:14.000Z"] * 2
    assert [(each.case_id, each.reason) for each in result.erasures] == [("6000", "request")]
    rows = list(steps(trail, KEY, **options))
    reads = sorted((row.inputs["text"][-1], row.actor) for row in rows if row.name == "read")
    assert reads == [("0", "jdoe"), ("1", "jdoe"), ("2", "jdoe")]
    outputs = [row.outputs for row in rows]
    assert ("secret of 5000" in outputs, "secret of 6000" in outputs) == (True, False)
    return result


def test_a_store_opens_whole_and_can_be_written_to(trail):
    store, keys = trail
    result = assert_holds_the_story(store, key_store=keys, expect=VECTOR / "heads.json")
    assert [each.reason for each in result.acknowledged] == ["killed"]
    assert list(erase(store, "5000", key_store=keys, signer=SIGNER, reason="r").held) == ["5000"]
    with anchorer_on(store) as anchorer:
        assert (
            b"GENESIS" not in anchorer.anchor(b"more", case_id="4471", chain="ledger").event_bytes
        )
    assert verify(store, KEY, Filters(case="4471")).verdict == "verified"


def test_its_declared_pack_opens_whole():
    assert "declaration" in assert_holds_the_story(VECTOR / "pack.zip").summary


def test_its_state_file_is_taken_up(tmp_path):
    state = shutil.copy(VECTOR / "state.json", tmp_path)
    assert assert_verified(VECTOR / "store", state=state).records == 0
