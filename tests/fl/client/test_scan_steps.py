"""The timed steps of normalization and evaluation, on a clock that only the model and the data set advance."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from secagg import InputError, MemoryStore
from secagg.dp import Clock
from secagg.errors import StepOverrun
from secagg.fl import SitePolicy, Task
from secagg.fl.client.scan_steps import ScanSteps

SECURE_ROUND = SimpleNamespace(codec=SimpleNamespace(length=1), plan=SimpleNamespace(neighbours=2))


class ManualClock(Clock):
    time = 0.0

    def get_time(self):
        return self.time

    def wait_until(self, deadline, cancellation=None, job=None):
        self.time = deadline


class SlowDataset(Dataset):
    def __init__(self, clock, sizes, load_seconds):
        self.clock, self.sizes, self.load_seconds = clock, sizes, load_seconds

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.clock.time += self.load_seconds
        return (torch.ones(self.sizes[index]),)


def create_term_function(clock, zero_seconds, nonzero_seconds):
    def compute_terms(record):
        clock.time += nonzero_seconds if record[0].any() else zero_seconds
        return np.ones(1)

    return compute_terms


def create_steps(clock, data, **settings):
    budget = SitePolicy(privacy={"unit": "record", "epsilon": 1, "max_records": 20} | settings).budget
    compute_terms = create_term_function(clock, 0.01, 0.01)
    return ScanSteps(Task(nn.Linear(1, 1)), data, "the test set", compute_terms, budget, MemoryStore(), clock)


def run_step(record_count, zero_seconds, nonzero_seconds):
    """Return the reply time."""
    clock = ManualClock()
    steps = create_steps(clock, TensorDataset(torch.ones(record_count)))
    step = steps.create_step(SECURE_ROUND, create_term_function(clock, zero_seconds, nonzero_seconds), 1, b"")
    assert step.run(lambda update: update.values.steps[0] >> 20) == record_count
    return clock.time - step.start_time


@pytest.mark.parametrize(("call_seconds", "expected_seconds"), [(0.01, 2), (0.25, 8)])
def test_reply_time_is_independent_of_the_record_count_even_if_late(call_seconds, expected_seconds):
    reply_times = [run_step(record_count, call_seconds, call_seconds) for record_count in (0, 7, 9, 20)]
    assert reply_times == pytest.approx([expected_seconds] * 4)


@pytest.mark.parametrize(("zero_seconds", "nonzero_seconds"), [(0.01, 0.25), (0.25, 0.01)])
def test_late_step_is_uncovered_if_records_and_padding_differ_in_speed(zero_seconds, nonzero_seconds):
    with pytest.raises(StepOverrun):
        run_step(10, zero_seconds, nonzero_seconds)


@pytest.mark.parametrize(
    ("sizes", "load_seconds", "step_seconds", "message"),
    [
        ([1] * 20, 0, None, None),
        ([1] * 21, 0, None, "the test set has 21 records, but policy.privacy.max_records is 20"),
        ([1, 2], 0, None, "differ in shape.*step_seconds"),
        ([1, 1], 0.01, None, "loads too slowly.*step_seconds"),
        ([1, 2] * 10, 0.5, 1, "takes too long.*`step_seconds: 64`"),
        ([1, 2] * 10, 0.5, 64, None),
    ],
)
def test_site_starts_only_if_the_scan_fits_its_step(sizes, load_seconds, step_seconds, message):
    clock = ManualClock()
    with pytest.raises(InputError, match=message) if message else nullcontext():
        steps = create_steps(clock, SlowDataset(clock, sizes, load_seconds), step_seconds=step_seconds)
        step = steps.create_step(SECURE_ROUND, create_term_function(clock, 0.01, 0.01), 1, b"")
        assert step.run(lambda update: update.values.steps[0] >> 20) == len(sizes)
        assert not step.is_late
