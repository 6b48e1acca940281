"""Selects and orders the tests, and limits the time that a worker spends in garbage collection."""

import gc
from pathlib import Path

import pytest

# These have the longest tests and run first. If one started last, the other workers would be idle until it ended.
FIRST_FILE_NAMES = ("test_checker.py", "test_processes.py", "test_deployment_page.py", "test_examples.py")


def pytest_addoption(parser):
    parser.addoption("--save-passed", type=Path, metavar="FILE", help="write the ID of each passed test to FILE")
    parser.addoption("--deselect-listed", type=Path, metavar="FILE", help="deselect the tests whose ID is in FILE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports a million objects that stay alive, and each full garbage collection would traverse them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    # Hypothesis looks for the referrers of its generator, and does not find the frozen ones.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed an object")


def pytest_unconfigure():
    gc.unfreeze()  # extension modules report frozen objects as leaks


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--deselect-listed"):
        listed_ids = set(path.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in listed_ids])
        items[:] = [item for item in items if item.nodeid not in listed_ids]
    rank_by_file_name = {name: rank for rank, name in enumerate(FIRST_FILE_NAMES)}
    items.sort(key=lambda item: rank_by_file_name.get(item.path.name, len(FIRST_FILE_NAMES)))


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--save-passed"):
        path.write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.getreports("passed")), "utf-8")
