"""Options that several commands share."""

import os
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

import sanning_anchor

if TYPE_CHECKING:
    from sanning_anchor.audit.trust import KeyLike

Command = Callable[..., int]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
jobs = click.option("--jobs", type=click.IntRange(1), help="Processes to use. Default: all cores.")
chain_store = click.option("--chain-store", metavar="STORE", help="A chain store kept elsewhere.")
witness_root = click.option(
    "--witness-root", metavar="FILE", help="The timestamp authority's root certificate."
)

_FILTERS = {
    "run": ("--run", "RUN", "A run's id, or a prefix of it."),
    "case": ("--case", "ID", "Only this case."),
    "agent": ("--agent", "ID", "Only this agent."),
    "start": ("--from", "TIME", "A date or time. UTC unless it has an offset."),
    "end": ("--to", "TIME", "A date or time. A date includes that day."),
    "thread": ("--thread", "ID", "Only this LangGraph thread."),
    "model": ("--model", "NAME", "Only runs that called this model."),
    "tool": ("--tool", "NAME", "Only runs that called this tool."),
}


def filters(command: Command) -> Command:
    """Passes `filters`."""

    @wraps(command)
    def with_filters(**given: Any) -> int:
        chosen = {name: given.pop(name) for name in _FILTERS}
        return command(filters=sanning_anchor.Filters(**chosen), **given)

    decorated: Command = with_filters
    for name, (flag, metavar, description) in reversed(_FILTERS.items()):
        decorated = click.option(flag, name, metavar=metavar, help=description)(decorated)
    return decorated


def keys(command: Command) -> Command:
    """Passes `keys`."""

    @click.option("--key", multiple=True, metavar="HEX", help="A public key to trust. Repeatable.")
    @click.option("--key-file", multiple=True, metavar="FILE", help="Keys, each with its period.")
    @wraps(command)
    def with_keys(key: tuple[str, ...], key_file: tuple[str, ...], **given: Any) -> int:
        paths = [each for each in key if os.path.isfile(os.path.expanduser(each))]
        trusted: list[KeyLike] = [
            part for each in key if each not in paths for part in each.split(",")
        ]
        for path in (*paths, *key_file):
            trusted += sanning_anchor.read_key_file(path)
        return command(keys=trusted, **given)

    return with_keys
