"""A private training run under seeded faults, with every round checked bit for bit. It needs Linux.

The first half of the run has rounds with recovery, and the second half one-message rounds. The roster changes in both.
Each site records the noisy vector that it masks. Afterwards the model is rebuilt from those vectors alone, and must
match the coordinator's digest after every round. The seed fixes the faults and their order, but not their timing.
"""

import argparse
import ctypes
import gc
import itertools
import os
import random
import re
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from secagg.crypto.primitives import sha256
from secagg.dp import Ledger, PrivatePolicy, SqliteStore
from secagg.dp.noisy import NoisyCodec
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.log import AuditLog, AuditLogReader
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.keyfiles import load_roster_history
from secagg.protocol.messages import PHASES
from tests.support.deployment import COORDINATOR, NAMES, Deployment

INPUTS = 2048
UPLOAD_BYTES = 4 * 16 * INPUTS
DEADLINE_SECONDS = 2
STEP_SECONDS = 0.3
STEADY_SITE = NAMES[0]  # restarted only for a roster change, so that its memory can be monitored
ROSTER_CHANGES = {
    "add a site": {"new_keys": ["f"]},
    "replace a key": {"new_keys": ["b"]},
    "remove a site": {"removed": ["c"]},
}
SWITCH = "switch to one-message rounds"
STOP_ACTIONS = ("stop", SWITCH, *ROSTER_CHANGES)
EXPECTED_EXIT_CODES = {
    "kill": -signal.SIGKILL,
    "kill two": -signal.SIGKILL,
    "fill disk": 1,
    "reject login": 1,
} | dict.fromkeys(STOP_ACTIONS, 128 + signal.SIGTERM)
MIN_MEMORY_SAMPLES = 40  # with fewer, the allocations of a process's first rounds dominate
MAX_BLOCKS_PER_ROUND = 100  # the coordinator keeps a record of each round, of about 30 small objects


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def record_memory(directory):
    """In a party's process: at each announcement, append its malloc bytes, Python blocks and RSS bytes."""
    append = AuditLog.append
    get_malloc_info = ctypes.CDLL(None).mallinfo2
    get_malloc_info.restype = _MallocInfo
    gc.freeze()  # keeps each collection short

    def measure_and_append(log, kind, **fields):
        if kind == "announcement":
            gc.collect()
            info = get_malloc_info()
            rss_kb = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
            with suppress(OSError), (directory / f"memory-{os.getpid()}.txt").open("a") as file:
                print(info.uordblks + info.hblkhd, sys.getallocatedblocks(), rss_kb * 1024, file=file)
        append(log, kind, **fields)

    AuditLog.append = measure_and_append


def record_inputs(directory):
    """In a site's process: save each encoded input, after its privacy cost is charged."""
    encode = NoisyCodec.encode
    charge = PrivatePolicy.charge
    last_input = {}

    def encode_and_keep(codec, update, out, entropy):
        encode(codec, update, out, entropy)
        last_input.update(steps=out.view(f"<i{out.itemsize}").copy(), step=codec.step)

    def charge_and_save(policy, secure_round):
        charge(policy, secure_round)
        with suppress(OSError):  # on a full disk, the site's own next write stops the upload
            np.savez(directory / f"{secure_round.number}.npz", **last_input)

    if directory.name == STEADY_SITE:
        record_memory(directory)
    NoisyCodec.encode = encode_and_keep
    PrivatePolicy.charge = charge_and_save


class FaultyProxy:
    """Forwards one site's connections to the coordinator, and aborts one after `bytes_until_abort` upstream bytes."""

    def __init__(self, port):
        self._port = port
        self.bytes_until_abort = None
        self.abort_count = 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"wss://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                site, _ = self.listener.accept()
                threading.Thread(target=self._proxy_connection, args=(site,), daemon=True).start()

    def _proxy_connection(self, site):
        with site, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as hub:
            for endpoint in (site, hub):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            downstream_thread = threading.Thread(target=self._forward_bytes, args=(hub, site, False), daemon=True)
            downstream_thread.start()
            self._forward_bytes(site, hub, True)
            downstream_thread.join()

    def _forward_bytes(self, source, sink, is_upstream):
        with suppress(OSError):
            while data := source.recv(1 << 13):
                sink.sendall(data)
                if is_upstream and self.bytes_until_abort is not None:
                    self.bytes_until_abort -= len(data)
                    if self.bytes_until_abort <= 0:
                        self.bytes_until_abort = None
                        self.abort_count += 1
                        break
        for endpoint in (source, sink):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)


def create_fault_schedule(round_count, rng):
    """Return (fractional round, target, action, phase) tuples in order.

    The coordinator is restarted only early in each half of the run, so that memory can be monitored afterwards.
    """
    half_count = round_count / 2
    schedule = deque()
    for first_round, phases, roster_changes in (
        (0, PHASES, ["add a site", "replace a key"]),
        (half_count, ["upload"], ["remove a site"]),
    ):
        parties = (COORDINATOR, "site")
        faults = [*itertools.product(parties, ("kill", "freeze"), phases)]
        faults += [(party, action, rng.choice(phases)) for party in parties for action in ("stop", "fill disk")]
        faults += [("site", "kill two", rng.choice(phases)), *[("site", "abort", "upload")] * 2]
        faults *= max(1, round_count // (40 if first_round else 64))
        faults += [(COORDINATOR, action, "upload") for action in roster_changes]
        timed_faults = []
        for target, action, phase in faults:
            max_fraction = 0.35 if target == COORDINATOR and action in EXPECTED_EXIT_CODES else 0.7
            timed_faults.append((first_round + rng.uniform(0, max_fraction) * half_count, target, action, phase))
        if first_round:
            schedule.append((first_round, COORDINATOR, SWITCH, "upload"))
        for fault in sorted(timed_faults):
            schedule.append(fault)
            if first_round and fault[1:3] == (COORDINATOR, "stop"):  # only a restart makes sites advertise again
                schedule.append((fault[0], rng.choice(parties), "kill", "advertise"))
    return schedule


class FaultRun:
    def __init__(self, deployment, round_count, seed):
        self.deployment = deployment
        self.round_count = round_count
        self.rng = random.Random(seed)
        self.pending_faults = create_fault_schedule(round_count, self.rng)
        self.injected_counts = Counter()
        self.proxies = {name: FaultyProxy(deployment.port) for name in (*NAMES, "f")}
        self.is_one_message = False
        self.terminating = {}  # the action that will terminate each process
        self.suspended = {}  # the time at which each stopped process is resumed
        self.processes = {}  # the latest process of each name
        self.reported_rounds = []  # the completed rounds that the coordinator printed
        self.monitored_processes = {}  # the last of each half of the run, by name and `is_one_message`

    def start_process(self, name):
        if name == COORDINATOR:
            privacy = "enabled: true", "target_epsilon: 8", "l2_norm_clip: 0.1", f"spare_rounds: {3 * self.round_count}"
            self.processes[name] = self.deployment.serve(
                f"security.differential_privacy={{{', '.join(privacy)}}}",
                f"aggregation={{num_rounds: {self.round_count}, max_retries: 50, min_available_clients: 5}}",
                *(f"network.{key}_seconds={DEADLINE_SECONDS}" for key in ("phase", "upload")),
                "network.max_message_size_bytes=16384",
                f"security.secure_aggregation.dropouts={0 if self.is_one_message else 1}",
                prepare=partial(record_memory, self.deployment.directory),
            )
        else:
            budget = f"policy.privacy={{unit: client, epsilon: 8, step_seconds: {STEP_SECONDS}}}"
            prepare = partial(record_inputs, self.deployment.directory / name)
            self.processes[name] = self.deployment.join(name, budget, url=self.proxies[name].url, prepare=prepare)

    def run(self):
        for name in (COORDINATOR, *NAMES):
            self.start_process(name)
        self.deployment.run_until(
            lambda: self.resume_suspended() or not self.deployment.running_parties, self.handle_event
        )
        for proxy in self.proxies.values():
            proxy.listener.shutdown(socket.SHUT_RDWR)
            proxy.listener.close()
        assert not self.pending_faults, f"faults that were never injected: {self.pending_faults}"

    def resume_suspended(self):
        for party in [party for party, resume_time in self.suspended.items() if resume_time < time.monotonic()]:
            del self.suspended[party]
            os.kill(party.pid, signal.SIGCONT)

    def handle_event(self, party, event):
        kind = event.get("event")
        if kind == "exit":
            action = self.terminating.pop(party, None)
            assert party.exit_code == EXPECTED_EXIT_CODES.get(action, 0), (
                party.name,
                action,
                party.exit_code,
                party.text_lines,
            )
            assert action != "fill disk" or re.search("cannot (write|be used)", party.text_lines[-1]), party.text_lines
            assert action != "reject login" or "roster" in party.text_lines[-1], party.text_lines
            if action in ROSTER_CHANGES:
                self.change_roster(action)
            self.is_one_message |= action == SWITCH
            if action and party.name in (COORDINATOR, *self.deployment.roster.names):
                self.start_process(party.name)
        elif kind == "listening":
            assert event["completed"] >= len(self.reported_rounds) and all(
                event["completed"] >= record["round"] for record in self.reported_rounds[-1:]
            ), "a checkpoint was lost"
        elif kind == "round" and not event["aborted"]:
            self.reported_rounds.append(event)
            for name in (COORDINATOR, STEADY_SITE):
                self.monitored_processes[name, self.is_one_message] = self.processes[name]
        elif kind in ("phase_began", "phase") and self.pending_faults and not (self.terminating or self.suspended):
            scheduled_round, target, action, phase = self.pending_faults[0]
            is_target = party.name == COORDINATOR if target == COORDINATOR else party.name in self.list_target_sites()
            trigger_event = "phase" if action == "abort" or int(scheduled_round * 1000) % 2 else "phase_began"
            if (
                is_target
                and (kind, event["phase"]) == (trigger_event, phase)
                and len(self.reported_rounds) >= int(scheduled_round)
            ):
                self.injected_counts[self.pending_faults.popleft()[1:]] += 1
                self.inject_fault(party, action)

    def list_target_sites(self):
        return [name for name in self.deployment.roster.names if name != STEADY_SITE]

    def change_roster(self, action):
        """The coordinator has stopped. Each site exits when its login is rejected, and restarts with the new roster."""
        previous_names = self.deployment.roster.names
        self.terminating |= {self.processes[name]: "reject login" for name in previous_names}
        self.deployment.change_roster(**ROSTER_CHANGES[action])
        for name in set(self.deployment.roster.names).difference(previous_names):
            self.start_process(name)

    def inject_fault(self, party, action):
        if action == "abort":  # the site is about to send its upload
            self.proxies[party.name].bytes_until_abort = self.rng.randrange(UPLOAD_BYTES // 8, UPLOAD_BYTES // 2)
        elif action == "freeze":
            self.suspended[party] = time.monotonic() + self.rng.choice((0.1, 0.1, 1.2)) * DEADLINE_SECONDS
            os.kill(party.pid, signal.SIGSTOP)
        elif action == "fill disk":  # no file of this process may grow past 1000 bytes
            self.terminating[party] = action
            resource.prlimit(party.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        else:
            others = [self.processes[name] for name in self.list_target_sites() if name != party.name]
            for victim in [party, *self.rng.sample(others, 1 if action == "kill two" else 0)]:
                self.terminating[victim] = action
                delay = self.rng.choice((0, self.rng.uniform(0, 0.01)))  # a delay can interrupt a write or a send
                signal_number = signal.SIGTERM if action in STOP_ACTIONS else signal.SIGKILL
                if delay:
                    threading.Timer(delay, os.kill, (victim.pid, signal_number)).start()
                else:
                    os.kill(victim.pid, signal_number)

    def check_rounds(self):
        """Rebuild the model from the recorded inputs, compare its digests, and return the coordinator's records."""
        directory = self.deployment.directory
        model = np.zeros((16, INPUTS), np.float32)
        records = [
            entry["record"]
            for entry in AuditLogReader(self.deployment.get_log_path(COORDINATOR))
            if entry["kind"] == "round"
        ]
        completed = [record for record in records if not record["aborted"]]
        assert [record["round"] for record in completed] == list(range(1, self.round_count + 1))
        assert all(
            event["model_digest"] == completed[event["round"] - 1]["model_digest"] for event in self.reported_rounds
        )
        for record in completed:
            inputs = [dict(np.load(directory / name / f"{record['number']}.npz")) for name in record["included"]]
            total = sum(site_input["steps"].astype(np.int64) for site_input in inputs)
            model += (total / (len(inputs) / inputs[0]["step"])).astype(np.float32).reshape(model.shape)
            assert sha256(safetensors.numpy.save({"weight": model})).hex() == record["model_digest"], record
        for name in (COORDINATOR, *self.deployment.roster.names):
            saved = safetensors.numpy.load_file(self.deployment.get_log_path(name).with_name("model.safetensors"))
            np.testing.assert_array_equal(saved["weight"], model)
        return records

    def check_charges(self):
        """Check that each site's ledger has every input that it encoded, and that the coordinator's ε covers it."""
        claimed_epsilons = self.processes[COORDINATOR].events[-1]["site_epsilons"]
        for name in self.proxies:
            account = Ledger.read(SqliteStore(self.deployment.directory / name / "state.db", read_only=True))
            restart_count = sum(party.name == name for party in self.deployment.parties) - 1
            assert 0 <= account.rounds - len(list((self.deployment.directory / name).glob("*.npz"))) <= restart_count
            assert account.spent.epsilon <= claimed_epsilons[name] <= 8
        rosters = load_roster_history(self.deployment.roster_path)
        logs = {name: VerifiedLog(self.deployment.get_log_path(name), rosters) for name in self.processes}
        assert compare_logs(list(logs.values())) >= self.round_count
        assert {logs[name].outcome for name in (COORDINATOR, *self.deployment.roster.names)} == {"finished"}
        self.coordinator_log = logs[COORDINATOR]

    def read_memory_samples(self, party):
        """Return the row that `record_memory` wrote for each round of `party`."""
        return np.loadtxt(self.deployment.get_log_path(party.name).parents[1] / f"memory-{party.pid}.txt", ndmin=2)


def compute_growth_per_round(samples):
    """Return the growth of each column, from the median of the second quarter of the rows to that of the last."""
    _, second, _, last = np.array_split(samples, 4)
    return (np.median(last, axis=0) - np.median(second, axis=0)) / (len(samples) / 2)


def run_with_faults(directory, round_count, seed):
    with Deployment(directory, INPUTS) as deployment:
        faults = FaultRun(deployment, round_count, seed)
        faults.run()
    records = faults.check_rounds()
    faults.check_charges()
    return faults, records


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        faults, records = run_with_faults(directory, options.rounds, options.seed)
        memory_samples = {key: faults.read_memory_samples(party) for key, party in faults.monitored_processes.items()}
    aborted_count = sum(bool(record["aborted"]) for record in records)
    print(
        f"{options.rounds} rounds exactly right, {aborted_count} clean aborts, in {time.monotonic() - start_time:.0f} s"
    )
    for (party, action), count in sorted(Counter(fault[:2] for fault in faults.injected_counts.elements()).items()):
        print(f"{count:3} × {action} ({party})")
    print(f"{sum(proxy.abort_count for proxy in faults.proxies.values())} connections were broken in an upload")
    counts = faults.coordinator_log.counts
    roster_count = len(faults.coordinator_log.rosters)
    print(
        f"{counts['announced']} rounds announced: {counts['one_message']} of one message, under {roster_count} rosters"
    )
    for (name, is_one_message), samples in memory_samples.items():
        subject = f"memory of {name}, last started in half {1 + is_one_message}, over {len(samples)} rounds"
        if len(samples) < MIN_MEMORY_SAMPLES:
            print(f"{subject}: too few to check")
            continue
        malloc_bytes, block_count, rss_bytes = compute_growth_per_round(samples)
        print(f"{subject}: {malloc_bytes:+.0f} B, {block_count:+.0f} blocks and {rss_bytes:+.0f} B of RSS per round")
        # RSS includes freed memory that malloc keeps, which rises in steps for up to 100 rounds, so it is not checked.
        assert malloc_bytes < UPLOAD_BYTES / 8, "allocations grow by more than an eighth of an upload per round"
        assert block_count < MAX_BLOCKS_PER_ROUND, f"more than {MAX_BLOCKS_PER_ROUND} objects remain from each round"


if __name__ == "__main__":
    main()
