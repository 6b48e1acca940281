"""`--version`, `--help` and `--log-level`."""

import json
import logging
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

from secagg.fl.cli import COMMANDS, main
from secagg.fl.cli.common_options import log_to_stderr
from secagg.fl.keyfiles import load_identity
from tests.support.deployment import COORDINATOR, NAMES, Deployment


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_version_prints_installed_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"secagg {version('secagg')}\n"


def test_help_imports_no_command_and_no_package_metadata():
    script = """
import contextlib, sys
import secagg
from secagg.fl.cli import COMMANDS, main
with contextlib.suppress(SystemExit):
    main(["--help"])
slow_modules = {"torch", "pydantic", "websockets", "importlib.metadata"}
slow_modules |= {f"secagg.fl.cli.{name}" for name in COMMANDS}
assert not slow_modules & sys.modules.keys(), slow_modules & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", [*COMMANDS, "roster add", "roster remove", "roster show"])
def test_every_command_has_log_level(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert "--log-level" in capsys.readouterr().out


def test_unknown_log_level_is_rejected(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["keygen", "a", "--log-level=verbose"])
    assert "invalid choice" in capsys.readouterr().err


def test_common_options_may_precede_a_command_whose_argument_names_another(capsys):
    assert main(["--json", "--log-level", "WARN", "keygen", "audit"]) == 0
    assert json.loads(capsys.readouterr().out)["name"] == "audit"


def test_default_log_level_prints_no_debug_message(capsys):
    assert main(["keygen", "a"]) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "arguments",
    ["--log-level debug roster add a.pub", "roster --log-level=DEBUG add a.pub", "roster add a.pub --log-level=debug"],
)
def test_log_level_applies_before_or_after_subcommand(arguments, capsys):
    main(["keygen", "a"])
    assert main(arguments.split()) == 0
    output = capsys.readouterr()
    assert "DEBUG secagg.fl.storage.files: wrote roster.yaml" in output.err
    assert "DEBUG" not in output.out


@pytest.mark.parametrize(("level", "expected"), [("warning", "message\n"), ("error", "")])
def test_log_level_filters_warnings(level, expected, capsys):
    with log_to_stderr(level):
        logging.getLogger("secagg.test").warning("message")
    assert capsys.readouterr().err == expected


def test_log_level_affects_only_secagg_and_is_restored():
    logger = logging.getLogger("secagg")
    previous_state = (logger.level, list(logger.handlers))
    with log_to_stderr("debug"):
        assert logging.getLogger("secagg.fl").isEnabledFor(logging.DEBUG)
        assert not logging.getLogger("websockets").isEnabledFor(logging.DEBUG)
    assert (logger.level, logger.handlers) == previous_state


def test_debug_log_of_keygen_contains_no_secret(capsys):
    assert main(["keygen", "a", "--log-level=debug"]) == 0
    log_text = capsys.readouterr().err
    assert "wrote a.key" in log_text
    assert load_identity("a.key").secret.hex() not in log_text


def test_debug_log_of_sum_contains_no_secret_or_payload(tmp_path):
    input_path = Path("values.npy").absolute()
    np.save(input_path, np.full(100, 1.2345678))
    with Deployment(tmp_path) as deployment:
        sum_arguments = ["sum", deployment.config, tmp_path / "sum.npy", "--like", input_path]
        parties = [deployment.start(COORDINATOR, *sum_arguments, "--log-level=debug")]
        for name in NAMES:
            arguments = ["contribute", deployment.url, input_path, "--settings", deployment.get_settings_path(name)]
            parties.append(deployment.start(name, *arguments, "--log-level=debug"))
        assert deployment.wait_for_exit(*parties) == [0] * 6
    for party in parties:
        log_text = "\n".join(party.text_lines).replace(str(tmp_path), "")
        assert "phase upload ended" in log_text
        assert "1.23456" not in log_text
        log_text = re.sub(r"roster-\w+\.yaml", "", log_text)  # the name of a public file
        assert not re.search(r"[0-9a-fA-F]{16}|\\x[0-9a-f]{2}|[A-Za-z0-9+/]{40}", log_text)  # hex, bytes or base64


def test_log_record_does_not_share_line_with_progress_bar(capsys):
    with log_to_stderr("warning"), tqdm(total=3):
        logging.getLogger("secagg.test").warning("a warning")
    assert "a warning" in capsys.readouterr().err.splitlines()
