"""Group-level DP: each group's mean gradient is clipped once, however many records the group has."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import secagg
from secagg import InputError, PolicyViolation, dp
from secagg.fl import Coordinator, Site, SitePolicy, Task, load_config, simulate
from secagg.fl.clipping import gradient_pass
from secagg.fl.clipping.groups import GroupSelection, GroupTable
from tests.fl.clipping.test_gradients import TASKS
from tests.support.clipping import assert_sum_matches, compute_codec_sum, compute_reference_gradients
from tests.support.clocks import SkippingClock
from tests.support.sites import (
    IDENTITIES,
    ROSTER,
    advance_to_upload,
    make_context,
    make_data,
    make_encoding,
    make_site,
    make_task,
)

DP = "security.differential_privacy"
GROUP_BUDGET = {"unit": "group", "epsilon": 80, "max_groups": 20}


@pytest.mark.parametrize("name", ["time first", "sparse embedding", "weight outside its layer", "GRU"])
@pytest.mark.parametrize("max_call_records", [256, 2], ids=["one call", "group exceeds a call"])
def test_sum_of_clipped_group_means_matches_reference(name, max_call_records, monkeypatch):
    monkeypatch.setattr(gradient_pass, "MAX_CPU_ROWS", max_call_records)
    torch.manual_seed(0)
    groups = np.array(["b", "a", "b", "c", "b", "a"])
    task = replace(TASKS[name](), groups=groups)
    gradients = compute_reference_gradients(task)
    assert_sum_matches(task, np.array([gradients[groups == key].mean(0) for key in "abc"]), max_group_size=5)


def test_large_group_is_cut_to_distinct_records_that_vary_by_step_only():
    table = GroupTable.from_ids(np.array([0] * 7 + [1]), np.arange(8))
    seen = set()
    for _ in range(200):
        selection = GroupSelection(table, 3)
        indices, weights = selection.select_records(np.array([0, 1, 0]))
        assert len(set(indices[0])) == 3 and indices[0].tolist() == indices[2].tolist()
        assert weights[:2].tolist() == [[1 / 3] * 3, [1, 0, 0]] and set(indices[1]) == {7}
        seen |= set(indices[0])
    assert seen == set(range(7))


@pytest.mark.parametrize("record_count", [1, 50])
@pytest.mark.parametrize("max_group_size", [4, 50])
def test_patient_moves_lora_sum_by_at_most_radius(record_count, max_group_size):
    peft, transformers = (pytest.importorskip(name) for name in ("peft", "transformers"))
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=9, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.DistilBertForSequenceClassification(config), lora)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # both sums must compute the other patients alike
    mask = torch.tensor([1, 1, 1, 0])
    rows = [{"input_ids": ids, "attention_mask": mask, "labels": 1} for ids in torch.randint(9, (3 + record_count, 4))]
    groups = np.arange(len(rows)).clip(max=3)
    (codec, without), (_, with_patient) = (
        compute_codec_sum(Task(model, Subset(rows, range(count)), groups=groups[:count]), 0.01, max_group_size)
        for count in (3, len(rows))
    )
    assert 0.98 * codec.radius < np.linalg.norm(with_patient - without) <= codec.radius


@pytest.mark.parametrize(
    ("groups", "budget", "message"),
    [
        (None, GROUP_BUDGET, "needs an identifier for each training record"),
        ([1, 2], GROUP_BUDGET, r"shape \[2\], but `train` has 40"),
        ([1.0] * 39 + [float("nan")], GROUP_BUDGET, "1 records have None or NaN"),
        ([*range(21), *[0] * 19], GROUP_BUDGET, r"21 groups, but policy\.privacy\.max_groups is 20"),
        ([0] * 40, {"unit": "group", "epsilon": 1, "max_records": 40}, "`max_groups: 10000`"),
    ],
)
def test_site_rejects_invalid_groups(groups, budget, message):
    with pytest.raises(InputError, match=message):
        make_site(make_task(groups=groups), budget)


def test_group_budget_refuses_record_level_round():
    site = make_site(make_task(groups=np.arange(40) // 2), GROUP_BUDGET)
    with pytest.raises(PolicyViolation):
        advance_to_upload(site, make_encoding("record"), make_context(site.task.model))


def test_deployed_sites_train_and_charge_their_group_ledgers():
    privacy = "{enabled: true, unit: group, target_epsilon: 70, max_groups: 20, max_group_size: 2, epochs: 10}"
    config = load_config(overrides=[f"{DP}={privacy}", "local_training={batch_size: 16, learning_rate: 2}"])
    coordinator = Coordinator(config, ROSTER, make_task(test=make_data(100)))
    policy = SitePolicy(privacy=GROUP_BUDGET)
    sites = [
        Site(
            identity, ROSTER, secagg.MemoryStore(), make_task(groups=np.arange(40) % 17), policy, clock=SkippingClock()
        )
        for identity in IDENTITIES
    ]

    async def run_training():
        async with coordinator.create_hub("127.0.0.1", 0) as hub:
            return (await asyncio.gather(coordinator.run(hub), *(site.join(hub.url) for site in sites)))[0]

    summary = asyncio.run(run_training())
    assert summary.rounds == 13 and summary.accuracy > 0.6
    spent = dp.Ledger.read(sites[0].store).spent
    assert spent.unit == "group" and spent.epsilon == pytest.approx(70, rel=1e-3)


def test_simulation_without_groups_is_rejected():
    privacy = "{enabled: true, unit: group, noise_multiplier: 1, sampling_rate: 0.5, max_group_size: 2}"
    with pytest.raises(InputError, match="needs an identifier"):
        simulate(load_config(overrides=[f"{DP}={privacy}"]), make_task(make_data(100)))
