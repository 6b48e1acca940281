"""The examples in the manual page on rounds."""

from tests.support.docs import run_page


def test_rounds_page_runs():
    assert run_page("docs/rounds.md")["aggregate"].total_weight == 250
