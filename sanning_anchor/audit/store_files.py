"""Checks the files of an object store that no record leads to."""

from sanning_anchor.audit.findings import Findings
from sanning_anchor.storage import object_backed, plain
from sanning_anchor.storage.opening import OpenStore


def check_store_files(store: OpenStore, has_batches: bool, findings: Findings) -> None:
    if isinstance(store.logs, object_backed.ObjectBackedStore):
        key = "sanning-anchor.json"
        if store.marker is None and has_batches:
            findings.add("missing_file", f"{key} is missing")
        elif store.marker is not None and store.marker not in [
            b'{"layout":"sanning-anchor.store/v%d"}\n' % v for v in (1, 2)
        ]:
            findings.add("damaged", f"{key} names no known layout")
    if store.plain:
        _check_plain(store.plain, findings)


def _check_plain(layout: plain.PlainLayout, findings: Findings) -> None:
    if layout.marker not in (None, b'{"layout":"sanning.logstore/v1"}'):
        findings.add("damaged", "sanning-logstore.json: it names no known layout")
    signed = {each.key.removeprefix(plain.ENVELOPES) for each in layout.list(plain.ENVELOPES)}
    for stored in layout.list(plain.RECORDS):
        if stored.key.removeprefix(plain.RECORDS) not in signed:
            findings.add("missing_file", f"{stored.key} has no envelope, so nothing vouches for it")
