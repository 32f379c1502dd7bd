import pytest
from playwright.sync_api import expect, sync_playwright

from sanning_anchor import Filters, Finding, Verification, verify, write_report
from sanning_anchor.checks.findings import KINDS
from sanning_anchor.testing import MemoryStore
from tests.audit.forging import batches_of, read_zip, rewrite
from tests.audit.scenes import VECTORS, Run, a_moment, failing, whole_run
from tests.support.agents import QUESTION, agent_with
from tests.support.faults import FaultyStore
from tests.support.servers import program
from tests.support.trail import KEY, anchorer_on, record

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def view(browser, tmp_path):
    """Opens a trail's report. Afterwards: nothing but the file was asked for, and nothing broke."""
    path, requests, trouble = tmp_path / "report.html", [], []
    page = browser.new_page(offline=True)
    page.on("request", lambda request: requests.append(request.url))
    for event in ("pageerror", "dialog", "console", "popup"):
        page.on(event, lambda what: trouble.append(what))

    def view(trail, keys=KEY, filters=None, result=None):
        filters = filters or Filters()
        if isinstance(trail, bytes):
            path.write_bytes(trail)
        else:
            write_report(trail, result or verify(trail, keys, filters), path, filters)
        page.goto(path.as_uri())
        return page

    yield view
    page.close()
    assert (set(requests), trouble) == ({path.as_uri()}, [])


def test_a_step_opens_on_demand(view):
    agent = agent_with(lambda key: ("Clause 4.2 covers it.", b"the policy"), artifact=True)
    with anchorer_on(store := MemoryStore()) as anchorer:
        outcomes = record(anchorer, agent, QUESTION, case_id="4471")
    page = view(store, filters=Filters(case="4471"))
    expect(page.locator("#verdict")).to_have_text("Verified")
    (file,) = (each for each in outcomes if each.event_type == "langchain.artifact")
    for text in (KEY, file.content_hash, "Limited to case 4471", "not production evidence"):
        expect(page.locator("main")).to_contain_text(text)
    expect(page.locator("main")).not_to_contain_text("Clause 4.2")

    (step := page.locator(".step.model").last).click()
    for text in ("water damage, kitchen", "asks for", "Clause 4.2 covers it.", "Approved."):
        expect(page.locator(".panel")).to_contain_text(text)
    page.get_by_text("exactly as recorded").last.click()
    expect(page.locator(".panel pre")).to_contain_text('"usage_metadata"')
    step.press("Enter")
    expect(page.locator(".panel")).to_have_count(0)


def test_hostile_text_stays_text(view, tmp_path):
    hostile = '"><img src=x onerror=alert(1)><script>alert(2)<\\script>{{ 7*7 }}\u202e001'
    closing = "</script></style><!--<a href=x>"
    (file := tmp_path / hostile).write_text(closing)
    with anchorer_on(store := MemoryStore()) as anchorer:
        run = Run(anchorer, name=hostile, artifacts={"root": tmp_path, "store": True})
        run.tool({hostile: closing, "__proto__": {"type": "constructor"}}, hostile)
        run.tool(file, closing).failing_tool(ValueError(hostile)).end()
        anchorer.anchor(hostile.encode())
        anchorer.anchor(b"\xff" + closing.encode())
    store.objects.data[f"batches/{hostile}"] = b""
    page = view(store)
    for step in page.locator(".step").all():
        step.click()
    expect(page.locator(".panel:empty")).to_have_count(0)
    shown = hostile.replace("\u202e", r"\u202e")
    for place in (".title", ".findings", ".step.error", "table", ".panel dt", ".loose + .panel"):
        expect(page.locator(place, has_text=shown).first).to_be_visible()
    expect(page.locator(".panel", has_text=closing).first).to_be_visible()
    assert "\u202e" not in page.locator("main").text_content()
    assert page.locator("img, a:not([href^='#'])").count() == 0
    assert page.locator("script").count() == 1


def test_holes_are_obvious(view):
    with anchorer_on(store := FaultyStore()) as anchorer:
        for _ in range(4):
            whole_run(anchorer)
        run = Run(anchorer).tool()
        with failing(store, anchorer):
            run.tool()
        run.end()
    page = view(store)
    expect(page.locator("#verdict")).to_have_text("Incomplete")
    expect(page.locator(".run[open]")).to_have_count(1)
    expect(page.locator(".badge.failed")).to_have_text("2 missing")
    expect(page.locator(".hole")).to_have_text("Records 3 to 4 are missing")
    expect(page.locator(".hole")).to_be_visible()


def test_a_forged_step_is_marked(view, store, scene):
    key, batch = batches_of(store, scene.runs[1])[1]
    rewrite(
        store, key, batch, entries=[batch.entries[0]._replace(content=b"{}"), *batch.entries[1:]]
    )
    page = view(store)
    expect(page.locator("#verdict")).to_have_text("Failed")
    expect(page.locator(".findings").first).to_contain_text(
        "changed after it was signed in triage · case 5000"
    )
    expect(page.locator(".step", has_text="fails verification")).to_have_count(1)


def test_the_copy_in_a_pack_says_that_it_is_only_a_view(view, pack):
    page = view(read_zip(pack)["report.html"])
    expect(page.locator("#verdict")).to_contain_text("signer is unconfirmed")
    expect(page.locator("#only-a-view")).to_contain_text(
        "sanning-anchor verify 'claim 4471.zip' --key PUBLIC_KEY --report"
    )
    expect(view(pack).locator("#only-a-view")).to_have_count(0)


def test_a_pack_that_cannot_be_opened_still_gets_a_report(view, tmp_path):
    (tmp_path / "pack.zip").write_bytes(b"PK")
    expect(view(tmp_path / "pack.zip").locator("#verdict")).to_have_text("Failed")


def test_a_run_that_began_after_the_verification_is_not_drawn(view, store):
    result = verify(store, KEY)
    a_moment()
    with anchorer_on(store) as anchorer:
        whole_run(anchorer)
    expect(view(store, result=result).locator("details.run")).to_have_count(3)


def test_every_kind_of_finding_has_plain_words(view):
    page = view(VECTORS / "logstore", result=Verification([Finding(kind, "x") for kind in KINDS]))
    assert len(set(page.locator(".findings b").all_text_contents())) == len(KINDS)


def test_the_last_of_2000_steps_opens(view):
    with anchorer_on(store := MemoryStore()) as anchorer:
        run = Run(anchorer)
        for number in range(2000):
            run.tool(f"result {number}")
        run.end()
    page = view(store)
    expect(page.locator(".step.tool")).to_have_count(2000)
    page.locator(".step").last.click()
    expect(page.locator(".panel")).to_contain_text("result 1999")
