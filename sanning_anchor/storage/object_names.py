"""Object keys. A batch's key says enough of it that a listing alone narrows a search."""

import hashlib
import re
from collections.abc import Iterable
from datetime import date, timedelta

from sanning_anchor.formats.batch import MAX_SPAN_SECONDS, Batch
from sanning_anchor.formats.links import slug
from sanning_anchor.plugins.protocols import BatchRef, Selection, StoredObject

BATCHES = "batches/"
CHAINS = "chains/"

_RUN_DIGITS = 12
_HEX = re.compile(r"[0-9a-f]*")
_TIME = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}Z"
_BATCH_KEY = re.compile(
    rf"{BATCHES}[\d-]{{10}}/(?P<agent>[^/]+)/(?P<writer>[0-9a-f]{{16}})_(?P<number>\d{{10}})"
    rf"_(?P<start>{_TIME})_(?P<end>{_TIME})"
    r"_(?P<low>[0-9a-f]*)-(?P<high>[0-9a-f]*)_(?P<cases>[0-9a-f]+)\.zst",
    re.ASCII,
)
_LINK_KEY = re.compile(rf"{CHAINS}(?P<chain>.+)/(?P<number>\d{{12}})\.json", re.ASCII)


def is_litter(key: str) -> bool:
    """Whether a file browser, a console's "create folder" or an unfinished write left this."""
    name = key.rpartition("/")[2]
    return name in ("", "Thumbs.db", "desktop.ini") or name.startswith(".")


def _run_digits(run_id: str) -> str | None:
    """LangChain's run ids start with their time, so those of one batch lie close together."""
    digits = run_id.replace("-", "")[:_RUN_DIGITS]
    return digits if _HEX.fullmatch(digits) else None


def _run_range(runs: list[str]) -> str:
    digits = [_run_digits(run) or "" for run in runs]
    if any(len(each) < _RUN_DIGITS for each in digits):
        return f"{'0' * _RUN_DIGITS}-{'f' * _RUN_DIGITS}"
    return f"{min(digits, default='')}-{max(digits, default='')}"


def _case_bits(cases: Iterable[str]) -> int:
    """A 64-bit Bloom filter."""
    bits = 0
    for case in cases:
        for byte in hashlib.sha256(case.encode(errors="replace")).digest()[:2]:
            bits |= 1 << (byte & 63)
    return bits


def batch_key(batch: Batch) -> str:
    checkpoint, index = batch.checkpoint, batch.index
    period = f"{checkpoint.interval_start}_{checkpoint.interval_end}".replace(":", "-")
    return (
        f"{BATCHES}{checkpoint.interval_end[:10]}/{slug(checkpoint.agent_id)}/"
        f"{checkpoint.writer}_{checkpoint.batch:010}_{period}"
        f"_{_run_range(index.runs)}_{_case_bits(index.cases):x}.zst"
    )


def listing_bounds(selection: Selection) -> tuple[str, str]:
    start = BATCHES + selection.start[:10] if selection.start else ""
    if not selection.end or selection.end >= "9999":
        return start, ""
    last_day = date.fromisoformat(selection.end[:10]) + timedelta(seconds=MAX_SPAN_SECONDS)
    return start, f"{BATCHES}{last_day}~"


def _time(text: str) -> str:
    return text[:11] + text[11:].replace("-", ":")


def select(objects: Iterable[StoredObject], selection: Selection) -> Iterable[BatchRef]:
    agent = selection.agent and slug(selection.agent)
    cases = _case_bits([selection.case] if selection.case else [])
    runs = [_run_digits(run) or "" for run in selection.runs]
    for key, version, problem in objects:
        match = _BATCH_KEY.fullmatch(key)
        if match is None:
            if not is_litter(key):
                yield BatchRef(key, "", 0, "", "", version, "it is not named as a batch is")
            continue
        of_agent, writer, number, start, end, low, high, bits = match.groups()
        if runs and not (low and any(low[: len(run)] <= run <= high[: len(run)] for run in runs)):
            continue
        if (agent and agent != of_agent) or (cases and int(bits, 16) & cases != cases):
            continue
        start, end = _time(start), _time(end)
        if selection.overlaps(start, end):
            yield BatchRef(key, writer, int(number), start, end, version, problem)


def link_key(chain: str, number: int) -> str:
    return f"{CHAINS}{chain}/{number:012}.json"


def link_place(key: str) -> tuple[str, int] | None:
    match = _LINK_KEY.fullmatch(key)
    return (match["chain"], int(match["number"])) if match else None
