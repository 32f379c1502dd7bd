"""The auditor's commands."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

import sanning_anchor as api
from sanning_anchor.cli import options
from sanning_anchor.cli.terminal import counted, print_json, progress_bar, say

if TYPE_CHECKING:
    from sanning_anchor.audit.findings import Verdict

EXIT_CODES: "dict[Verdict, int]" = {"verified": 0, "failed": 1, "incomplete": 3}


def _print(result: Any, as_json: bool) -> None:
    if as_json:
        print_json(result.as_json())
    else:
        from sanning_anchor.cli.views import print_result

        print_result(result)


def _answer(result: Any, as_json: bool) -> int:
    """Prints runs. Their verdict decides the exit code only if keys were given."""
    _print(result, as_json)
    return EXIT_CODES[result.verification.verdict] if result.verification else 0


@click.command()
@click.argument("trail", metavar="STORE|PACK")
@options.keys
@options.filters
@click.option("--expect", metavar="FILE", help="Heads taken earlier, which must still be there.")
@options.chain_store
@options.witness_root
@click.option("--report", metavar="FILE.html", help="Also write a report.")
@options.jobs
@click.option("--scheduler", metavar="ADDRESS", help="Share the work out on a Dask cluster.")
@options.as_json
def verify(
    trail: str, report: str | None, scheduler: str | None, as_json: bool, **given: Any
) -> int:
    """Check every signature, hash and link, offline.

    Exits 0 if verified, 1 if failed, 3 if incomplete, and 2 on wrong usage.
    """
    from sanning_anchor.audit.spreading import dask_executor
    from sanning_anchor.exports.report import checked_report_path

    if report is not None:
        checked_report_path(report)
    cluster = nullcontext() if scheduler is None else dask_executor(scheduler)
    with cluster as executor, progress_bar("verifying") as progress:
        result = api.verify(trail, executor=executor, progress=progress, **given)
    _print(result, as_json)
    if report is not None:
        api.write_report(trail, result, report, given["filters"])
    return EXIT_CODES[result.verdict]


@click.command()
@click.argument("store")
@options.filters
@options.keys
@options.jobs
@options.as_json
def runs(store: str, as_json: bool, **given: Any) -> int:
    """List runs. With --key, verify them too."""
    with progress_bar("reading") as progress:
        result = api.runs(store, progress=progress, **given)
    return _answer(result, as_json)


@click.command()
@click.argument("store")
@click.argument("run")
@options.keys
@options.as_json
def show(store: str, run: str, as_json: bool, **given: Any) -> int:
    """Show one run as a tree. RUN is its id, or a prefix of it."""
    result = api.show(store, run, **given)
    return _answer(result, as_json)


@click.command()
@click.argument("trail", metavar="STORE|PACK")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.keys
@options.filters
@options.jobs
@options.as_json
def check(trail: str, as_json: bool, **given: Any) -> int:
    """Find the verified step that produced or read each file."""
    with progress_bar("searching") as progress:
        result = api.check(trail, progress=progress, **given)
    _print(result, as_json)
    return EXIT_CODES[result.verdict]


@click.command()
@click.argument("store")
@click.option("--out", required=True, metavar="PACK.zip", help="The pack to write.")
@options.filters
@options.keys
@options.chain_store
@options.witness_root
@options.jobs
@options.as_json
def bundle(store: str, out: str, as_json: bool, **given: Any) -> int:
    """Pack the selected runs as evidence, with a report.

    No key is needed. With --key, the report says whether that key signed them.
    """
    with progress_bar("packing") as progress:
        result = api.bundle(store, out, progress=progress, **given)
    if not as_json:
        say(f"Wrote {out}: {counted(result.records, 'record')} in {counted(result.runs, 'run')}.")
    if as_json or any(finding.kind != "no_key" for finding in result.findings):
        _print(result, as_json)
    return int(result.verdict == "failed")


@click.command()
@click.argument("store")
@click.option("--agent", metavar="ID", help="Only this agent.")
@click.option("--json", is_flag=True, expose_value=False, help="The output is JSON either way.")
def heads(store: str, agent: str | None) -> int:
    """Print each writer's signed head, to keep elsewhere for --expect."""
    print_json(api.heads(store, agent=agent))
    return 0


COMMANDS = [verify, runs, show, check, bundle, heads]
