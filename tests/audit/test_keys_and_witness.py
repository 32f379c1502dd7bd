"""Key rotation, and what a witness adds to it."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from sanning_anchor import (
    Filters,
    TrustedKey,
    UsageError,
    bundle,
    export,
    read_key_file,
    runs,
    verify,
)
from sanning_anchor.formats.times import format_time
from sanning_anchor.testing import MemoryStore
from tests.audit.forging import read_zip, repacked, write_zip
from tests.audit.scenes import OTHER_KEY, OTHER_SIGNER, VERIFIED, a_moment, judged, whole_run
from tests.support.authority import Authority, authority
from tests.support.trail import KEY, anchorer_on


def from_now(**offset):
    return format_time(datetime.now(UTC) + timedelta(**offset))


@pytest.fixture
def rotated():
    store, moments = MemoryStore(), []
    for case, options in (("old", {}), ("new", {"signer": OTHER_SIGNER})):
        with anchorer_on(store, **options) as anchorer:
            whole_run(anchorer, case)
            anchorer.anchor(case.encode(), chain="ledger")
        moments.append(a_moment())
    return store, moments[0]


def test_a_store_goes_on_under_a_new_key(rotated):
    store, _ = rotated
    assert verify(store, [KEY, OTHER_KEY]).keys == sorted([KEY, OTHER_KEY])
    assert judged(store, [KEY, OTHER_KEY]) == VERIFIED
    assert judged(store, [KEY, OTHER_KEY], case="new") == VERIFIED
    # The old key's writer could have held the case, and a stranger could have signed it anew.
    assert judged(store, OTHER_KEY, case="new") == ("failed", {"untrusted_key"})
    assert judged(store, KEY) == judged(store, OTHER_KEY) == ("failed", {"untrusted_key"})


def test_a_key_counts_only_within_its_bounds(rotated, tmp_path):
    store, moment = rotated
    (path := tmp_path / "keys.txt").write_text(
        f"\ufeff# claims-triage\r\n0x{KEY.upper()}\tUNTIL {moment}  # retired\r\n"
        f"\r\n {OTHER_KEY} from={moment}"
    )
    assert judged(store, read_key_file(path)) == VERIFIED
    assert judged(store, [TrustedKey(KEY, start=moment), OTHER_KEY]) == (
        "failed",
        {"untrusted_key"},
    )
    with anchorer_on(store) as retired:
        run = whole_run(retired, "after")
    for selection in ({}, {"run": run.id}):
        assert judged(store, read_key_file(path), **selection) == ("failed", {"untrusted_key"})
    (old,) = runs(store, Filters(case="old")).runs
    assert judged(store, read_key_file(path), run=old.run_id) == VERIFIED


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("# none", "lists no key"),
        (KEY[:-1], "line 1: a public key must be 64 hex digits"),
        (f"{KEY} until 01/02/2027", "line 1: '01/02/2027' is not a date"),
        (f"{KEY} until", "line 1"),
        (f"{KEY} until=", "line 1"),
        (f'{KEY} agent ""', "'agent' has no value"),
        (f"{KEY} agent ,", "'agent' has no value"),
        (f"{KEY} from until 2027-01-01", "line 1"),
        ("until 2027-01-01", "line 1"),
        (f"{KEY} before 2027-01-01", "line 1"),
        (f"{KEY} from 2027-02-01 until 2027-01-01", "before its 'from'"),
        (f"{KEY} until 2027-01-01 until 2028-01-01", "twice"),
        ("-----BEGIN PRIVATE KEY-----", "is a private key"),
    ],
)
def test_a_key_file_that_could_be_misread_is_refused(tmp_path, line, words):
    (tmp_path / "keys.txt").write_text(line)
    with pytest.raises(UsageError, match=words):
        read_key_file(tmp_path / "keys.txt")


@pytest.fixture(scope="module")
def tsa(tmp_path_factory):
    with authority(tmp_path_factory.mktemp("authority")) as running:
        yield running


@pytest.fixture(scope="module")
def witnessed(tsa):
    """A store, its two runs, and the time before they began."""
    before = a_moment()
    with anchorer_on(store := MemoryStore(), witness=tsa.url) as anchorer:
        runs = [whole_run(anchorer).id for _ in range(2)]
    return store, runs, before


def test_verify_says_by_when_each_run_existed(tsa, witnessed, tmp_path):
    store, runs, before = witnessed
    times = verify(store, KEY, witness_root=tsa.root).witnessed
    assert sorted(times) == sorted(runs)
    assert all(before < each <= from_now(seconds=1) for each in times.values())

    bundle(store, pack := tmp_path / "pack.zip", Filters(run=runs[0]))
    end = verify(pack, KEY).end
    for trail, filters in (
        (store, Filters(run=runs[0])),
        (store, Filters(end=end)),
        (pack, Filters()),
        (pack, Filters(run=runs[0])),
    ):
        result = verify(trail, KEY, filters, witness_root=tsa.root)
        assert (result.verdict, result.witnessed[runs[0]]) == ("verified", times[runs[0]]), filters
    for trail in (store, pack):
        unchecked = verify(trail, KEY)
        assert unchecked.witnessed is None
        assert any("were not checked" in note for note in unchecked.notes)


def test_timestamps_in_a_separate_chain_store(tsa, tmp_path):
    with anchorer_on(
        store := MemoryStore(), chain_store=(chains := MemoryStore()), witness=tsa.url
    ) as anchorer:
        run = whole_run(anchorer).id
    assert verify(store, KEY, witness_root=tsa.root).witnessed == {run: None}
    assert verify(
        store, KEY, Filters(run=run), chain_store=chains, witness_root=tsa.root
    ).witnessed[run]
    assert bundle(
        store, tmp_path / "pack.zip", chain_store=chains, witness_root=tsa.root
    ).witnessed[run]


def test_another_authoritys_root_fails(witnessed, tmp_path):
    assert judged(witnessed[0], witness_root=Authority(tmp_path).root) == (
        "failed",
        {"bad_timestamp"},
    )
    with pytest.raises(UsageError, match="not certificates"):
        verify(witnessed[0], KEY, witness_root=__file__)


def test_a_timestamp_proves_nothing_of_another_stamp(tsa, witnessed, tmp_path):
    store, runs, _ = witnessed
    bundle(store, tmp_path / "pack.zip", Filters(run=runs[1]))

    def forged(change):
        files = repacked(
            read_zip(tmp_path / "pack.zip"), lambda body, files: change(body["stamps"])
        )
        return write_zip(tmp_path / "forged.zip", files)

    def move(stamps):
        (last,) = (each for each in stamps if "anchor_ref" in each)
        stamps[0].update({name: last.pop(name) for name in ("anchor_ref", "timestamp_token")})

    def rename(stamps):
        next(each for each in stamps if "anchor_ref" in each)["anchor_ref"]["kind"] = "notary"

    assert judged(forged(move), witness_root=tsa.root) == ("failed", {"bad_timestamp"})
    assert judged(forged(rename), witness_root=tsa.root) == ("incomplete", {"not_witnessed"})


def test_an_authority_that_is_down_loses_no_record(tsa, monkeypatch):
    monkeypatch.setattr(tsa, "down", True)
    with anchorer_on(store := MemoryStore(), witness=tsa.url) as anchorer:
        run = whole_run(anchorer)
    result = verify(store, KEY, witness_root=tsa.root)
    assert (anchorer.gaps, result.verdict, result.witnessed) == ([], "verified", {run.id: None})


def test_a_key_retired_after_its_timestamps_still_counts(tsa, witnessed):
    assert (
        judged(witnessed[0], TrustedKey(KEY, until=from_now(minutes=1)), witness_root=tsa.root)
        == VERIFIED
    )


@pytest.mark.parametrize(("stamped", "delegate"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("record", [whole_run, lambda anchorer: anchorer.anchor(b"payout")])
def test_only_a_witness_shows_that_a_retired_key_backdated(
    tsa, monkeypatch, record, stamped, delegate
):
    retired, true_time = TrustedKey(KEY, until=from_now(days=-1)), time.time
    with monkeypatch.context() as clock:
        clock.setattr(time, "time", lambda: true_time() - 2 * 86_400)
        options = {"witness": tsa.url if stamped else None, "delegate": delegate}
        with anchorer_on(store := MemoryStore(), **options) as anchorer:
            record(anchorer)
    assert judged(store, retired) == VERIFIED
    assert judged(store, retired, witness_root=tsa.root) == ("incomplete", {"not_witnessed"})


def test_dropping_the_checkpoints_does_not_evade_the_witness(tsa, witnessed):
    export(witnessed[0], plain := MemoryStore())
    retired = TrustedKey(KEY, until=from_now(minutes=1))
    assert judged(plain, retired, run=witnessed[1][0], witness_root=tsa.root) == (
        "incomplete",
        {"not_witnessed"},
    )
