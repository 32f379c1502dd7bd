"""`bundle`: an evidence pack of chosen runs, with nothing of any other."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import orjson
from nacl.signing import SigningKey

from sanning_anchor.audit.filters import EVERYTHING, Filters
from sanning_anchor.audit.part import Parsed, Part, read_parts
from sanning_anchor.audit.search import Found, search
from sanning_anchor.audit.sources import open_trail
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.trust import KeyLike, Trust
from sanning_anchor.audit.verification import Verification
from sanning_anchor.audit.verifying import verify
from sanning_anchor.audit.witnessing import Stamps, bridge
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.exports.output_file import checked_output, writing
from sanning_anchor.exports.report import render_report
from sanning_anchor.formats import pack
from sanning_anchor.formats.canonical import (
    canonical,
    canonical_plain,
    canonical_struct,
    parse,
    sha256,
)
from sanning_anchor.formats.checkpoint import STAMP_VERSION, Checkpoint, Stamp, Subtree
from sanning_anchor.formats.merkle import Tree, leaf_hash
from sanning_anchor.formats.record import GENESIS
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import now
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import ChainStore, Depth
from sanning_anchor.storage.opening import Progress, StoreLike

MAX_RECORDS = 50_000
_REPORT_ALLOWANCE_BYTES = 96 * 2**20


def _too_large(limit: str) -> UsageError:
    return UsageError(f"a pack holds {limit} at most; select fewer runs, or hand over a copy")


class _Packer:
    def __init__(self, archive: zipfile.ZipFile, found: Found) -> None:
        self._archive = archive
        self._found = found
        self._stamps: dict[str, pack.PackedStamp] = {}
        self._events: list[pack.PackedEvent] = []
        self._unsealed: list[Parsed] = []
        self._room = pack.MAX_PACK_BYTES - _REPORT_ALLOWANCE_BYTES
        self.checkpoints: list[Checkpoint] = []

    def _write(self, name: str, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise _too_large(f"{pack.MAX_PACK_BYTES >> 30} GiB, unpacked,")
        self._archive.writestr(name, data)

    def add(self, part: Part) -> None:
        problems: list[str] = []
        chosen = {at: parsed for at, parsed in part.readable(problems) if self._found.wants(parsed)}
        if problems:
            raise DamagedError(f"{problems[0]}; a pack would hide that, so none was made")
        for parsed in chosen.values():
            if parsed.entry.content is not None:
                self._write(pack.log_name(parsed.envelope.event_id), parsed.entry.content)
        if part.signed is None:
            self._unsealed += (parsed.without_content() for parsed in chosen.values())
            return
        self.add_stamp(part.signed)
        self._add_events(
            chosen, [entry.envelope for entry in part.entries], sha256(part.signed.body)
        )
        if part.batch and chosen:
            self.checkpoints.append(part.batch.checkpoint)

    def add_stamp(self, signed: Signed) -> None:
        reference = sha256(signed.body)
        signature = signed.signature.hex() or None
        self._stamps[reference] = pack.PackedStamp(reference, signed.body.hex(), None, signature)

    def add_timestamps(self, stamps: Stamps) -> None:
        for covered, timestamp in stamps:
            if stamp := self._stamps.get(covered):
                stamp.anchor_ref = pack.AnchorRef(timestamp.kind, sha256(timestamp.token))
                stamp.timestamp_token = timestamp.token

    def _add_events(self, chosen: dict[int, Parsed], leaves: list[bytes], stamp_ref: str) -> None:
        tree = Tree(leaves)
        for at, parsed in chosen.items():
            path = [node.hex() for node in tree.audit_path(at)]
            proof = pack.Inclusion(leaf_hash(leaves[at]).hex(), at, len(leaves), path, stamp_ref)
            envelope = parse(parsed.entry.envelope, "an envelope")
            self._events.append(pack.PackedEvent(envelope, parsed.entry.record.hex(), proof))

    def _stamp_unsealed(self) -> None:
        """A pack needs a stamp, so records with no checkpoint get an unsigned one."""
        records = sorted(self._unsealed, key=lambda each: (each.envelope.signed_at, each.seq))
        leaves = [canonical(parse(each.entry.envelope, "an envelope")) for each in records]
        root, reference = Tree(leaves).root, sha256(b"unsealed")
        period = records[0].envelope.signed_at, records[-1].envelope.signed_at
        subtrees = {reference: Subtree(0, len(leaves), root)}
        body = canonical_struct(
            Stamp(STAMP_VERSION, reference, *period, root, len(leaves), subtrees)
        )
        self.add_stamp(Signed(body, b""))
        self._add_events(dict(enumerate(records)), leaves, sha256(body))

    def finish(self) -> None:
        if self._unsealed:
            self._stamp_unsealed()
        body = canonical(msgspec.to_builtins(pack.Body(list(self._stamps.values()), self._events)))
        # Trust rests on the records' and checkpoints' keys, so the assembler's is thrown away.
        key, time = SigningKey.generate(), now()
        members: dict[str, Any] = {
            "spec_version": "sanning.evidence/v1",
            "body_type": "sanning.stamp.evidence/v2",
            "issuer": {"kind": "assembler"},
            "gateway": None,
            "previous_hash": GENESIS,
            "signature_alg": "ed25519",
            "generated_at": time,
            "verdict": {
                "status": "partial",
                "summary": "Stamps are sealed by the agent's own key. Verify this yourself.",
                "counts": {"events": len(self._events), "stamps": len(self._stamps)},
                "as_of": time,
            },
            "body": orjson.Fragment(body),
            "body_hash": sha256(body),
            "public_key": bytes(key.verify_key).hex(),
        }
        members["signature"] = key.sign(canonical_plain(members)).signature.hex()
        encoded = canonical_plain(members)
        if len(encoded) > pack.MAX_BUNDLE_BYTES:
            raise _too_large(f"{pack.MAX_BUNDLE_BYTES >> 20} MiB of records and proofs")
        self._write(pack.BUNDLE, encoded)


def _archive(path: Path, mode: Any) -> zipfile.ZipFile:
    return zipfile.ZipFile(path, mode, zipfile.ZIP_DEFLATED, compresslevel=1)


def bundle(
    store: StoreLike,
    out: str | os.PathLike[str],
    filters: Filters = EVERYTHING,
    *,
    keys: KeyLike | Iterable[KeyLike] = (),
    chain_store: loading.Location | ChainStore | None = None,
    witness_root: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Writes the pack, and returns the verification that its report shows.

    `keys` and `witness_root` serve only that report. `chain_store` is where the timestamps are,
    if not beside the batches.
    """
    trusted = [keys] if isinstance(keys, KeyLike) else list(keys)
    Trust(trusted)
    filters, target = filters.cleaned(), checked_output(out, b"PK")
    with open_trail(store) as opened, writing(target) as temporary:
        if opened.store is None:
            raise UsageError("that is a pack already; a pack is made from a store")
        found = search(opened.source, filters, Spread(jobs, None, progress))
        if not found.records:
            raise found.nothing("no record to pack matches the selection")
        if found.records > MAX_RECORDS:
            raise _too_large(f"{MAX_RECORDS:,} records")
        with _archive(temporary, "w") as archive, loading.chain_store_at(chain_store) as separate:
            packer = _Packer(archive, found)
            for _, part in read_parts(opened.source, found.units(), Depth.CONTENTS):
                packer.add(part)
            chains = [each for each in (opened.store.chains, separate) if each is not None]
            between, timestamps = bridge(opened.store.logs, chains, packer.checkpoints)
            for signed in between:
                packer.add_stamp(signed)
            packer.add_timestamps(timestamps)
            packer.finish()
        verification = verify(temporary, trusted, witness_root=witness_root)
        report = render_report(temporary, verification, EVERYTHING, pack_name=target.name)
        with _archive(temporary, "a") as archive:
            archive.writestr(pack.REPORT, report)
    return verification
