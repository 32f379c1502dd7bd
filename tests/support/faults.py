"""Stores and signers that fail when told to."""

import threading
import time

from sanning_anchor import StoreError, StoreUnavailableError
from sanning_anchor.testing import MemoryKeyStore, MemoryStore
from tests.support.trail import SIGNER


def _misbehave(store, attribute):
    while getattr(store, attribute) == "hang":
        time.sleep(0.005)
    if getattr(store, attribute) == "refuse":
        raise StoreError("access denied")
    if getattr(store, attribute) == "down":
        raise StoreUnavailableError("connection refused")


class FaultyStore(MemoryStore):
    """`fault` is None, "refuse", "down", "hang" or "lose reply"; `links_fault` likewise."""

    def __init__(self, delay=0):
        super().__init__()
        self.fault = self.links_fault = None
        self.only = lambda batch: True
        self.delay = delay
        self.attempts = 0

    def append(self, batch):
        self.attempts += 1
        time.sleep(self.delay)
        affected = self.only(batch)
        if affected:
            _misbehave(self, "fault")
        super().append(batch)
        if affected and self.fault == "lose reply":
            raise TimeoutError("no reply")

    def create(self, link):
        _misbehave(self, "links_fault")
        return super().create(link)

    def refuse_records_of(self, event_type):
        self.only = lambda batch: any(event_type.encode() in each.record for each in batch.entries)
        self.fault = "refuse"


class FaultyKeyStore(MemoryKeyStore):
    """`fault` is None, "refuse", "down" or "hang"."""

    fault = None

    def put(self, name, key):
        _misbehave(self, "fault")
        super().put(name, key)


class RemoteSigner:
    """The test key as a plain `Signer`. `fault(message)` may raise, wait or return a signature."""

    def __init__(self, delay=0):
        self.delay = delay
        self.fault = lambda message: None
        self.most_at_once = self.active = 0
        self._lock = threading.Lock()

    def public_key(self):
        return SIGNER.public_key()

    def sign(self, message):
        with self._lock:
            self.active += 1
            self.most_at_once = max(self.most_at_once, self.active)
        try:
            time.sleep(self.delay)
            return self.fault(message) or SIGNER.sign(message)
        finally:
            with self._lock:
                self.active -= 1
