"""Failures outside secagg end a command with a short error, and no traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from secagg.fl.cli import main
from secagg.fl.task import TaskError, report_task_errors


def run_keygen(directory, redirection="", **streams):
    script = "import sys; from secagg.fl.cli import main; sys.exit(main(['keygen', 'a']))"
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, script]
    return subprocess.run(command, cwd=directory, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_standard_output_gives_one_line_and_keeps_result(tmp_path):
    process = run_keygen(tmp_path, ">/dev/full")
    assert process.stderr == "secagg: cannot write to standard output: No space left on device\n"
    assert process.returncode == 1
    assert (tmp_path / "a.key").exists()
    assert run_keygen(tmp_path, "2>/dev/full").returncode == 2  # The key exists, and the error cannot be printed.


def test_closed_standard_output_gives_no_traceback(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        process = run_keygen(tmp_path, stdout=pipe)
    assert (process.returncode, process.stderr) == (1, "secagg: cannot write to standard output: Broken pipe\n")
    (tmp_path / "second").mkdir()
    process = run_keygen(tmp_path / "second", ">&-")
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    ("setting", "source", "expected"),
    [
        ("task.function", "import json\ndef create():\n    json.loads('')\n", "line 3: JSONDecodeError: Expecting"),
        ("task.function", "\ndef create(:\n", "line 2: SyntaxError"),
        ("aggregation.algorithm", "\n\n\nraise KeyError('rate')\n", "line 4: KeyError: 'rate'"),
    ],
)
def test_exception_in_user_module_names_file_and_line(tmp_path, monkeypatch, secagg, setting, source, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faulty_module", raising=False)
    Path("faulty_module.py").write_text(source)
    Path("coordinator.yaml").write_text("coordinator:\n")
    arguments = ["plan", "coordinator.yaml", f"--set={setting}=faulty_module:create"]
    message = secagg(*arguments, status=1)
    assert f"{tmp_path / 'faulty_module.py'}, {expected}" in message
    assert len(message.splitlines()) == 2
    with pytest.raises((ValueError, SyntaxError, KeyError)):
        main([*arguments, "--log-level=debug"])
    sys.modules.pop("faulty_module", None)


def test_error_in_training_names_file_and_line():
    with pytest.raises(TaskError, match=r"ValueError.*test_failures\.py, line \d+"), report_task_errors("training"):
        int("text")


def test_bug_in_secagg_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("secagg.fl.cli.keygen.Identity", None)
    with pytest.raises(AttributeError):
        main(["keygen", "a"])
