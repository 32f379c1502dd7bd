"""Plugins and logging handlers run on the recorder's threads, and must not end or block them."""

import asyncio
import logging
import threading
from contextlib import contextmanager

import pytest

from sanning_anchor import AnchorCallbackHandler, verify
from tests.support.faults import FaultyStore, RemoteSigner
from tests.support.servers import eventually
from tests.support.trail import KEY, anchorer_on, assert_verified, kinds


@contextmanager
def cancelling(plugin, method, when=lambda *arguments: True):
    """As a plugin that wraps an async client may. `CancelledError` is no `Exception`."""
    real, raised = getattr(plugin, method), []

    def call(*arguments):
        if when(*arguments):
            raised.append(method)
            raise asyncio.CancelledError
        return real(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(plugin, method, call)
        yield
        eventually(lambda: raised)


@pytest.mark.parametrize("what", ["append", "link", "envelope", "checkpoint"])
def test_a_cancelled_call_is_a_gap_and_recording_goes_on(what, store):
    signer = RemoteSigner()
    fault = {
        "append": (store, "append"),
        "link": (store, "create"),
        "envelope": (signer, "sign", lambda message: message.startswith(b"{")),
        "checkpoint": (signer, "sign", lambda message: b"/checkpoint/" in message),
    }[what]
    with anchorer_on(store, signer=signer, timeout=2) as anchorer:
        with cancelling(*fault):
            gap = anchorer.anchor(content=b"x", chain="ledger" if what == "link" else None)
        assert "CancelledError" in gap.error
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert kinds(verify(store, KEY)) == {"lost"}


def test_a_cancelled_call_does_not_end_the_draining(store):
    spool = FaultyStore()
    with anchorer_on(store, spool=spool, timeout=2) as anchorer:
        with cancelling(spool, "read"), cancelling(store, "append"):
            outcome = anchorer.anchor(content=b"x")
            assert outcome.status == "buffered"
        eventually(lambda: outcome.status == "delivered")
    assert_verified(store)


def test_a_chain_store_that_answers_nothing_is_not_filled_with_links(store):
    create = store.create
    store.create = lambda link: create(link) and None
    with anchorer_on(store, timeout=1) as anchorer:
        assert "True or False" in anchorer.anchor(content=b"x", chain="ledger").error
    assert {link.number for link in store.links()} == {0}


def test_a_witness_that_gives_no_bytes_costs_only_the_timestamp(store, caplog):
    class Witness:
        kind = "rfc3161"

        def timestamp(self, message):
            return None

    with anchorer_on(store, witness=Witness()) as anchorer:
        anchorer.anchor(content=b"x")
    assert "no timestamp" in caplog.text
    assert_verified(store)


def test_close_returns_while_the_spool_hangs_on_the_closing_head(store):
    spool = FaultyStore()
    anchorer = anchorer_on(store, spool=spool, timeout=0.5)
    store.fault = store.links_fault = "down"
    spool.links_fault = "hang"
    anchorer.anchor(content=b"x")
    closer = threading.Thread(target=anchorer.close, daemon=True)
    closer.start()
    closer.join(20)
    assert not closer.is_alive()
    spool.links_fault = None


@contextmanager
def on_warning(action):
    handler, logger = logging.Handler(), logging.getLogger("sanning_anchor")
    handler.emit = action
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def test_a_logging_handler_that_raises(store):
    with anchorer_on(store, timeout=2) as anchorer, on_warning(lambda record: 1 / 0):
        store.fault = "refuse"
        assert "access denied" in anchorer.anchor(content=b"x").error
        store.fault = None
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert kinds(verify(store, KEY)) == {"lost"}


def test_a_logging_handler_that_anchors(store):
    anchorer, logged = anchorer_on(store), []
    handler = AnchorCallbackHandler(anchorer)
    with on_warning(lambda record: logged.append(anchorer.anchor(content=b"a warning"))):
        too_large = None, ["x" * 2**20] * 600
        threading.Thread(
            target=handler.on_chain_start, args=too_large, kwargs={"run_id": "root"}, daemon=True
        ).start()
        assert eventually(lambda: logged)[0].status == "delivered"
    anchorer.close()
