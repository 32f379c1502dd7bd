"""Runs each measurement in a fresh process, of our environment or a peer's."""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
WORK = ROOT / ".benchmarks"
OURS, FASTEST, NEWEST, SIGNET = "ours", "0.15.0", "0.19.3", "signet"
LANGFUSE = "langfuse"
REPEATS = 3

# The checkout goes last on the path, so that a peer imports its own package and only our tests.
_CALL = """
import importlib, json, sys
sys.path.append(sys.argv[1])
module, function = sys.argv[2].split(".")
function = getattr(importlib.import_module("tests.benchmarks." + module), function)
print(json.dumps(function(**json.loads(sys.argv[3]))))
"""


def _requirements(peer):
    if peer == SIGNET:
        return ["signet-auth==0.11.0"]
    same = [f"{name}=={version(name)}" for name in ("langchain", "langchain-core", "langgraph")]
    return [peer if peer == LANGFUSE else f"sanning-anchor[langchain,s3]=={peer}", *same]


@cache
def python_of(who):
    if who == OURS:
        return sys.executable
    folder, uv = WORK / f"peer-{who}", find_uv_bin()
    WORK.mkdir(exist_ok=True)
    for command in (
        [uv, "venv", "-q", "--allow-existing", "--no-project", "-p", sys.executable, folder],
        [uv, "pip", "install", "-q", "--no-config", "-p", folder, *_requirements(who)],
    ):
        subprocess.run(command, check=True, cwd=WORK)
    return str(folder / "bin" / "python")


def scratch():
    """On the checkout's disk, since a temporary folder may be in memory, where fsync is free."""
    WORK.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK)


def measure_once(who, function, store=None, **arguments):
    """`store` makes a fresh store's URL; by default a folder, and with False none."""
    with scratch() as folder:
        if store is not False:
            arguments["store"] = store() if store else f"{folder}/store"
        command = [python_of(who), "-I", "-c", _CALL, str(ROOT), function, json.dumps(arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        raise RuntimeError(f"{who} failed in {function}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(who, function, repeats=REPEATS, **arguments):
    """The median of each figure."""
    samples = [measure_once(who, function, **arguments) for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in samples) for name in samples[0]}


def number(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.2g}" if value < 1 else f"{value:.1f}"


def times(ratio):
    return f"{number(ratio)}x"


def table(title, header, rows):
    """Prints Markdown, a row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (cell if isinstance(cell, str) else number(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
