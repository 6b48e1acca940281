"""Open steps in a store that several sites share."""

import subprocess
import sys

import pytest

from secagg import InputError, dp
from secagg.dp.budget.overruns import track_open_step, validate_step_seconds

KILLED_STEP_SCRIPT = """
import os, sys
from secagg.dp import SqliteStore
from secagg.dp.budget.overruns import track_open_step
with track_open_step(SqliteStore(sys.argv[1]), 5.0):
    os._exit(0)
"""


def test_running_step_of_another_site_is_not_an_overrun(tmp_path):
    store = dp.SqliteStore(tmp_path / "state.db")
    with track_open_step(store, 5.0):
        validate_step_seconds(dp.SqliteStore(store.path), 5.0, "step_seconds={}")
    assert dp.read_overruns(store) == dp.Overruns()


def test_killed_step_is_an_overrun_while_another_step_runs(tmp_path):
    store = dp.SqliteStore(tmp_path / "state.db")
    with track_open_step(store, 1.0):
        subprocess.run([sys.executable, "-c", KILLED_STEP_SCRIPT, store.path], check=True)
        with pytest.raises(InputError, match="no reply after 5 s"):
            validate_step_seconds(store, 5.0, "step_seconds={}")
    assert dp.read_overruns(store) == dp.Overruns(uncovered_count=1, exceeded_seconds=5.0)
