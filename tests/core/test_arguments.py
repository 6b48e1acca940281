"""Typical mistakes in the arguments of the core's constructors and of `run_in_memory`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import secagg
from secagg import Client, InputError, MemoryStore, Roster, Server, simulate_round
from tests.support.rounds import Cohort

IDENTITIES = [secagg.Identity.generate(name) for name in "abc"]
ROSTER = Roster.of(IDENTITIES)
LAYOUT = secagg.Layout.of(np.zeros(2))
INPUTS = [np.zeros(2)] * 3
MISTAKES = {
    "public_keys must be a mapping": lambda: Roster(IDENTITIES),
    "each identity must be a secagg.Identity, not str": lambda: Roster.of(["a"]),
    "identity must be a secagg.Identity, not str": lambda: Client("a", ROSTER, MemoryStore()),
    "roster must be a secagg.Roster, not dict": lambda: Client(IDENTITIES[0], {}, MemoryStore()),
    "store must be a secagg.Store": lambda: Client(IDENTITIES[0], ROSTER, "store.db"),
    "policy must be a secagg.Policy": lambda: Client(IDENTITIES[0], ROSTER, MemoryStore(), secagg.ThreatModel()),
    "roster must be a secagg.Roster, not list": lambda: Server(IDENTITIES, secagg.FixedPoint(LAYOUT), 1),
    "encoding must be an encoding.* not Layout": lambda: Server(ROSTER, LAYOUT, 1),
    "threat must be a secagg.ThreatModel, not int": lambda: secagg.plan(10, 0),
    "workers must be an integer from 1": lambda: secagg.Threads(0),
    "executor must be .* not ThreadPoolExecutor": lambda: simulate_round(INPUTS, executor=ThreadPoolExecutor()),
    "weights must be a sequence": lambda: simulate_round(INPUTS, weights=3),
    "dropouts must be a mapping": lambda: simulate_round(INPUTS, dropouts=[1]),
    "weight_range must be": lambda: simulate_round(INPUTS, weight_range=np.array([1, 5])),
}


@pytest.mark.parametrize(("message", "call"), MISTAKES.items(), ids=MISTAKES)
def test_argument_of_wrong_type_is_named(message, call):
    with pytest.raises(InputError, match=message):
        call()


def test_client_accepts_store_that_delegates_its_methods():
    backend = MemoryStore()

    class StoreWrapper:
        def __getattr__(self, name):
            return getattr(backend, name)

    client = Client(IDENTITIES[0], ROSTER, StoreWrapper())
    client.receive(Server(ROSTER, secagg.FixedPoint(LAYOUT), 1).request("a"))
    assert len(backend.values) == 1


def test_run_in_memory_rejects_unknown_dropout():
    cohort = Cohort().start()
    with pytest.raises(InputError, match="not on the roster: 'z'"):
        secagg.run_in_memory(cohort.server, cohort.clients, cohort.updates, {"z": "upload"})


@pytest.mark.parametrize(
    ("argument", "message"), [("clients", "clients has no entry for 'e'"), ("updates", "client e: .* needs")]
)
def test_run_in_memory_names_missing_entry(argument, message):
    cohort = Cohort().start()
    del getattr(cohort, argument)["e"]
    with pytest.raises(InputError, match=message):
        secagg.run_in_memory(cohort.server, cohort.clients, cohort.updates)
