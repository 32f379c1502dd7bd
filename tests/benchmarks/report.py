"""The report: how fast a search answers in a full page, and what making one costs."""

import base64
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sanning_anchor import recording, step
from tests.benchmarks.auditing import ours
from tests.benchmarks.harness import OURS, measure_once, scratch, table
from tests.benchmarks.subject import new_anchorer
from tests.report.browsers import chromium
from tests.support.trail import KEY

RECORDS = 20_000
PHRASES = ("no such words", "claim", "the following", "2950")
LARGE_CONTENTS, LARGE_BYTES = 1500, 1_500_000

# From the key press to the frame that shows the answer, so with the pause for further typing.
_SEARCH = """(phrase) => new Promise((done) => {
  const form = document.querySelector("#finder");
  const started = performance.now();
  const painted = () => setTimeout(() => done((performance.now() - started) / 1000));
  form.addEventListener("found", () => requestAnimationFrame(painted), { once: true });
  form.elements.phrase.value = phrase;
  form.dispatchEvent(new Event("input"));
})"""


def fill_with_texts(store):
    """Runs of ten tool calls, each with its own 6 kB of words: about all that a page holds."""
    from tests.support.agents import prose

    with new_anchorer(store) as anchorer:
        for run in range(RECORDS // 23):
            with recording(anchorer, case_id=run), step("triage", inputs=f"claim {run}"):
                for call in range(10):
                    with step("read", kind="tool", inputs={"page": call}) as reading:
                        reading.outputs = f"“{run}” " + prose(6000, 10 * run + call)
    return {"records": RECORDS // 23 * 23}


def fill_with_loose_records(store):
    def anchor(number):
        anchorer.anchor({"claim": number, "approver": "J. Doe"}, case_id=number // 2)

    with new_anchorer(store) as anchorer, ThreadPoolExecutor(50) as executor:
        list(executor.map(anchor, range(RECORDS)))
    return {"records": RECORDS}


def fill_with_large_contents(store):
    """One run, whose contents neither repeat nor compress well."""
    rng = random.Random(0)

    def text():
        return base64.b64encode(rng.randbytes(LARGE_BYTES * 3 // 4)).decode()

    with new_anchorer(store) as anchorer, recording(anchorer), step("long"):
        for _ in range(LARGE_CONTENTS // 2):
            with step("read", kind="tool", inputs=text()) as reading:
                reading.outputs = text()
    return {"records": LARGE_CONTENTS + 3}


def _row(browser, label, function, arguments):
    with scratch() as folder:
        store, path = f"{folder}/store", Path(folder, "report.html")
        records = measure_once(OURS, function, lambda: store, **arguments)["records"]
        verifying = ours("verify", store, "--key", KEY)[0]
        seconds, peak = ours("verify", store, "--key", KEY, "--report", path)
        page, started = browser.new_page(offline=True), time.perf_counter()
        page.goto(path.as_uri(), timeout=120_000)
        page.wait_for_selector("body.ready", timeout=120_000)
        opening = time.perf_counter() - started
        slowest = max(page.evaluate(_SEARCH, phrase) for phrase in PHRASES)
        page.close()
        size = path.stat().st_size / 1e6
    return f"{label}, {records:,} records", verifying, seconds, peak, size, opening, slowest


def _table(title, *trails):
    from playwright.sync_api import sync_playwright

    header = ("", "`verify`, s", "with `--report`, s", "MB in the largest process", "page, MB")
    header += ("opening in Chromium, s", "slowest search, s")
    with sync_playwright() as playwright:
        browser = chromium(playwright)
        table(title, header, (_row(browser, *trail) for trail in trails))


def report():
    _table(
        "A full report",
        ("Short runs", "fleet.fill", {"workload": "short", "runs": RECORDS // 23}),
        ("Long runs", "fleet.fill", {"workload": "long", "runs": RECORDS // 167}),
        ("Texts that do not repeat", "report.fill_with_texts", {}),
        ("Loose records", "report.fill_with_loose_records", {}),
    )


def large_report():
    _table(
        "The report of large contents",
        ("One run with contents of 1.5 MB", "report.fill_with_large_contents", {}),
    )
