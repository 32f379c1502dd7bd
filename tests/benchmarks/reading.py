"""`table` and `show` beside `verify`, on many short runs and on one huge run.

RECORDS and PAGES set the sizes. Each is also run at a tenth, to show that memory stays flat.
"""

import base64
import os
import tempfile

from sanning_anchor import recording, step
from tests.benchmarks.auditing import ours
from tests.benchmarks.harness import OURS, measure_once, scratch, table, times
from tests.support.trail import KEY, anchorer_on

RECORDS = int(os.environ.get("RECORDS", "250000"))
PAGES = int(os.environ.get("PAGES", "500"))
"""By default the run's contents come to 750 MB, which is more than a command may take."""


def scan(store, pages):
    """One run whose every step returns 1.5 MB that does not compress."""
    with anchorer_on(store) as anchorer, recording(anchorer, case_id="scans"), step("scan"):
        for page in range(pages):
            with step("read", kind="tool", inputs={"page": page}) as reading:
                reading.outputs = base64.b64encode(os.urandom(1_125_000)).decode()
    return {}


def _beside_verify(small, large, commands):
    verifying = None
    for label, (name, *arguments) in {"`verify`": ("verify",), **commands}.items():
        _, small_peak = ours(name, small, *arguments, "--key", KEY)
        seconds, peak = ours(name, large, *arguments, "--key", KEY)
        verifying = verifying or seconds
        yield label, seconds, times(seconds / verifying), peak, small_peak


def reading():
    header = ("", "seconds", "against `verify`", "MB in the largest process", "MB at a tenth")
    with scratch() as folder:
        tables = {
            f"`table` as {name}": ("table", "--out", f"{folder}/steps.{suffix}")
            for name, suffix in (("Parquet", "parquet"), ("JSON Lines", "jsonl"))
        }
        shows = {
            "`show`": ("show", "--case", "scans"),
            "`show --contents`": ("show", "--case", "scans", "--contents"),
        }

        def filled(function, **size):
            store = tempfile.mkdtemp(dir=folder)
            measure_once(OURS, function, lambda: store, **size)
            return store

        runs = RECORDS // 23
        stores = [filled("fleet.fill", workload="short", runs=n) for n in (runs // 10, runs)]
        title = f"Exporting {23 * runs + 1:,} records of short runs, with their contents"
        table(title, header, _beside_verify(*stores, tables))

        stores = [filled("reading.scan", pages=n) for n in (PAGES // 10, PAGES)]
        title = f"One run of {PAGES:,} contents of 1.5 MB"
        table(title, header, _beside_verify(*stores, shows | tables))
