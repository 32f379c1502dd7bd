"""The report: one HTML file that needs no network."""

from sanning_anchor.exports.report.page import checked_report_path, render_report, write_report

__all__ = ["checked_report_path", "render_report", "write_report"]
