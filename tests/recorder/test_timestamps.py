import time

import pytest

from sanning_anchor import WitnessError
from sanning_anchor.formats.links import Head, parse_link
from sanning_anchor.recorder import publisher
from tests.support.servers import eventually
from tests.support.trail import anchorer_on


class Witness:
    kind = "rfc3161"

    def __init__(self, works=True):
        self.asked, self.works = [], works

    def timestamp(self, message):
        self.asked.append(time.monotonic())
        if not self.works:
            raise WitnessError("429")
        return b"token"


@pytest.fixture(autouse=True)
def quick_heads(monkeypatch):
    monkeypatch.setattr(publisher, "HEAD_SECONDS", 0)
    monkeypatch.setattr(publisher, "_POLL_SECONDS", 0.005)


def heads(store):
    links = (parse_link(link.data)[0] for link in store.links())
    return [each for each in links if isinstance(each, Head)]


def test_by_default_a_short_writer_asks_once(store):
    witness = Witness()
    with anchorer_on(store, witness=witness) as anchorer:
        eventually(lambda: anchorer.anchor("x") and len(heads(store)) > 5)
    assert len(witness.asked) == 1
    assert [head.final for head in heads(store) if head.witness] == [True]


def test_the_last_batch_of_an_idle_writer_gets_a_timestamp(store):
    witness = Witness()
    with anchorer_on(store, witness=witness, witness_interval=0.1) as anchorer:
        anchorer.anchor("x")
        eventually(lambda: any(head.witness for head in heads(store)))
        time.sleep(0.3)
        assert len(witness.asked) == 1


@pytest.mark.parametrize(("works", "pauses"), [(True, [1, 1, 1]), (False, [2, 4, 8])])
def test_requests_keep_their_distance_and_back_off(works, pauses, store):
    witness = Witness(works)
    with anchorer_on(store, witness=witness, witness_interval=0.05) as anchorer:
        eventually(lambda: anchorer.anchor("x") and len(witness.asked) > 3)
    for at, pause in enumerate(pauses):
        assert witness.asked[at + 1] - witness.asked[at] >= 0.05 * pause
