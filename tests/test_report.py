"""The figures in the docs are the saved ones."""

import pytest

report = pytest.importorskip("benchmarks.report", reason="needs matplotlib")


def test_every_table_is_what_make_report_writes():
    runs = report.saved_runs()
    pages = [(report.DOCS / "benchmark-tables.md", report.tables_page(runs))]
    pages += [(page, report.filled(page, *part)) for page, *part in report.marked_parts(runs)]
    for page, text in pages:
        assert page.read_text(encoding="utf-8") == text, f"{page.name}: run make report"
