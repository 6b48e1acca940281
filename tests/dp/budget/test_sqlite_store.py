import copy
import itertools
import math
import os
import resource
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from secagg import BudgetExhausted, Phase, ProtocolViolation, StorageError
from secagg.dp import ClientLevel, Ledger, SqliteStore, noise_for
from secagg.dp.budget.costs import RoundCost
from tests.support.private_rounds import FOUR_FLOAT_LAYOUT, PLAN, PrivateCohort

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "site ?#%41" / "state.db"


def run_in_child(function):
    """Fork a child that exits with 0 if `function` returns, and return its process ID."""
    pid = os.fork()
    if pid:
        return pid
    try:
        function()
        os._exit(0)
    finally:
        os._exit(1)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class UploadCounter:
    """Counts, across processes, the uploads that were sent."""

    def __init__(self, directory):
        self.path = directory / "uploads"
        self.path.touch()

    def increment(self):
        with self.path.open("ab") as file:
            file.write(b".")

    def __len__(self):
        return self.path.stat().st_size


def run_to_upload_phase(path, round_number=1, **options):
    cohort = PrivateCohort(size=3, **options)
    cohort.stores["a"] = SqliteStore(path)
    return cohort.start(round_number).run_to(Phase.UPLOAD)


def read_charged_round_count(path):
    return Ledger.read(SqliteStore(path, read_only=True)).rounds


def test_values_persist_in_private_file_after_failed_update(path):
    def raise_error(stored):
        raise OSError("injected failure")

    store = SqliteStore(path)
    assert store.read("k") is None
    store.update("k", lambda stored: b"one")
    with pytest.raises(OSError, match="injected failure"):
        store.update("k", raise_error)
    assert SqliteStore(path).read("k") == copy.deepcopy(store).read("k") == b"one"
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


def test_read_only_store_creates_and_changes_nothing(path):
    with pytest.raises(StorageError, match="no store at"):
        SqliteStore(path, read_only=True)
    assert not path.parent.exists()
    SqliteStore(path)
    with pytest.raises(StorageError, match="read-only"):
        SqliteStore(path, read_only=True).update("k", lambda stored: b"")


def test_store_rejects_foreign_and_newer_files_without_modifying_them(tmp_path):
    (tmp_path / "text").write_text("not a database, and must not be modified")
    SqliteStore(tmp_path / "newer")
    for name, script in ("foreign", "PRAGMA journal_mode=WAL; CREATE TABLE t (x)"), ("newer", "PRAGMA user_version=2"):
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.executescript(script)
    original_contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    messages = {"text": "not a database", "foreign": "not a secagg store", "newer": "format 2", ".": "not a file"}
    for name, message in (messages | {"text/below": "cannot be opened"}).items():
        with pytest.raises(StorageError, match=message):
            SqliteStore(tmp_path / name)
    assert original_contents == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_update_fails_if_file_was_deleted(path):
    store = SqliteStore(path)
    path.unlink()
    with pytest.raises(StorageError):
        store.update("k", lambda stored: b"")


def test_corrupted_or_truncated_file_never_returns_other_value(path):
    SqliteStore(path).update("ledger", lambda stored: b"spent")
    original_bytes = path.read_bytes()
    rejection_count = 0
    bit_flips = (
        original_bytes[:i] + bytes([byte ^ bit]) + original_bytes[i + 1 :]
        for i, byte in enumerate(original_bytes)
        if byte
        for bit in (1, 128)
    )
    for corrupted_bytes in itertools.chain(
        bit_flips, (original_bytes[:size] for size in range(1, len(original_bytes), 500))
    ):
        with path.open("r+b") as file:
            file.write(corrupted_bytes)
            file.truncate()
        try:
            assert SqliteStore(path, read_only=True).read("ledger") == b"spent"
        except StorageError:
            rejection_count += 1
    assert rejection_count > 100


def test_concurrent_threads_lose_no_update(path):
    def append_byte(_):
        SqliteStore(path).update("k", lambda stored: (stored or b"") + b".")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_byte, range(40)))
    assert len(SqliteStore(path).read("k")) == 40


def test_full_disk_prevents_upload_and_preserves_ledger(path):
    cohort = run_to_upload_phase(path)

    def send_upload():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(StorageError):
            cohort.open_ledger("a").charge(RoundCost(1), PLAN)
        with pytest.raises(StorageError):
            cohort.create_reply("a")

    assert wait_for_exit_code(run_in_child(send_upload)) == 0
    assert read_charged_round_count(path) == 0


def test_kill_at_any_line_never_leaves_upload_uncharged(path, tmp_path):
    cohort = run_to_upload_phase(path)
    upload_counter = UploadCounter(tmp_path)
    outcomes = set()
    initial_bytes = path.read_bytes()

    def send_upload(kill_line_count):
        executed_lines = set()
        is_charging = False  # the store's lines run for the journal first, and then for the ledger

        def trace_line(frame, event, argument):
            nonlocal is_charging
            if not frame.f_code.co_filename.endswith(("secagg/protocol/client.py", "dp/policy.py", "sqlite_store.py")):
                return None
            executed_lines.add((frame.f_code, frame.f_lineno, is_charging))
            if frame.f_code.co_name == "charge":
                is_charging = True
            if len(executed_lines) == kill_line_count:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace_line

        sys.settrace(trace_line)
        cohort.create_reply("a")
        upload_counter.increment()

    for kill_line_count in itertools.count(1):
        path.write_bytes(initial_bytes)
        exit_code = wait_for_exit_code(
            run_in_child(lambda kill_line_count=kill_line_count: send_upload(kill_line_count))
        )
        outcomes.add((exit_code, read_charged_round_count(path), len(upload_counter)))
        if exit_code != -signal.SIGKILL:
            break
    assert outcomes == {(-signal.SIGKILL, 0, 0), (-signal.SIGKILL, 1, 0), (0, 1, 1)}


def test_kill_inside_sqlite_loses_no_charge(path, tmp_path):
    ledger = Ledger(SqliteStore(path), unit="client", epsilon=math.inf, delta=1e-5)
    upload_counter = UploadCounter(tmp_path)

    def charge_and_send():
        for _ in range(10_000):
            ledger.charge(RoundCost(10), PLAN)
            upload_counter.increment()

    for kill_count in range(1, 26):
        sent_count = len(upload_counter)
        pid = run_in_child(charge_and_send)
        deadline = time.monotonic() + 30
        while len(upload_counter) == sent_count and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(kill_count * 1e-4)
        os.kill(pid, signal.SIGKILL)
        assert wait_for_exit_code(pid) == -signal.SIGKILL
        assert sent_count < len(upload_counter) <= read_charged_round_count(path) <= len(upload_counter) + kill_count


def test_processes_sharing_ledger_stop_at_budget(path, tmp_path):
    encoding = ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, noise_for(epsilon=3, delta=1e-5, steps=12))
    upload_counter = UploadCounter(tmp_path)

    def run_rounds():
        cohort = PrivateCohort(encoding, epsilon=3, size=3)  # a separate roster, so the journal does not interfere
        cohort.stores["a"] = SqliteStore(path)
        with suppress(BudgetExhausted):
            for round_number in range(1, 14):
                cohort.start(round_number).run_to(Phase.UPLOAD).create_reply("a")
                upload_counter.increment()

    assert [wait_for_exit_code(pid) for pid in [run_in_child(run_rounds) for _ in range(3)]] == [0, 0, 0]
    assert len(upload_counter) == read_charged_round_count(path) == 12


def test_duplicate_client_processes_upload_once(path, tmp_path):
    cohort = run_to_upload_phase(path)
    upload_counter = UploadCounter(tmp_path)

    def send_upload():
        with suppress(ProtocolViolation):
            cohort.create_reply("a")
            upload_counter.increment()

    assert [wait_for_exit_code(pid) for pid in [run_in_child(send_upload), run_in_child(send_upload)]] == [0, 0]
    assert len(upload_counter) == read_charged_round_count(path) == 1
