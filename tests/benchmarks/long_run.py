"""The commands on one very long run. STEPS sets its length, and each step adds 1 kB."""

import os

import sanning_anchor as api
from tests.benchmarks.auditing import ours
from tests.benchmarks.harness import scratch, table
from tests.benchmarks.storage import fresh_text, size_of
from tests.support.trail import KEY, anchorer_on

STEPS = int(os.environ.get("STEPS", "1500"))


def record(store, keys):
    messages = []
    anchorer = anchorer_on(store, key_store=keys)
    with anchorer, api.recording(anchorer, case_id="long"), api.step("agent"):
        for number in range(STEPS):
            messages.append({"role": "user", "content": fresh_text(1000, number)})
            with api.step("reply", kind="model", inputs={"messages": messages}) as replying:
                anchorer.flush()
                replying.outputs = "ok"


def _rows(folder):
    store, keys, pack = f"{folder}/store", f"{folder}/keys", f"{folder}/pack.zip"
    record(store, keys)
    trust, megabytes = ("--key", KEY, "--key-store", keys), size_of(store) / 1e6
    run = api.runs(store).runs[0].run_id
    yield "`verify`", *ours("verify", store, *trust), megabytes
    yield "`show`", *ours("show", store, run, *trust), ""
    yield "`show --contents`", *ours("show", store, run, "--contents", *trust), ""
    yield "`bundle`", *ours("bundle", store, "--run", run, "--out", pack, *trust), ""
    yield "`verify` of the pack", *ours("verify", pack, "--key", KEY), os.path.getsize(pack) / 1e6


def long_run():
    title = f"One encrypted run of {STEPS:,} flushed steps, whose conversation reaches {STEPS:,} kB"
    with scratch() as folder:
        table(title, ("", "seconds", "MB of memory (goal 500)", "MB read"), _rows(folder))
