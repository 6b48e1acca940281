"""FedAvg in plain torch, as the expected result of the trainer."""

import asyncio
import copy

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

import secagg
from secagg.fl import Coordinator, Site, SitePolicy, load_config

LEARNING_RATE = 0.05
ROUND_COUNT = 2


def make_config(*overrides):
    """Each round is one step on all of a site's data, so the order of the records has no effect."""
    training = f"local_training={{epochs: 1, batch_size: 1000, learning_rate: {LEARNING_RATE}}}"
    defaults = [f"aggregation.num_rounds={ROUND_COUNT}", "aggregation.max_retries=1", "simulation.dropout_rate=0"]
    return load_config(overrides=[training, *defaults, *overrides])


def make_datasets(*input_shape, sizes=(5, 9, 14, 7), class_count=3, scale=1.0):
    generator = torch.Generator().manual_seed(len(input_shape))
    return [
        TensorDataset(
            scale * torch.randn(size, *input_shape, generator=generator),
            torch.randint(class_count, (size,), generator=generator),
        )
        for size in sizes
    ]


def train_plain_fedavg(model, datasets, loss=cross_entropy, round_count=ROUND_COUNT):
    """Return a copy of `model` after `round_count` rounds. Every module keeps the mode that it has."""
    model = copy.deepcopy(model)
    record_count = sum(map(len, datasets))
    for _ in range(round_count):
        totals = {}
        for dataset in datasets:
            site_model = copy.deepcopy(model)
            inputs, targets = default_collate([dataset[index] for index in range(len(dataset))])
            loss(site_model(inputs), targets).backward()
            torch.optim.SGD(site_model.parameters(), LEARNING_RATE).step()
            for name, tensor in site_model.state_dict().items():
                exact = tensor if tensor.is_complex() else tensor.double()
                totals[name] = totals.get(name, 0) + exact * len(dataset)
        for name, tensor in model.state_dict().items():
            tensor.copy_(totals[name] / record_count)
    return model


def assert_same_state(model, expected_model, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=1e-5, atol=tolerance)


def create_parties(config, coordinator_task, site_tasks, policy=None, **options):
    """Return a coordinator and its sites, each with its own task."""
    identities = [secagg.Identity.generate(f"site-{index}") for index in range(len(site_tasks))]
    roster = secagg.Roster.of(identities)
    sites = [
        Site(identity, roster, secagg.MemoryStore(), task, policy or SitePolicy(privacy="none"), **options)
        for identity, task in zip(identities, site_tasks, strict=True)
    ]
    return Coordinator(config, roster, coordinator_task), sites


def run_parties(coordinator, sites, on_site_event=None):
    """Return the summary, and what each site's `join` returned or raised."""

    async def run_all():
        async with coordinator.create_hub("127.0.0.1", 0) as hub:
            joins = [asyncio.create_task(site.join(hub.url, on_event=on_site_event)) for site in sites]
            return await coordinator.run(hub), await asyncio.gather(*joins, return_exceptions=True)

    return asyncio.run(run_all())
