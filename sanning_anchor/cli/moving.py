"""Commands that move records."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import sanning_anchor as api
from sanning_anchor._support.plurals import counted
from sanning_anchor.cli import options
from sanning_anchor.cli.terminal import print_json, progress_bar, say

if TYPE_CHECKING:
    from sanning_anchor.storage.mover import Transfer


def _transfer(move: "Callable[..., Transfer]", as_json: bool, **given: Any) -> int:
    with progress_bar("copying") as progress:
        result = move(progress=progress, **given)
    if as_json:
        print_json(vars(result))
    else:
        say(f"Copied {counted(result.copied, 'item')}; {result.already_there:,} already there.")
        if result.without_content:
            say(f"  {counted(result.without_content, 'record')} without content: it was erased")
        for problem in result.problems:
            say(f"  not copied: {problem}", "red")
    return int(bool(result.problems))


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("--agent", metavar="ID", help="Only this agent.")
@options.as_json
def copy(**given: Any) -> int:
    """Copy a store, or drain a spool. Run it again to resume."""
    return _transfer(api.copy, **given)


@click.command()
@click.argument("source", metavar="STORE")
@click.argument("destination", metavar="DIR")
@click.option(
    "--key-store", metavar="URL", help="Opens encrypted contents. The export is in clear."
)
@options.as_json
def export(**given: Any) -> int:
    """Write a store out in the plain layout, sanning.logstore/v1."""
    return _transfer(api.export, **given)


@click.command()
@click.argument("store")
@click.option(
    "--api-key", envvar="SANNING_API_KEY", show_envvar=True, required=True, help="The plane's key."
)
@click.option("--base-url", metavar="URL", help="Default: $SANNING_BASE_URL, else Sanning's.")
@click.option("--signer", metavar="URL", help="To enrol its key, if the plane does not know it.")
@options.filters
@options.as_json
def redeliver(store: str, as_json: bool, **given: Any) -> int:
    """Send stored envelopes to the control plane again."""
    with progress_bar("sending") as progress:
        result = api.redeliver(store, progress=progress, **given)
    if as_json:
        print_json(vars(result))
    else:
        say(f"The control plane accepted {counted(result.accepted, 'envelope')}.")
        for cause, count in result.failures.items():
            say(f"  {count:,} not accepted: {cause}", "red")
        for problem in result.problems:
            say(f"  could not read {problem}", "red")
    return int(bool(result.failures or result.problems))


COMMANDS = [copy, export, redeliver]
