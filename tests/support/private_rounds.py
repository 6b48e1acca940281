"""Private rounds that a test runs one phase at a time."""

import math
import os

import numpy as np

from secagg import Client, Layout, Update, plan
from secagg.dp import ClientLevel, Ledger, PrivatePolicy, RecordLevel
from tests.support.rounds import Cohort

FOUR_FLOAT_LAYOUT = Layout.of(np.zeros(4))
PLAN = plan(5)


class PrivateCohort(Cohort):
    """Each client has its own ledger. `values`, if given, are every client's input."""

    def __init__(self, encoding=None, values=None, epsilon=math.inf, size=5, **policy_options):
        super().__init__(size)
        self.encoding = encoding or ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, 1.0)
        self.epsilon = epsilon
        self.policy_options = policy_options
        if values is not None:
            self.updates = dict.fromkeys(self.identities, Update(values))

    def open_ledger(self, name):
        return Ledger(self.stores[name], unit=self.encoding.unit, epsilon=self.epsilon, delta=1e-5)

    def create_client(self, name):
        policy = PrivatePolicy(ledger=self.open_ledger(name), **self.policy_options)
        return Client(self.identities[name], self.roster, self.stores[name], policy)


def create_record_encoding(**overrides):
    """Return a small record-level encoding, with `overrides` in place of its default fields."""
    defaults = {
        "layout": FOUR_FLOAT_LAYOUT,
        "clip": 1.0,
        "noise_multiplier": 1.0,
        "sampling_rate": 0.1,
        "steps": 3,
        "batch_size": 10,
        "run_id": "run",
    }
    return RecordLevel(**defaults | overrides)


def clip_values(encoding, values, entropy=os.urandom):
    """Return the codec of `encoding`, and the clipped integers to which it would add noise."""
    codec = encoding.codec(PLAN)
    integers = np.zeros(codec.length, f"<i{codec.bits // 8}")
    codec.write_clipped(Update(values), integers, entropy)
    return codec, integers


def compute_squared_norm(integers):
    return sum(int(value) ** 2 for value in integers)
