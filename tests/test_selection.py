"""The options with which `.ci/run` avoids repeating a test deselect only the tests that have passed."""

import shutil
import subprocess
import sys

from tests.support.docs import ROOT

TEST_SOURCE = """
import pytest

def test_passes(): pass
def test_passes_elsewhere(): pytest.skip()
def test_fails(): assert False
"""


def test_only_passed_tests_are_deselected(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_sample.py").write_text(TEST_SOURCE)

    def run_pytest(option):
        command = [sys.executable, "-m", "pytest", "--quiet", "--disable-plugin-autoload", option]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()[-1]

    assert run_pytest("--save-passed=passed.txt").startswith("1 failed, 1 passed, 1 skipped in")
    assert run_pytest("--deselect-listed=passed.txt").startswith("1 failed, 1 skipped, 1 deselected in")
