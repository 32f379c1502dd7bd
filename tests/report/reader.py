"""What a reader does with a report."""

from io import BytesIO

from playwright.sync_api import expect
from pypdf import PdfReader

OPEN_ALL = """async (within) => {
  const closed = () => within.querySelectorAll("details:not([open])");
  for (let some; (some = closed()).length; ) {
    await Promise.all([...some].map((each) => new Promise((toggled) => {
      each.addEventListener("toggle", toggled);
      each.open = true;
    })));
  }
}"""


def open_all(page, within="main"):
    """Opens every run, step and fold."""
    page.locator(within).evaluate(OPEN_ALL)


def opened(page, selector, text=None):
    """Opens the first such row, and returns what appears under it."""
    row = page.locator(selector, has_text=text).first
    row.locator("> summary").click()
    expect(panel := row.locator("> .panel")).to_be_visible()
    return panel


def finding(page, action):
    """Does something to the search form, and waits for its answer."""
    page.evaluate(
        "() => { window.answer = new Promise((done) =>"
        " document.querySelector('#finder').addEventListener('found', () => done())); }"
    )
    action()
    page.evaluate("window.answer")
    return titles(page)


def search(page, phrase):
    """The runs and records that are left, as `titles` gives them."""
    return finding(page, lambda: page.get_by_role("searchbox").fill(phrase))


def titles(page):
    return page.locator(".entry:visible").evaluate_all(
        """(entries) => entries.map((each) =>
          `${JSON.parse(each.dataset.facets).case} ${each.querySelector(".title").textContent}`)"""
    )


def words(locator):
    """What can be seen, on one line."""
    return " ".join(" ".join(locator.all_inner_texts()).split())


def printed(page):
    """The text of the page as Chromium prints it, with no white space."""
    pages = PdfReader(BytesIO(page.pdf())).pages
    return "".join("".join(each.extract_text() for each in pages).split())
