"""Time each command from a cold start, beside a process that only imports the libraries that the command needs.

python -m benchmarks.timing.commands [--repeats 5] [COMMAND ...]

A coordinator is timed until it listens, and a site until it has logged in over TLS.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_table
from secagg import dp
from secagg.dp.budget.costs import RunCost
from secagg.fl.audit.log import AuditLog
from secagg.fl.keyfiles import load_roster

_MAIN = "import sys; from secagg.fl.cli import main; sys.exit(main())"
_SECAGG = [sys.executable, "-c", _MAIN]
_CORE = "numpy, nacl.bindings, cryptography.hazmat.primitives.ciphers.aead"
_KEYS = f"{_CORE}, yaml"
_ACCOUNTING = "numpy, scipy.special, scipy.fft"
_NETWORK = f"{_KEYS}, pydantic.main, websockets.asyncio.server"
_TABLES = f"{_NETWORK}, duckdb, pyarrow.parquet"
_TRAINING = f"{_NETWORK}, scipy.special, torch"
_SCHEDULE = "--sampling-rate 0.01 --steps 10000"
_SUM = "sum coordinator.yaml sum.npy --like values.npy --set security.differential_privacy=null"
_SITE = "wss://localhost:{port} --state {run}.db --output {run}"


class Case(NamedTuple):
    """With `last_event`, the command is timed until that event. A site's `coordinator` is started beforehand."""

    command: str
    libraries: str
    last_event: str | None = None
    coordinator: str | None = None
    program: str = _MAIN


CASES = {
    "import": Case("", _CORE, program="from secagg import simulate_round"),
    "--help": Case("--help", "argparse"),
    "keygen": Case("keygen {run}", _KEYS),
    "init": Case("init --directory {run}", f"{_KEYS}, cryptography.x509"),
    "roster": Case("roster show", _KEYS),
    "epsilon": Case(f"epsilon --noise-multiplier 1.1 {_SCHEDULE}", _ACCOUNTING),
    "calibrate": Case(f"calibrate --epsilon 5 {_SCHEDULE}", _ACCOUNTING),
    "plan --values": Case("plan coordinator.yaml --values 10000", f"{_KEYS}, pydantic.main, {_ACCOUNTING}"),
    "plan": Case("plan coordinator.yaml", _TRAINING),
    "ledger": Case("ledger ledger.db", f"{_CORE}, sqlite3"),
    "audit": Case("audit audit.jsonl", _KEYS),
    "sum": Case(_SUM, _NETWORK, "listening"),
    "contribute": Case(f"contribute {_SITE} values.npy --set policy.privacy=none", _NETWORK, "connected", _SUM),
    "contribute table": Case(f"contribute {_SITE} table.csv", _TABLES, "connected", _SUM),
    "stats": Case("stats query.yaml --config coordinator.yaml --epsilon 1", f"{_NETWORK}, scipy.special", "listening"),
    "stats --local": Case(
        "stats query.yaml --output {run} --local table.csv table.csv table.csv", f"{_TABLES}, matplotlib.figure, jinja2"
    ),
    "serve": Case("serve coordinator.yaml --output {run}", _TRAINING, "listening"),
    "join": Case(f"join {_SITE}", _TRAINING, "connected", _SUM),
    "simulate --rounds 1": Case("simulate --rounds 1", f"{_NETWORK}, torch"),
}


def write_files(port: int) -> None:
    """Write a coordinator's and a site's files to the working directory."""
    setup = [f"init --port {port}", "init --site a --task-arg site=0", "keygen a", "keygen b", "keygen c"]
    for command in (*setup, "roster add a.pub b.pub c.pub"):
        subprocess.run([*_SECAGG, *command.split()], check=True, capture_output=True)
    with Path("site.yaml").open("a") as file:
        file.write("  table: {columns: {age: number}, decimal_comma: false}\n")
    np.save("values.npy", np.ones(1000))
    Path("table.csv").write_text("age\n" + "50\n" * 100)
    Path("query.yaml").write_text("query: {columns: {age: {min: 0, max: 110}}}")
    ledger = dp.Ledger(dp.SqliteStore("ledger.db"), unit="record", epsilon=3, delta=1e-5)
    ledger.charge(RunCost("run", 3.0, 0.1, 100, 1e-5), None)
    with AuditLog(Path("audit.jsonl"), load_roster("roster.yaml")) as log:
        log.start()


@contextmanager
def start_process(arguments: list[str], last_event: str | None = None) -> Iterator[None]:
    """Enter when the process prints `last_event`, or without one when it has succeeded. Kill it on exit."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert process.stdout
            lines = []
            for line in process.stdout:
                if f'"event": "{last_event}"' in line:
                    break
                lines.append(line)
            else:
                if process.wait() or last_event:
                    raise RuntimeError(f"{arguments} failed: {''.join(lines)}")
            yield
        finally:
            process.kill()


def time_process(arguments: list[str], last_event: str | None = None) -> float:
    start_time = time.perf_counter()
    with start_process(arguments, last_event):
        return time.perf_counter() - start_time


def time_case(name: str, port: int, repeat_count: int) -> tuple[str, str, str, float, str]:
    case = CASES[name]
    command_times, floor_times = [], []
    for _ in range(repeat_count):  # the first may compile bytecode
        command = case.command.format(port=port, run=f"run-{time.time_ns()}")
        with ExitStack() as stack:
            if case.coordinator:
                stack.enter_context(start_process([*_SECAGG, "--json", *case.coordinator.split()], "listening"))
            arguments = [sys.executable, "-c", case.program, "--json", *command.split()]
            command_times.append(time_process(arguments, case.last_event))
        floor_times.append(time_process([sys.executable, "-c", f"import {case.libraries}"]))
    seconds, floor_seconds = min(command_times), min(floor_times)
    packages = dict.fromkeys(module.partition(".")[0] for module in case.libraries.split(", "))
    return f"`{name}`", f"{seconds:.2f}", f"{floor_seconds:.2f}", seconds / floor_seconds, ", ".join(packages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CASES, metavar="COMMAND")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with TemporaryDirectory() as directory, chdir(directory):
        write_files(port)
        rows = (time_case(name, port, options.repeats) for name in options.names or CASES)
        print_table(["command", "seconds", "floor", "ratio", "the floor's imports"], rows)


if __name__ == "__main__":
    main()
