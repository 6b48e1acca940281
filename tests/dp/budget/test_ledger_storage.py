"""A long ledger is a chain of segments, which must behave like one atomic value."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from secagg import MemoryStore, StorageError, wire
from secagg.dp import Account, Ledger
from secagg.dp.budget.account import LedgerBudget
from secagg.dp.budget.costs import RunCost
from secagg.dp.budget.ledger_format import unpack_segment
from secagg.dp.budget.ledger_storage import MAX_HEAD_ENTRIES
from secagg.dp.budget.studies import StudyLabel

DELTA = 1e-5
FULL_HEAD_RUN_COUNT = MAX_HEAD_ENTRIES // 2 + 1  # a run has a reservation and a study entry


class RecordingStore(MemoryStore):
    """Records the size of each write, and rejects an access from within `change`, which a lock would block."""

    def __init__(self):
        super().__init__()
        self.written_sizes = []
        self.after_update = lambda key: None
        self._thread_state = threading.local()

    def read(self, key):
        assert not getattr(self._thread_state, "is_updating", False)
        return super().read(key)

    def update(self, key, change):
        assert not getattr(self._thread_state, "is_updating", False)
        self._thread_state.is_updating = True
        try:
            super().update(key, change)
        finally:
            self._thread_state.is_updating = False
        self.written_sizes.append(len(self.values[key]))
        self.after_update(key)


def open_ledger(store):
    return Ledger(store, unit="record", epsilon=math.inf, delta=DELTA, clock=lambda: 1)


def create_run(index, steps=1):
    return RunCost(str(index), 50 + index % 7, 1.0, steps, DELTA)


def fill_ledger(run_count):
    ledger = open_ledger(RecordingStore())
    for index in range(run_count):
        ledger.charge(create_run(index), None)
    return ledger


def test_ledgers_sharing_store_match_account_in_memory():
    rng = random.Random(0)
    store = RecordingStore()
    ledgers = [open_ledger(store) for _ in range(3)]
    expected = Account("record", LedgerBudget(math.inf, DELTA))
    for index in range(300):
        run_index = rng.choice([index, rng.randrange(index + 1)])  # an old run changes archived entries
        run = RunCost(str(run_index), 1000 - run_index, 1.0, 20, DELTA)
        label = StudyLabel(rng.choice("ab"))
        rng.choice(ledgers).charge(run, None, label)
        expected = expected.apply_charge(run, None, 1, label, 1)
        if index % 50 == 0:
            ledgers[0] = open_ledger(store)
    assert len(store.values) > 5
    assert [Ledger.read(store), *(ledger.account for ledger in ledgers)] == [expected] * 4


def test_written_bytes_grow_linearly_with_run_count():
    small_size, large_size = (sum(fill_ledger(count).store.written_sizes) for count in (50, 500))
    assert large_size < 13 * small_size


def test_concurrent_threads_lose_no_charge():
    ledger = fill_ledger(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: ledger.charge(create_run(index), None), range(150)))
    assert len(Ledger.read(ledger.store).reservations) == 150


def test_charge_between_archiving_and_commit_is_kept():
    ledger = fill_ledger(FULL_HEAD_RUN_COUNT)

    def charge_other_ledger(key):
        assert key != "ledger"
        ledger.store.after_update = lambda key: None
        open_ledger(ledger.store).charge(create_run(1000), None)

    ledger.store.after_update = charge_other_ledger
    ledger.charge(create_run(1001), None)
    assert [entry.run_id for entry in Ledger.read(ledger.store).studies[-2:]] == ["1000", "1001"]


def test_crash_after_archiving_leaves_account_unchanged():
    ledger = fill_ledger(FULL_HEAD_RUN_COUNT)
    expected = ledger.account

    def raise_error(key):
        raise StorageError("injected failure")

    ledger.store.after_update = raise_error
    with pytest.raises(StorageError, match="injected"):
        ledger.charge(create_run(1000), None)
    assert len(ledger.store.values) == 2
    assert Ledger.read(ledger.store) == expected


def test_missing_or_replaced_segment_is_never_read_as_unspent():
    store = fill_ledger(3 * FULL_HEAD_RUN_COUNT).store
    _, first_key, second_key = store.values
    other_values = fill_ledger(1).store.values
    for key in first_key, second_key:
        for value in None, other_values["ledger"]:
            damaged_store = MemoryStore()
            damaged_store.values = store.values | {key: value}
            for read_ledger in Ledger.read, open_ledger:
                with pytest.raises(StorageError, match="missing or was modified"):
                    read_ledger(damaged_store)


@pytest.mark.parametrize("indices", [(), (-1,), (1,), (0, 1)])
def test_segment_with_invalid_indices_is_rejected(indices):
    store = fill_ledger(1).store
    store.values["ledger"] = wire.pack(replace(unpack_segment(store.values["ledger"]), reservation_indices=indices))
    with pytest.raises(StorageError, match="damaged"):
        Ledger.read(store)


def test_long_format_1_ledger_keeps_every_run():
    store = RecordingStore()
    reservations = tuple(((str(index), 10.0, 1.0, 2, 1e-9), 0.5, 1) for index in range(100))
    store.values["ledger"] = wire.pack((1, ("record", (99.0, DELTA), 100, 0, reservations, "malicious", 1)))
    open_ledger(store).charge(RunCost("0", 10.0, 1.0, 2, 1e-9), None)
    account = Ledger.read(store)
    assert [item.steps_used for item in account.reservations] == [2] + [1] * 99
    assert account.spent.epsilon == 50
