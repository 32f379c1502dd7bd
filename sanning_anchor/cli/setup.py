"""Commands for setting up: keys, plugins and health."""

from typing import TYPE_CHECKING

import click

import sanning_anchor as api
from sanning_anchor.cli import options
from sanning_anchor.cli.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from sanning_anchor.operations.doctor import Diagnosis

_STATES = {"on": ("on", "green"), "off": ("off", "yellow"), "unknown": ("could not ask", None)}


@click.command()
@click.argument("file")
@options.as_json
def keygen(file: str, as_json: bool) -> int:
    """Write a new private key to FILE, and print its public key."""
    public_key = api.keygen(file)
    if as_json:
        print_json({"file": file, "public_key": public_key})
    else:
        say(public_key)
    return 0


@click.command()
@options.as_json
def plugins(as_json: bool) -> int:
    """List the installed plugins, and where each comes from."""
    installed = api.installed_plugins()
    if as_json:
        print_json({"plugins": [vars(plugin) for plugin in installed]})
    else:
        rows = [
            (each.scheme, each.distribution, each.module, each.problem or ", ".join(each.provides))
            for each in installed
        ]
        header = "scheme", "from", "module", "provides"
        print_table([dict(zip(header, row, strict=True)) for row in rows])
    return 0


def _print_diagnosis(found: "Diagnosis") -> None:
    if found.error:
        say(f"{found.url}: does not work: {found.error}", "red")
        return
    say(f"{found.url}: works as a {found.role}", "green")
    if found.public_key:
        say(f"  public key: {found.public_key}")
    if found.latency_ms is not None:
        say(f"  latency: {found.latency_ms:g} ms")
    if found.holds_batches is False:
        say("  it holds no batches yet")
    for name, state, detail in found.protections:
        word, colour = _STATES[state]
        say(f"  {name}: {word}" + (f" ({detail})" if detail else ""), colour)


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1)
@click.option(
    "--key-store", "key_stores", metavar="URL", multiple=True, help="A key store to examine."
)
@options.as_json
def doctor(urls: tuple[str, ...], key_stores: tuple[str, ...], as_json: bool) -> int:
    """Say whether a store, signer or witness works, and what protects it. Writes nothing."""
    if not (urls or key_stores):
        raise click.UsageError("Give a URL, or --key-store URL.")
    diagnoses = [api.doctor(url) for url in urls]
    diagnoses += [api.doctor(url, key_store=True) for url in key_stores]
    if as_json:
        print_json({"results": [each.as_json() for each in diagnoses]})
    else:
        for each in diagnoses:
            _print_diagnosis(each)
    return int(not all(each.works for each in diagnoses))


COMMANDS = [keygen, plugins, doctor]
