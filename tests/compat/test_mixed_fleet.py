"""A fleet upgrades one process at a time, so release 0.1 meets what this release writes."""

from contextlib import closing

import pytest

from sanning_anchor import Filters, Selection, copy, open_log_store
from tests.support.released import Release
from tests.support.trail import KEY, SEED, SUBJECT, anchorer_on, assert_verified

WRITER = f"""
import sys
from sanning_anchor import Anchorer, LocalEd25519Signer
signer = LocalEd25519Signer.from_seed_hex({SEED!r})
with Anchorer(environment="dev", signer=signer, subject={SUBJECT!r}, log_store=sys.argv[1]) as old:
    for line in sys.stdin:
        print(old.anchor(line.encode(), chain="ledger", case_id="4471").status, flush=True)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("released"))


@pytest.fixture(params=["folder", "s3_url", "postgres_url"])
def url(request, tmp_path):
    return (
        tmp_path / "trail" if request.param == "folder" else request.getfixturevalue(request.param)
    )


def assert_refuses(released, url):
    verify = released.start("-m", "sanning_anchor", "verify", url, "--key", KEY)
    _, complaint = verify.communicate(timeout=120)
    assert verify.returncode == 2
    assert "and this release knows version" in complaint


def test_an_old_reader_refuses_a_new_store(released, url):
    with anchorer_on(url) as anchorer:
        anchorer.anchor(b"new")
    assert_refuses(released, url)


def test_an_old_writer_goes_on_beside_a_new_one(released, url, tmp_path):
    with released.start("-c", WRITER, url) as old:

        def old_records():
            print("old", file=old.stdin, flush=True)
            assert old.stdout.readline() == "delivered\n"

        old_records()
        with anchorer_on(url) as anchorer:
            for _ in range(2):
                anchorer.anchor(b"new", chain="ledger", case_id="4471")
                old_records()
        assert old.communicate(timeout=120) == ("", "")
    assert assert_verified(url).records == 5
    assert assert_verified(url, filters=Filters(case="4471")).records == 5
    assert_refuses(released, url)

    assert copy(url, tmp_path / "copy").problems == []
    assert assert_verified(tmp_path / "copy").records == 5
    assert_refuses(released, tmp_path / "copy")


def with_both_layouts(released, url):
    """A store of release 0.1 where Sanning's SDK has written too."""
    assert released.start("-c", WRITER, url).communicate("old\n", timeout=120)[0] == "delivered\n"
    objects = open_log_store(url).objects
    objects.put_if_absent("sanning-logstore.json", b'{"layout":"sanning.logstore/v1"}')
    return objects


def test_an_old_reader_refuses_new_batches_in_a_folder_with_both_layouts(released, tmp_path):
    objects = with_both_layouts(released, tmp_path)
    with anchorer_on(tmp_path) as anchorer:
        anchorer.anchor(b"new")
    assert_refuses(released, tmp_path)
    assert assert_verified(tmp_path).records == 2
    assert objects.get("sanning-logstore.json") == b'{"layout":"sanning.logstore/v1"}'


def test_a_bucket_with_both_layouts_needs_its_marker_deleted(released, s3_server, s3_url, caplog):
    with_both_layouts(released, s3_url)
    anchorer_on(s3_url).close()
    assert "delete sanning-anchor.json there" in caplog.text
    s3_server.admin.delete_object(Bucket=s3_url.split("/")[2], Key="trail/sanning-anchor.json")
    with anchorer_on(s3_url) as anchorer:
        anchorer.anchor(b"new")
    assert_refuses(released, s3_url)
    assert assert_verified(s3_url).records == 2


def test_postgres_keeps_the_meaning_of_old_rows(released, postgres_url):
    step = """event_type="step.tool_start", metadata={"run": {"run_id": "mine"}}"""
    old = released.start("-c", WRITER.replace('chain="ledger"', step), postgres_url)
    assert old.communicate("old\n", timeout=120) == ("delivered\n", "")
    with anchorer_on(postgres_url) as anchorer:
        anchorer.anchor(b"new")
    with closing(open_log_store(postgres_url)) as store:
        for ref in store.find(Selection()):
            batch = store.read(ref)
            is_old = batch.checkpoint.checkpoint_version == 1
            assert (batch.problems, ref.label) == ([], None if is_old else batch.label)
