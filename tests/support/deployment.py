"""A coordinator and five sites as separate processes that run the `secagg` command over TLS, on loopback.

The processes are forked from one that has already imported torch, so a restart takes milliseconds. Each blocks after
every line that it prints until `Party.resume` is called, so that a test can inject a fault in a chosen phase.
"""

import io
import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import wait
from pathlib import Path

import yaml
from tqdm import tqdm

from secagg import Identity, Roster
from secagg.fl.cli import main
from secagg.fl.keyfiles import archive_roster, save_identity, save_roster
from tests.support.certificates import make_certificates

NAMES = list("abcde")
COORDINATOR = "coordinator"
_PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
_PROCESS_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def create_regression_task(inputs="8", seed="0", step_seconds="0"):
    """Return a task whose model has 16 × `inputs` weights, all initially zero."""
    import torch

    from secagg.fl import Task

    def compute_loss(outputs, targets):
        time.sleep(float(step_seconds))
        return torch.nn.functional.mse_loss(outputs, targets)

    torch.set_num_threads(1)
    model = torch.nn.Linear(int(inputs), 16, bias=False)
    torch.nn.init.zeros_(model.weight)
    examples = torch.randn(16, int(inputs), generator=torch.Generator().manual_seed(int(seed))) / int(inputs) ** 0.5
    return Task(model, torch.utils.data.TensorDataset(examples, torch.eye(16)), loss=compute_loss)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _BlockingLineWriter(io.TextIOBase):
    """Sends each complete line through `pipe`, and blocks until it is acknowledged."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._buffer = ""

    def write(self, text):
        *lines, self._buffer = (self._buffer + text).split("\n")
        for line in lines:
            self._pipe.send(line)
            self._pipe.recv()
        return len(text)


def _run_command(pipe, arguments, prepare):
    sys.stdout = sys.stderr = _BlockingLineWriter(pipe)
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a killed process would leak
    if prepare:
        prepare()
    sys.exit(main([*arguments, "--json"]))


def _run_command_in_directory(arguments, directory, output_file_name):
    import torch

    torch.set_num_threads(1)
    os.chdir(directory)
    with Path(output_file_name).open("w", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
        sys.exit(main(arguments))


def fork_command(arguments, directory, output_file_name):
    """Start `secagg` with `arguments` in `directory`, with its text output in a file there, and return the process."""
    process = _PROCESS_CONTEXT.Process(target=_run_command_in_directory, args=(arguments, directory, output_file_name))
    process.start()
    return process


class Party:
    """One process. `events` holds its JSON lines, and `text_lines` its other lines."""

    def __init__(self, name, arguments, prepare=None):
        self.name = name
        self.events = []
        self.text_lines = []
        self.exit_code = None
        self.pipe, child_pipe = _PROCESS_CONTEXT.Pipe()
        self.process = _PROCESS_CONTEXT.Process(
            target=_run_command, args=(child_pipe, list(map(str, arguments)), prepare)
        )
        self.process.start()
        self.pid = self.process.pid
        child_pipe.close()

    def get_events(self, kind):
        return [event for event in self.events if event.get("event") == kind]

    def read_event(self):
        """Return the next event, after which the process blocks until `resume`. At EOF, set `exit_code`."""
        try:
            line = self.pipe.recv()
        except EOFError, OSError:
            self.reap()
            return {"event": "exit"}
        if not line.startswith("{"):
            self.text_lines.append(line)
            return {"event": "note"}
        self.events.append(json.loads(line))
        return self.events[-1]

    def resume(self):
        with suppress(OSError):
            self.pipe.send(None)

    def reap(self):
        self.process.join()
        self.exit_code = self.process.exitcode
        self.pipe.close()


class Deployment:
    """Keys, certificates and settings in `directory`. On exit, the context manager kills the remaining processes."""

    def __init__(self, directory, inputs=8):
        self.directory = Path(directory)
        self.port = find_free_port()
        self.parties = []
        self.url = f"wss://127.0.0.1:{self.port}"
        self.tls = make_certificates(self.directory)
        self.config = self.directory / "coordinator.yaml"
        self.roster_path = self.directory / "roster.yaml"
        self.identities = {}
        self._task = {"function": "tests.support.deployment:create_regression_task", "arguments": {"inputs": inputs}}
        network = {"port": self.port, "certificate": "server.pem", "key": "server.key"}
        config = {"task": self._task, "network": network, "local_training": {"epochs": 1}}
        self.config.write_text(yaml.safe_dump({"coordinator": config}))
        self.change_roster(new_keys=NAMES)

    def change_roster(self, new_keys=(), removed=()):
        """Give each site in `new_keys` a new key, adding it if necessary, and remove those in `removed`."""
        for name in new_keys:
            self.identities[name] = Identity.generate(name)
            key_path = self.directory / name / "site.key"
            key_path.unlink(missing_ok=True)
            save_identity(key_path, self.identities[name])
            site = {
                "identity": "site.key",
                "roster": "../roster.yaml",
                "ca": "../ca.pem",
                "task": self._task | {"arguments": self._task["arguments"] | {"seed": ord(name) - ord("a")}},
                "policy": {"privacy": "none"},
                "limits": {"backoff_seconds": 0.2},
            }
            self.get_settings_path(name).write_text(yaml.safe_dump({"site": site}))
        for name in removed:
            del self.identities[name]
        if self.roster_path.exists():
            archive_roster(self.roster_path)
        self.roster = Roster.of(self.identities.values())
        save_roster(self.roster_path, self.roster)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for party in self.running_parties:
            party.process.kill()
            party.reap()

    @property
    def running_parties(self):
        return [party for party in self.parties if party.exit_code is None]

    def get_settings_path(self, name):
        return self.directory / name / "site.yaml"

    def get_log_path(self, name):
        return self.directory / ("" if name == COORDINATOR else name) / "output" / "audit.jsonl"

    def start(self, name, *arguments, settings=(), prepare=None):
        party = Party(name, [*arguments, *(f"--set={setting}" for setting in settings)], prepare)
        self.parties.append(party)
        return party

    def serve(self, *settings, prepare=None):
        return self.start(COORDINATOR, "serve", self.config, settings=settings, prepare=prepare)

    def join(self, name, *settings, url=None, prepare=None):
        arguments = ["join", url or self.url, "--settings", self.get_settings_path(name)]
        return self.start(name, *arguments, settings=settings, prepare=prepare)

    def run_until(self, is_done, on_event=lambda party, event: None, timeout=120):
        """Run the processes until `is_done()`. Raise `TimeoutError` if none prints a line for `timeout` seconds."""
        last_output_time = time.monotonic()
        while not is_done():
            party_by_pipe = {party.pipe: party for party in self.running_parties}
            for party in map(party_by_pipe.get, wait(party_by_pipe, 0.02)):
                last_output_time = time.monotonic()
                on_event(party, party.read_event())
                party.resume()
            if not is_done() and (time.monotonic() - last_output_time > timeout or not self.running_parties):
                raise TimeoutError(
                    [(party.name, party.exit_code, party.events[-1:], party.text_lines) for party in self.parties[-8:]]
                )

    def wait_for_exit(self, *parties):
        """Return the exit codes of `parties`."""
        self.run_until(lambda: all(party.exit_code is not None for party in parties))
        return [party.exit_code for party in parties]
