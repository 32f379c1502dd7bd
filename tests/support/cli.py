"""Runs the command line as a user does."""

import json
import subprocess
import sys


def cli(*arguments, **options):
    command = [sys.executable, "-m", "sanning_anchor", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, **options):
    """The exit code, and what `--json` printed."""
    done = cli(*arguments, "--json", **options)
    return done.returncode, json.loads(done.stdout)
