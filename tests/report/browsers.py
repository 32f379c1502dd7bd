"""Starts the system's Chromium with no background networking."""

from tests.support.servers import program

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


def chromium(playwright):
    return playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)
