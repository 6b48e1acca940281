"""Files as each released format wrote them. Never regenerate a directory: add one when a format changes.

A directory holds a private run that crashed after its first round. Its keys were made for this test alone.
"""

import shutil
from pathlib import Path

import pytest

from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.keyfiles import format_public_line, load_identity, load_roster, save_identity, save_roster
from tests.support.deployment import COORDINATOR, NAMES


@pytest.mark.parametrize("fixture_name", ["format_1"])
def test_stored_run_resumes_with_its_keys_ledgers_checkpoint_and_logs(fixture_name, in_process, tmp_path, secagg):
    run = in_process(tmp_path)
    shutil.copytree(Path(__file__).with_name(fixture_name), tmp_path, dirs_exist_ok=True)
    run.roster = load_roster(tmp_path / "roster.yaml")
    assert secagg("ledger", tmp_path / "a/state.db")["rounds"] == 1

    assert [record.round for record in run.train().history] == [1, 2, 3]
    assert secagg("ledger", tmp_path / "a/state.db")["rounds"] == 3
    assert compare_logs([VerifiedLog(run.get_log_path(name), [run.roster]) for name in (COORDINATOR, *NAMES)]) == 3


def test_key_files_are_written_in_format_1(tmp_path):
    fixture_directory = Path(__file__).with_name("format_1")
    identity = load_identity(fixture_directory / "a/site.key")
    save_identity(tmp_path / "site.key", identity)
    save_roster(tmp_path / "roster.yaml", load_roster(fixture_directory / "roster.yaml"))
    assert (tmp_path / "site.key").read_bytes() == (fixture_directory / "a/site.key").read_bytes()
    assert (tmp_path / "roster.yaml").read_bytes() == (fixture_directory / "roster.yaml").read_bytes()
    assert format_public_line("a", identity.public_key) == f"secagg-public-key 1 {identity.public_key.hex()} a"
