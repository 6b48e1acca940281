"""Stored formats as release 0.1.0 wrote them, read through documented entry points.

Never regenerate `format_1`: add a directory when a format changes. All keys and round secrets in the fixtures were
made for this test alone. A store is a JSON object of its keys and hexadecimal values, unless it is a SQLite file.
"""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import secagg
from secagg import dp
from secagg.fl.keyfiles import load_identity, load_roster
from secagg.transport import collect_sum_async, contribute_async
from tests.support.deployment import fork_command

FIXTURES = Path(__file__).with_name("format_1")
COMMAND = Path(sys.executable).with_name("secagg")
SITE_NAMES = "abc"
VALUES = np.array([1.0, 2.0, 3.0])
TASK_SOURCE = """
import torch
from secagg.fl import Task

def create_task():
    model = torch.nn.Linear(2, 2)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return Task(model, torch.utils.data.TensorDataset(torch.tensor([[1.0, 2.0]]), torch.tensor([0])))
"""


def read_json(name):
    return json.loads((FIXTURES / name).read_text())


def create_store(entries):
    store = secagg.MemoryStore()
    for key, value in entries.items():
        store.update(key, lambda _, value=value: bytes.fromhex(value))
    return store


def create_client(name, store, policy=None):
    return secagg.Client(load_identity(FIXTURES / f"{name}.key"), load_roster(FIXTURES / "roster.yaml"), store, policy)


async def contribute_to_sum(store, values, **options):
    """Run a sum on loopback, and return the result or the exception of site `a`, which uses `store` and `values`."""
    roster = load_roster(FIXTURES / "roster.yaml")
    url = asyncio.Future()
    encoding = secagg.FixedPoint(secagg.Layout.of(values), bound=8)
    async with asyncio.timeout(60):
        tasks = [asyncio.create_task(collect_sum_async(roster, encoding, "127.0.0.1", 0, on_listening=url.set_result))]
        for name in "bca":
            identity = load_identity(FIXTURES / f"{name}.key")
            site_store = store if name == "a" else secagg.MemoryStore()
            call = contribute_async(await url, identity, roster, values, site_store, **options)
            tasks.append(asyncio.create_task(call))
        [result] = await asyncio.gather(tasks[-1], return_exceptions=True)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return result


def run_record_level_step(store, round_number, run_id):
    """Run one step of the four-step run `run_id`, with `store` at site `a`."""
    clients = {}
    for name in SITE_NAMES:
        site_store = store if name == "a" else secagg.MemoryStore()
        ledger = dp.Ledger(site_store, unit="record", epsilon=3, delta=1e-4)
        clients[name] = create_client(name, site_store, dp.PrivatePolicy(ledger=ledger))
    encoding = dp.RecordLevel(
        secagg.Layout.of(VALUES),
        clip=1.0,
        noise_multiplier=2.0,
        sampling_rate=0.1,
        steps=4,
        batch_size=3,
        run_id=run_id,
        delta=1e-5,
    )
    update = secagg.Update(dp.Records(10, lambda indices: np.ones((len(indices), 3)), capacity=10))
    server = secagg.Server(load_roster(FIXTURES / "roster.yaml"), encoding, round_number)
    secagg.run_in_memory(server, clients, dict.fromkeys(clients, update))


def run_training(directory, round_count, policy):
    """Run `serve` and each site's `join` with FedAdam until `round_count`, and return the result of `serve`."""
    task = {"function": "linear_task:create_task"}
    config = {
        "roster": str(FIXTURES / "roster.yaml"),
        "task": task,
        "network": {"port": 0},
        "aggregation": {"algorithm": "FedAdam", "num_rounds": round_count},
    }
    (directory / "linear_task.py").write_text(TASK_SOURCE)
    (directory / "coordinator.yaml").write_text(json.dumps({"coordinator": config}))
    with ExitStack() as stack:
        command = [COMMAND, "serve", "coordinator.yaml", "--json"]
        coordinator = stack.enter_context(subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True))
        stack.callback(coordinator.kill)
        url = json.loads(coordinator.stdout.readline())["url"]
        for name in SITE_NAMES:
            site = {"identity": str(FIXTURES / f"{name}.key"), "roster": config["roster"], "task": task}
            site |= {"state": f"{name}.db", "output": name, "policy": policy}
            (directory / f"{name}.yaml").write_text(json.dumps({"site": site}))
            process = fork_command(["join", url, "--settings", f"{name}.yaml"], directory, f"{name}.txt")
            stack.callback(process.join)
            stack.callback(process.kill)
        output, _ = coordinator.communicate(timeout=120)
        assert coordinator.returncode == 0
    return json.loads(output.splitlines()[-1])


def test_roster_add_reads_public_key_lines(tmp_path):
    paths = [FIXTURES / f"{name}.pub" for name in SITE_NAMES]
    subprocess.run([COMMAND, "roster", "add", *paths], cwd=tmp_path, check=True)
    roster = load_roster(tmp_path / "roster.yaml")
    for name in SITE_NAMES:
        assert roster.public_key(name) == load_identity(FIXTURES / f"{name}.key").public_key


@pytest.mark.parametrize("state", ["unfinished", "finished"])
def test_upload_marker_rejects_only_repeated_values(state):
    entries = read_json("upload_markers.json")[state]
    error = asyncio.run(contribute_to_sum(create_store(entries), VALUES))
    assert isinstance(error, secagg.InputError)
    assert "again" in str(error)
    assert asyncio.run(contribute_to_sum(create_store(entries), VALUES, again=True)) == list(SITE_NAMES)
    assert asyncio.run(contribute_to_sum(create_store(entries), VALUES + 1)) == list(SITE_NAMES)


@pytest.mark.parametrize("phase", ["advertise", "share", "upload", "confirm", "unmask", "done", "failed"])
def test_saved_client_restores_phase_and_round(phase):
    snapshot = read_json("saved_clients.json")[phase]
    client = create_client("a", create_store(snapshot["store"])).restore(bytes.fromhex(snapshot["saved"]))
    assert client.phase == phase
    assert (client.round.number if client.round else None) == (None if phase == "advertise" else 7)
    if phase != "advertise":
        assert client.save().hex() == snapshot["saved"]
    if "request" in snapshot:
        with pytest.raises(secagg.ProtocolViolation, match="version 1, which is no longer supported"):
            client.receive(bytes.fromhex(snapshot["request"]), secagg.Update(VALUES))


@pytest.mark.parametrize("class_name", ["PldAccountant", "RdpAccountant", "GaussianAccountant"])
def test_accountant_state_loads_and_saves_unchanged(class_name):
    expected = read_json("accountants.json")[class_name]
    accountant = dp.Accountant.load(expected["state"])
    assert type(accountant) is getattr(dp, class_name)
    assert accountant.epsilon(1e-5) == pytest.approx(expected["epsilon"], rel=1e-3)
    assert json.loads(json.dumps(accountant.save())) == expected["state"]


def test_opacus_state_loads_and_saves_unchanged():
    from secagg.fl.adapters.opacus import Accountant

    expected = read_json("accountants.json")["opacus"]
    accountant = Accountant()
    accountant.load_state_dict(expected["state"])
    assert accountant.get_epsilon(1e-5) == pytest.approx(expected["epsilon"], rel=1e-3)
    assert json.loads(json.dumps(accountant.state_dict())) == expected["state"]


def test_record_level_ledger_keeps_its_reservations(tmp_path):
    """The ledger holds three steps of the run `first` and one step of the run `second`."""
    path = shutil.copy(FIXTURES / "record_ledger.db", tmp_path)
    expected = read_json("record_ledger.json")
    result = json.loads(subprocess.check_output([COMMAND, "ledger", path, "--json"]))
    assert {key: result[key] for key in expected} == expected

    store = dp.SqliteStore(path)
    run_record_level_step(store, 5, "first")
    account = dp.Ledger.read(store)
    assert (account.rounds, len(account.reservations)) == (5, 2)
    assert account.spent.epsilon == expected["epsilon"]
    with pytest.raises(secagg.BudgetExhausted):
        run_record_level_step(store, 6, "first")


def test_unfinished_run_resumes_among_finished_ones(tmp_path):
    """The runs `pilot` and `dense` are finished, and `main` has used one of four steps."""
    expected = read_json("ledgers.json")["record"]
    store = create_store(expected["store"])
    for round_number in 20, 21, 22:
        run_record_level_step(store, round_number, "main")
        account = dp.Ledger.read(store)
        assert (account.spent.epsilon, account.spent.delta) == (expected["epsilon"], expected["delta"])
    steps = [(entry.run_id, entry.steps_used, entry.planned_steps) for entry in account.studies]
    assert steps == [("pilot", 3, 3), ("main", 1, 4), ("dense", 2, 2), ("main", 3, 4)]
    with pytest.raises(secagg.BudgetExhausted, match="has used 4"):
        run_record_level_step(store, 23, "main")
    run_record_level_step(store, 24, "next")
    assert dp.Ledger.read(store).spent.epsilon > expected["epsilon"] + 0.5


def test_client_level_ledger_keeps_its_epsilon():
    expected = read_json("ledgers.json")["client"]
    ledger = dp.Ledger(create_store(expected["store"]), unit="client", epsilon=3, delta=1e-5)
    assert ledger.spent.epsilon == pytest.approx(expected["epsilon"], rel=1e-12)
    assert ledger.account.compute_study_costs() == {"": ledger.spent}
    assert [entry.steps_used for entry in ledger.account.studies] == [3]


def test_checkpoint_resumes_with_server_optimizer_arrays(tmp_path):
    """The checkpoint follows round 1. The model after round 2 depends on both of FedAdam's moment estimates."""
    (tmp_path / "output").mkdir()
    shutil.copy(FIXTURES / "checkpoint.safetensors", tmp_path / "output")
    assert run_training(tmp_path, 2, {"privacy": "none"})["rounds"] == 2
    entries = map(json.loads, (tmp_path / "output/audit.jsonl").read_text().splitlines())
    assert sum(entry["kind"] == "round" for entry in entries) == 1
    model = load_file(tmp_path / "output/model.safetensors")
    for name, expected in load_file(FIXTURES / "model_after_round_2.safetensors").items():
        np.testing.assert_allclose(model[name], expected, rtol=1e-4)
