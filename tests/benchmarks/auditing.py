"""The commands on large stores, and memory over many runs. RECORDS sets the large store's size."""

import json
import os
import subprocess
import sys
import time
from itertools import islice

import psutil
from sanning_proof import verify_envelope

from sanning_anchor import Selection, open_log_store
from tests.benchmarks.harness import OURS, measure_once, scratch, table, times
from tests.support.trail import KEY

RECORDS = int(os.environ.get("RECORDS", "1000000"))


def _largest_mb(process):
    try:
        return (
            max(each.memory_info().rss for each in (process, *process.children(recursive=True)))
            / 1e6
        )
    except psutil.Error:
        return 0


def command(*arguments):
    """The seconds that a whole command takes, and the most memory of any of its processes."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        try:
            code = process.wait(0.05)
        except psutil.TimeoutExpired:
            peak = max(peak, _largest_mb(process))
        else:
            assert code == 0, arguments
            return time.perf_counter() - started, peak


def ours(*arguments):
    return command("-m", "sanning_anchor", *arguments)


def _peer_seconds_a_record(folder):
    store = open_log_store(folder)
    entries = (entry for ref in store.find(Selection()) for entry in store.read(ref).entries)
    sample = [(json.loads(entry.envelope), entry.record) for entry in islice(entries, 500)]
    started = time.perf_counter()
    assert all(verify_envelope(envelope, payload_bytes=record).ok for envelope, record in sample)
    return (time.perf_counter() - started) / len(sample)


def _commands(folder):
    store, long_store = f"{folder}/short", f"{folder}/long"
    filled = measure_once(
        OURS, "fleet.fill", lambda: store, workload="short", runs=-(-RECORDS // 23)
    )
    long = measure_once(
        OURS, "fleet.fill", lambda: long_store, workload="long", runs=RECORDS // 1670
    )
    peer = _peer_seconds_a_record(store)

    def verifying(label, where, records, *options):
        seconds, peak = ours("verify", where, "--key", KEY, *options)
        ratio = f"{times(peer * records / seconds)} `verify_envelope` ({peer * 1e6:,.0f} µs each)"
        return f"{label}, {records:,} records", seconds, peak, ratio

    whole = verifying("`verify`", store, filled["records"])
    yield whole
    yield verifying("`verify`, long runs", long_store, long["records"])
    yield verifying("`verify --jobs 1`, long runs", long_store, long["records"], "--jobs", 1)
    for label, arguments in {
        "`show` of one run": ("show", store, filled["run"]),
        "`bundle` of one run": (
            "bundle",
            store,
            "--run",
            filled["run"],
            "--out",
            f"{folder}/p.zip",
        ),
        "`verify --run`": ("verify", store, "--run", filled["run"], "--key", KEY),
        "`verify --case`, complete": ("verify", store, "--case", "case-77", "--key", KEY),
        "`runs --case`": ("runs", store, "--case", "case-77"),
        "`runs`, all": ("runs", store),
        "`check` of one file": ("check", store, filled["file"], "--key", KEY),
        "`heads`": ("heads", store),
        "`copy`": ("copy", store, f"{folder}/copy"),
    }.items():
        seconds, peak = ours(*arguments)
        yield label, seconds, peak, f"1/{whole[1] / seconds:.0f} of `verify`"
    for label, arguments in {
        "`verify` of a pack of one run": (
            "-m",
            "sanning_anchor",
            "verify",
            f"{folder}/p.zip",
            "--key",
            KEY,
        ),
        "`--help`": ("-m", "sanning_anchor", "--help"),
        "`from sanning_anchor import Anchorer`": ("-c", "from sanning_anchor import Anchorer"),
    }.items():
        yield label, command(*arguments)[0], "", ""


def auditing():
    with scratch() as folder:
        header = ("", "seconds", "MB in the largest process", "")
        table("Whole commands, on a folder with a batch for each run", header, _commands(folder))


def memory():
    resident = measure_once(OURS, "fleet.fill", workload="short", runs=100_000)["memory"]
    header = ("after runs", *(f"{n}0,000" for n in (1, 2, 5, 10)))
    table(
        "Memory of one recording process",
        header,
        [("MB", *(resident[n - 1] for n in (1, 2, 5, 10)))],
    )
