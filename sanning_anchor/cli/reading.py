"""The commands that show what a trail holds."""

from typing import Any

import click

import sanning_anchor as api
from sanning_anchor.cli import options
from sanning_anchor.cli.terminal import EXIT_CODES, print_json, progress_bar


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
@click.argument("store")
@options.filters
@options.trust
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
@options.trust
@options.as_json
def show(store: str, run: str, as_json: bool, **given: Any) -> int:
    """Show one run as a tree. RUN is its id, or a prefix of it."""
    result = api.show(store, run, **given)
    return _answer(result, as_json)


@click.command()
@click.argument("trail", metavar="STORE|PACK")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.trust
@options.filters
@options.jobs
@options.as_json
def check(trail: str, as_json: bool, **given: Any) -> int:
    """Find the verified step that produced or read each file."""
    with progress_bar("searching") as progress:
        result = api.check(trail, progress=progress, **given)
    _print(result, as_json)
    return EXIT_CODES[result.verdict]


COMMANDS = [runs, show, check]
