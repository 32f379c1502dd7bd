"""Fills the report's template."""

import base64
import hashlib
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from sanning_anchor._support.output_file import checked_output, writing
from sanning_anchor._support.redaction import printable
from sanning_anchor._version import __version__
from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.exports.report.contents import Contents
from sanning_anchor.formats.times import now
from sanning_anchor.query.step import Step
from sanning_anchor.query.story import Gathering
from sanning_anchor.query.story import Run as RunTree
from sanning_anchor.query.times import duration, seconds_between
from sanning_anchor.storage.opening import StoreLike
from sanning_anchor.verifier.examination import examine
from sanning_anchor.verifier.filters import EVERYTHING, Filters
from sanning_anchor.verifier.request import Request
from sanning_anchor.verifier.verification import Verification

if TYPE_CHECKING:
    import jinja2

MAX_RECORDS = 20_000
_DOCTYPE = b"<!doctype html>"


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
    trail: StoreLike, request: Request, pack_name: str | None = None
) -> tuple[Verification, bytes]:
    """Verifies the trail, and draws the records that were checked."""
    from markupsafe import Markup

    contents, gathering, filters = Contents(), Gathering(), request.filters
    room, drawn = [MAX_RECORDS], set()

    def gather(records: Iterator[CheckedRecord]) -> None:
        for checked in records:
            room[0] -= 1
            if room[0] >= 0 or checked.run_id in drawn:
                drawn.add(checked.run_id or "")
                contents.add(checked)
                gathering.add(checked)

    examined = examine(trail, request, gather)
    verification, story = examined.verification, gathering.story(examined)
    trees, loose = story.runs, [each.step.records[0] for each in story.loose]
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
        left_out=max(verification.runs - len(trees), 0),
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
    return verification, page.encode()


def verify_with_report(
    trail: StoreLike, request: Request, path: str | os.PathLike[str]
) -> Verification:
    with writing(checked_output(path, _DOCTYPE)) as temporary:
        verification, page = render_report(trail, request)
        temporary.write_bytes(page)
    return verification


def write_report(
    trail: StoreLike,
    verification: Verification,
    path: str | os.PathLike[str],
    filters: Filters = EVERYTHING,
) -> None:
    """Writes the report of what `verify` returned for this trail and these filters."""
    request = verification._request or Request.to_verify((), filters)
    verify_with_report(trail, replace(request, state=None), path)
