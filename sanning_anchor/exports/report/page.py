"""Fills the report's template."""

import base64
import hashlib
import os
import shlex
from collections import defaultdict
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from sanning_anchor._support.redaction import printable
from sanning_anchor._version import __version__
from sanning_anchor.audit.filters import EVERYTHING, Filters
from sanning_anchor.audit.search import Found, search
from sanning_anchor.audit.sources import open_trail
from sanning_anchor.audit.spreading import Spread
from sanning_anchor.audit.tree import (
    RecordRef,
    RunTree,
    Step,
    duration,
    load_trees,
    seconds_between,
)
from sanning_anchor.audit.verification import Verification
from sanning_anchor.errors import DamagedError
from sanning_anchor.exports.output_file import checked_output, writing
from sanning_anchor.exports.report.contents import Contents
from sanning_anchor.formats.times import now
from sanning_anchor.storage.opening import StoreLike

if TYPE_CHECKING:
    import jinja2

MAX_RECORDS = 20_000
_DOCTYPE = b"<!doctype html>"


def _shown(found: Found, verification: Verification) -> Found:
    """No run that began after the verification. Past the limit, suspect runs, then the newest."""
    suspect = {finding.run_id for finding in verification.findings}
    judged = (
        run
        for run in found.runs.values()
        if run.run_id in suspect or run.start <= (verification.end or "")
    )
    room, kept = MAX_RECORDS, set()
    for run in sorted(judged, key=lambda run: (run.run_id in suspect, run.start), reverse=True):
        if room <= 0:
            break
        kept.add(run.run_id)
        room -= run.records
    runs = {run_id: run for run_id, run in found.runs.items() if run_id in kept}
    return replace(found, runs=runs, loose=dict(islice(found.loose.items(), max(room, 100))))


def _bar(step: Step, run: RunTree) -> tuple[float, float]:
    """Where the step lies in its run's time, in per cent."""
    whole = seconds_between(run.summary.start, run.summary.end) or 1
    offset = seconds_between(run.summary.start, step.start or step.end) or 0
    length = seconds_between(step.start, step.end or run.summary.end) or 0
    return round(100 * offset / whole, 2), round(100 * length / whole, 2)


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "count": "{:,}".format,
        "duration": duration,
        "when": lambda time: f"{time[:10]} {time[11:19]} UTC" if time else "",
    }
    return environment.from_string(_resource("report.html"))


def render_report(
    trail: StoreLike, verification: Verification, filters: Filters, pack_name: str | None = None
) -> bytes:
    from markupsafe import Markup

    contents = Contents()
    found = Found()
    trees: list[RunTree] = []
    loose: list[RecordRef] = []
    try:
        with open_trail(trail) as opened:
            found = search(opened.source, filters.cleaned(), opened.spread(Spread()))
            trees, loose = load_trees(opened.source, _shown(found, verification), contents.add)
    except DamagedError:
        if verification.verdict != "failed":
            raise
    findings_by_run = defaultdict(list)
    for finding in verification.findings:
        findings_by_run[finding.run_id].append(finding)
    signers = [key for key in verification.trusted_keys if key in verification.keys]
    keys = "".join(f" --key {key}" for key in signers) or " --key PUBLIC_KEY"
    script = _resource("report.js")
    page = _template().render(
        result=verification,
        trees=trees,
        loose=loose,
        left_out=len(found.runs) - len(trees) + len(found.loose) - len(loose),
        drawn={tree.summary.run_id: tree.summary for tree in trees},
        scope=[(name, value) for name, value in vars(filters).items() if value is not None],
        findings_by_run=findings_by_run,
        failed_events={each.event_id for each in verification.findings if each.verdict == "failed"},
        only_lacks_key=[finding.kind for finding in verification.findings] == ["no_key"],
        files=[(tree, step, file) for tree in trees for step in tree.steps for file in step.files],
        packed=contents.packed,
        bar=_bar,
        seconds_between=seconds_between,
        command=pack_name
        and f"sanning-anchor verify {shlex.quote(pack_name)}{keys} --report report.html",
        made_at=now(),
        version=__version__,
        style=Markup(_resource("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def checked_report_path(path: str | os.PathLike[str]) -> Path:
    return checked_output(path, _DOCTYPE)


def write_report(
    trail: StoreLike,
    verification: Verification,
    path: str | os.PathLike[str],
    filters: Filters = EVERYTHING,
) -> None:
    """Writes the report of what `verify` returned for this trail and these filters."""
    with writing(checked_report_path(path)) as temporary:
        temporary.write_bytes(render_report(trail, verification, filters))
