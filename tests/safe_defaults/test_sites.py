"""A site leaks nothing outside what it agreed to, and spends no budget on a task that cannot learn."""

import asyncio
import math
import os
import re
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from secagg import InputError, PolicyViolation, RoundAborted, Update, dp
from secagg.fl import Site, Task, load_config, simulate
from secagg.fl.cli import main
from secagg.fl.keyfiles import save_identity, save_roster
from secagg.transport import Hub
from tests.support.sites import (
    CLIENT_BUDGET,
    IDENTITIES,
    RECORD_BUDGET,
    ROSTER,
    ListDataset,
    advance_to_upload,
    make_context,
    make_data,
    make_encoding,
    make_site,
    make_task,
)


def test_site_without_privacy_statement_does_not_start():
    with pytest.raises(
        InputError, match=r"(?s)privacy: \{unit: record.*privacy: none.*reconstruct this site's records"
    ):
        Site(IDENTITIES[0], ROSTER, secagg.MemoryStore(), make_task())
    assert not make_site(make_task(), "None").round_policy.has_budget


@pytest.mark.parametrize("command", [["join", "--task=secagg.fl.tasks:digits"], ["contribute", "values.npy"]])
@pytest.mark.parametrize("policy", ["", "  policy:\n    privacy:\n"])
def test_command_without_privacy_statement_exits_before_connecting(command, policy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_identity("a.key", IDENTITIES[0])
    save_roster("roster.yaml", ROSTER)
    np.save("values.npy", np.zeros(3))
    (tmp_path / "site.yaml").write_text(f"site:\n  identity: a.key\n  limits: {{give_up_seconds: 0.01}}\n{policy}")
    assert main([command[0], "ws://127.0.0.1:1", *command[1:]]) == 2
    assert "privacy: none" in capsys.readouterr().err


def test_record_level_needs_a_declared_capacity():
    with pytest.raises(InputError, match="`max_records: "):
        make_site(make_task(), {"unit": "record", "epsilon": 3})
    with pytest.raises(InputError, match="capacity="):
        dp.Records(256, np.zeros)


def measure_call_sizes(encoding, count, **options):
    sizes = []

    def compute_gradients(indices):
        sizes.append(len(indices))
        return np.ones((len(indices), 3), np.float32)  # of 51 values, so only a layout of 3 fits

    codec = encoding.codec(secagg.plan(3))
    lanes = np.zeros(codec.length, f"<u{codec.bits // 8}")
    codec.encode(Update(dp.Records(count, compute_gradients, **options)), lanes, os.urandom)
    return sizes


@pytest.mark.parametrize("pad", [True, False])
def test_every_gradient_call_has_the_same_row_count(pad):
    encoding = make_encoding("record", 3, sampling_rate=0.1)
    options = {"capacity": 1000, "micro_batch": 47, "pad": pad}
    sizes = {size for count in (1, 256, 257, 1000) for size in measure_call_sizes(encoding, count, **options)}
    assert len(sizes) == 1


def test_probability_that_a_sample_exceeds_its_padding_is_negligible_in_delta():
    encoding = make_encoding("record", 3, noise_multiplier=1.0, sampling_rate=0.1)
    padded_size = sum(measure_call_sizes(encoding, 1, capacity=1000))
    cost = (1 + math.exp(encoding.cost.epsilon)) * encoding.steps * stats.binom.sf(padded_size, 1000, 0.1)
    assert cost <= encoding.delta * 2**-22


def test_gradient_calls_under_a_wrong_layout_do_not_count_the_records():
    encoding = make_encoding("record", 1)
    assert measure_call_sizes(encoding, 18, capacity=25) == measure_call_sizes(encoding, 19, capacity=25)


@pytest.mark.parametrize("budget", [RECORD_BUDGET | {"step_seconds": 4}, CLIENT_BUDGET], ids=["record", "client"])
def test_wrong_layout_is_refused_before_any_record_is_read(budget):
    data = ListDataset(make_data(40))
    site = make_site(make_task(data), budget)
    context = make_context(site.task.model)
    client, _ = advance_to_upload(site, make_encoding(budget["unit"], value_count=1), context)
    data.read_count = 0
    with pytest.raises(PolicyViolation, match=r"layout.*51 values"):
        site.compute_update(client, context)
    assert data.read_count == dp.Ledger.read(site.store).rounds == 0


def test_client_level_budget_needs_step_seconds():
    with pytest.raises(InputError, match=r"`step_seconds: \d+`"):
        make_site(make_task(), {"unit": "client", "epsilon": 3})


def test_round_abandoned_before_the_upload_reads_no_record():
    class AbandoningServer(secagg.Server):
        waiting = ("a",)

        def advance(self):
            has_computed.wait(60)
            raise RoundAborted(self.phase, 0, 1)

    def compute_and_signal(client, context):
        try:
            return compute_update(client, context)
        finally:
            has_computed.set()

    async def abandon_round():
        async with Hub(ROSTER) as hub:
            site_task = asyncio.create_task(site.join(hub.url))
            await hub.wait_for(1, 60)
            context = make_context(site.task.model)
            with suppress(RoundAborted):
                await hub.run_round(AbandoningServer(ROSTER, make_encoding("client"), 1, context=context), context)
            site_task.cancel()
            await asyncio.wait([site_task])

    data = ListDataset(make_data(40))
    site = make_site(make_task(data), CLIENT_BUDGET)
    has_computed = threading.Event()
    compute_update = site.compute_update
    site.compute_update = compute_and_signal
    data.read_count = 0
    asyncio.run(abandon_round())
    assert has_computed.is_set()
    assert data.read_count == 0


def compute_cox_loss(risks, targets):
    """The negative partial log-likelihood. A target is a time and an event flag."""
    order = targets[:, 0].argsort(descending=True)
    risks = risks[order, 0]
    events = targets[order, 1]
    return -((risks - (risks.exp().cumsum(0) + 1e-7).log()) * events).sum() / events.sum()


def make_survival_task():
    generator = torch.Generator().manual_seed(0)
    targets = torch.stack([torch.rand(50, generator=generator), (torch.arange(50) % 7 == 3).float()], 1)
    data = TensorDataset(torch.randn(50, 5, generator=generator), targets)
    return Task(nn.Linear(5, 1), data, loss=compute_cox_loss)


def make_nan_task(nan_count=40):
    data = make_data(40)
    data.tensors[0][:nan_count, 2] = math.nan
    return make_task(data)


@pytest.mark.parametrize(
    ("create_task", "budget", "cause"),
    [
        (make_survival_task, RECORD_BUDGET, "the loss couples records"),
        (make_nan_task, RECORD_BUDGET, "every record is NaN"),
        (lambda: make_nan_task(1), CLIENT_BUDGET, "NaN or infinite for the records"),
        (lambda: make_task(loss=lambda outputs, _: outputs.sign().sum()), RECORD_BUDGET, "zeros"),
        (lambda: make_task(loss=lambda outputs, _: outputs.sign().sum()), CLIENT_BUDGET, "every batch is zero"),
    ],
)
def test_task_that_could_only_yield_noise_is_refused_at_start_up(create_task, budget, cause):
    store = secagg.MemoryStore()
    with pytest.raises(InputError, match=cause):
        make_site(create_task(), budget, store)
    assert not store.values


def test_client_level_start_up_error_names_only_records_with_nan():
    task = make_task()
    task.train.tensors[0][17, 2] = math.nan
    with pytest.raises(InputError, match=r"for the records \[17\],"):
        make_site(task, CLIENT_BUDGET)


@pytest.mark.parametrize("budget", [RECORD_BUDGET, RECORD_BUDGET | {"step_seconds": 4}], ids=["derived", "given"])
def test_record_level_start_up_warns_about_nan_losses(budget, caplog):
    data = make_data(40)
    data.tensors[0][[0, 17], 2] = math.nan
    make_site(make_task(ListDataset([OSError("corrupt"), *data])), budget)
    assert "1 of 41 records count as zero in every step: the first raised OSError, at index 0" in caplog.text
    assert re.search("2 of 41 records have a NaN or infinite loss.*the first has index 1$", caplog.text, re.MULTILINE)


def test_simulation_refuses_a_loss_that_couples_records():
    privacy = "security.differential_privacy={enabled: true, unit: record, target_epsilon: 3, sampling_rate: 0.5}"
    with pytest.raises(InputError, match="the loss couples records"):
        simulate(load_config(overrides=[privacy, "aggregation.num_rounds=1"]), make_survival_task())


def test_records_that_count_as_zero_are_logged(caplog):
    rows = np.float32([[1, 0, 0], [math.nan, 0, 0], [0, math.inf, 0], [0, 0, 1]])
    codec = make_encoding("record", 3).codec(secagg.plan(3))
    codec.encode(Update(dp.Records(4, rows.__getitem__, capacity=9)), np.zeros(3, f"<u{codec.bits // 8}"), os.urandom)
    assert "2 of 4 sampled records counted as zero" in caplog.text
