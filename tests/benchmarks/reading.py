"""`table` beside `verify`, and `show` of one huge run. RECORDS sets the large store's size."""

import base64
import os

from sanning_anchor import recording, step
from tests.benchmarks.auditing import RECORDS, ours
from tests.benchmarks.harness import OURS, measure_once, scratch, table, times
from tests.support.trail import KEY, anchorer_on

PAGES = int(os.environ.get("PAGES", "1500"))


def scan(store, pages):
    """One run whose every step returns 1.5 MB that does not compress."""
    with anchorer_on(store) as anchorer, recording(anchorer, case_id="scans"), step("scan"):
        for page in range(pages):
            with step("read", kind="tool", inputs={"page": page}) as reading:
                reading.outputs = base64.b64encode(os.urandom(1_125_000)).decode()
    return {}


def _beside_verify(store, commands):
    verifying, peak = ours("verify", store, "--key", KEY)
    yield "`verify`", verifying, peak, ""
    for label, (name, *arguments) in commands.items():
        seconds, peak = ours(name, store, *arguments, "--key", KEY)
        yield label, seconds, peak, times(seconds / verifying)


def reading():
    header = ("", "seconds", "MB in the largest process", "time, against `verify`")
    with scratch() as folder:
        store, scans = f"{folder}/short", f"{folder}/scans"
        tables = {
            f"`table` as {name}": ("table", "--out", f"{folder}/steps.{suffix}")
            for name, suffix in (("Parquet", "parquet"), ("JSON Lines", "jsonl"))
        }
        filled = measure_once(
            OURS, "fleet.fill", lambda: store, workload="short", runs=-(-RECORDS // 23)
        )
        title = f"Exporting {filled['records']:,} records with their contents"
        table(title, header, _beside_verify(store, tables))

        measure_once(OURS, "reading.scan", lambda: scans, pages=PAGES)
        shows = {
            "`show`": ("show", "--case", "scans"),
            "`show --contents`": ("show", "--case", "scans", "--contents"),
        }
        title = f"One run of {PAGES:,} contents of 1.5 MB"
        table(title, header, _beside_verify(scans, shows | tables))
