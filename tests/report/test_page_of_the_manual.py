from tests.audit.test_audit_pages import DOCS, follow
from tests.report.reader import words


def test_the_example_makes_the_report_in_the_picture(view, tmp_path):
    done = follow(DOCS / "report.md", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    page = view((tmp_path / "report.html").read_bytes())
    for text in ("Verified", "Claims demo for claims-demo trusted", "J. Doe edited"):
        assert text in words(page.locator("main"))
