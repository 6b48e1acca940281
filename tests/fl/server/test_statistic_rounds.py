"""Normalization before training, and evaluation at the sites under a record-level budget."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg import InputError
from secagg.dp import Clock, Ledger
from secagg.dp.mechanisms.statistic import SCALE
from secagg.fl import Federation, Normalize, SitePolicy, Task, load_config, simulate
from secagg.fl.client.scan_steps import ScanProfile, sum_record_terms
from secagg.fl.evaluation import evaluate_task
from secagg.fl.site_check import coordinator
from secagg.testing import check_site_privacy

PRIVACY = "security.differential_privacy"


def create_task():
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1200, 2, generator=generator)
    inputs = noise * torch.tensor([10, 0.01]) + torch.tensor([50, 0.1])
    parts = [
        TensorDataset(part, labels)
        for part, labels in zip(inputs.chunk(6), (noise[:, 0] > 0).long().chunk(6), strict=True)
    ]
    torch.manual_seed(0)
    return Task(nn.Sequential(Normalize([0, 0], [100, 0.2]), nn.Linear(2, 2)), parts[:3], parts[3:])


def test_normalize_layer_gets_the_pooled_moments_of_each_channel():
    images = torch.rand(60, 2, 3, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([255, 0.5]).view(
        2, 1, 1
    )
    layer = Normalize(0, torch.tensor([255, 1]).view(2, 1, 1)).eval()
    parts = [TensorDataset(part, torch.zeros(len(part), dtype=torch.long)) for part in images.split([5, 15, 40])]
    simulate(
        load_config(None, ["aggregation.num_rounds=2"]),
        Task(nn.Sequential(layer, nn.Flatten(), nn.Linear(18, 2)), parts),
    )
    torch.testing.assert_close(layer.mean.flatten(), images.mean(dim=(0, 2, 3)))
    torch.testing.assert_close(layer.std.flatten(), images.std(dim=(0, 2, 3), correction=0))


@pytest.mark.parametrize("sampling_rate", [0.2, 1])
async def test_a_budget_equal_to_the_target_pays_for_the_whole_run(sampling_rate):
    settings = f"unit: record, target_epsilon: 8, sampling_rate: {sampling_rate}, normalization: true, evaluations: 2"
    config = load_config(None, ["aggregation.num_rounds=4", f"{PRIVACY}={{enabled: true, {settings}}}"])
    task = create_task()
    federation = Federation(config, task)
    summary = await federation.run()
    assert (summary.rounds, summary.stopped) == (4, "finished")
    assert [record.round for record in summary.history if record.site_metrics] == [2, 4]
    assert 7.6 < summary.privacy.epsilon <= 8
    for site in federation.sites.values():
        account = Ledger.read(site.store)
        assert (account.rounds, account.spent.epsilon) == (1 + 4 + 2, pytest.approx(summary.privacy.epsilon))
    assert task.model[0].mean.tolist() == pytest.approx([50, 0.1], rel=0.1)
    accuracy = np.mean([evaluate_task(task, test).accuracy for test in task.test])
    assert abs(summary.site_metrics["accuracy"] - accuracy) < 3 * summary.site_metrics["accuracy_margin"] < 0.1


def test_neighbouring_data_check_covers_both_rounds(monkeypatch):
    uploads = []
    run_round = coordinator._ScriptedCoordinator.run_round

    async def record_round(self, request):
        observation = await run_round(self, request)
        if "upload reply" in observation:
            uploads.append(request.statistic)
        return observation

    monkeypatch.setattr(coordinator._ScriptedCoordinator, "run_round", record_round)
    model = create_task().model
    inputs = torch.tensor([[40, 0.1], [70, 0.05], [1e30, torch.nan]])
    data, neighbour = (TensorDataset(inputs[:count], torch.tensor([0, 1, 1])[:count]) for count in (2, 3))
    policy = SitePolicy(privacy={"unit": "record", "epsilon": 3, "max_records": 4})
    check_site_privacy(Task(model, data, data), Task(model, neighbour, neighbour), policy, max_examples=0)
    assert {"evaluate", "normalize"} <= set(uploads)


def test_normalize_layer_needs_its_share_of_epsilon():
    config = load_config(None, [f"{PRIVACY}={{enabled: true, unit: record, noise_multiplier: 2, sampling_rate: 1}}"])
    with pytest.raises(InputError, match="normalization: true"):
        Federation(config, create_task())


def test_each_record_adds_bounded_terms_whatever_the_model_returns():
    def compute_terms(record):
        value = float(record[0])
        return np.array([1, value if value else 1 / value])

    data = TensorDataset(torch.tensor([0.25, 1e30, torch.inf, torch.nan, 0]))
    sums = sum_record_terms(Task(nn.Linear(1, 1)), data, compute_terms, 2, Clock(), ScanProfile())
    assert (sums.steps / SCALE).tolist() == [4, 2.25]
