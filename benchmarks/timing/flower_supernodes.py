"""Ten one-message rounds against plain FedAvg, through a SuperLink and SuperNodes on 127.0.0.1.

The time is that of `strategy.start`, so ours includes identifying the nodes and collecting their session keys.
"""

import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.common import print_table
from tests.support.flower_grid import EXAMPLE_DIRECTORY, create_sites

CONFIG = {"sites": 3, "values": 100_000, "rounds": 10}
PROJECT = """
[project]
name = "timing"
version = "1.0.0"
description = "A benchmark"
license = "MIT"
dependencies = []
[tool.flwr.app]
publisher = "secagg"
[tool.flwr.app.components]
serverapp = "timing_app:server_app"
clientapp = "timing_app:client_app"
[tool.flwr.app.config]
roster = ""
"""


def time_run(is_secure: bool) -> dict[str, float]:
    run_app = runpy.run_path(str(EXAMPLE_DIRECTORY / "run_locally.py"))["run_app"]
    with (
        tempfile.TemporaryDirectory() as directory_name,
        mock.patch.dict(os.environ, BENCHMARK_IS_SECURE=str(is_secure)),
    ):
        output_directory = Path(directory_name)
        app_directory = output_directory / "app"
        app_directory.mkdir()
        shutil.copy(Path(__file__).with_name("flower_supernodes_app.py"), app_directory / "timing_app.py")
        config_lines = "".join(f"{key} = {value}\n" for key, value in CONFIG.items())
        (app_directory / "pyproject.toml").write_text(PROJECT + config_lines)
        run_app(app_directory, output_directory, create_sites(output_directory, site_count=CONFIG["sites"]), {})
        return json.loads((output_directory / "report.json").read_text())


def main() -> None:
    plain, secure = time_run(is_secure=False), time_run(is_secure=True)
    ratio = secure["seconds"] / plain["seconds"]
    row = (plain["seconds"], secure["seconds"], f"{ratio:.2f}×", abs(secure["mean"] - plain["mean"]))
    print_table(["plain FedAvg, wall s", "ours, wall s", "ratio", "difference of the models"], [row])


if __name__ == "__main__":
    main()
