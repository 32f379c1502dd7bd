"""The newest signed checkpoint of each writer, to keep elsewhere and expect later."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor._support.user_input import read_bytes
from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.inspection import check_checkpoint
from sanning_anchor.audit.trust import Trust
from sanning_anchor.errors import DamagedError, UsageError
from sanning_anchor.formats.canonical import canonical, parse, sha256, shaped
from sanning_anchor.formats.checkpoint import Mark
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import now
from sanning_anchor.plugins.protocols import BatchRef, Depth, Selection
from sanning_anchor.storage.opening import StoreLike, open_existing

FORMAT = "sanning-anchor.heads/v1"

HeadsLike = Mapping[str, Any] | str | os.PathLike[str]


class _Entry(msgspec.Struct):
    checkpoint: dict[str, Any]
    signature: str


class _Heads(msgspec.Struct):
    format: str
    heads: list[_Entry]


class ExpectedHead(NamedTuple):
    writer: str
    agent_id: str
    mark: Mark


def heads(store: StoreLike, *, agent: str | None = None) -> dict[str, Any]:
    """As JSON, for `verify(expect=...)`. Nothing is verified here."""
    with open_existing(store) as opened:
        newest: dict[str, BatchRef] = {}
        for ref in opened.logs.find(Selection(agent=agent)):
            if ref.writer and ref.number >= newest.get(ref.writer, ref).number:
                newest[ref.writer] = ref

        def read(ref: BatchRef) -> dict[str, Any]:
            try:
                signed = opened.logs.read(ref, Depth.INDEX).signed
                return {"checkpoint": parse(signed.body, "it"), "signature": signed.signature.hex()}
            except DamagedError as error:
                raise DamagedError(f"{ref.name}: {error}") from None

        if not newest:
            raise UsageError("there are no checkpoints there, so no heads")
        entries = list(prefetch(read, sorted(newest.values())))
    return {"format": FORMAT, "taken_at": now(), "heads": entries}


def read_expected(given: HeadsLike, findings: Findings) -> list[ExpectedHead]:
    """Checkpoints are made canonical again, so a file that was reformatted still works.

    Whose key signed a head is judged where its batch is, so other agents' heads do no harm.
    """
    try:
        what = "the heads file"
        # Given bytes, `json` also reads the UTF-16 that PowerShell's `>` writes.
        members = given if isinstance(given, Mapping) else json.loads(read_bytes(given, what))
        listed = shaped(members, _Heads, what)
        if listed.format != FORMAT or not listed.heads:
            raise UsageError(f"{what} lists no heads, or is not in the format {FORMAT}")
        signed = [
            Signed(canonical(each.checkpoint), bytes.fromhex(each.signature))
            for each in listed.heads
        ]
    except (DamagedError, ValueError, RecursionError) as error:
        raise UsageError(f"the expected heads cannot be used: {error}") from None
    expected = []
    for position, each in enumerate(signed):
        if said := check_checkpoint(each, f"expected head {position}", Trust(()), findings):
            expected.append(ExpectedHead(said.writer, said.agent_id, said.mark(sha256(each.body))))
    return expected
