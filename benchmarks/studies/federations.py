"""Helpers shared by the federation studies: the dataset, the network, and a run through the real protocol."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg.fl import Config, Federation, Summary, Task
from secagg.fl.simulation import SimulatedSite
from secagg.fl.tasks import fashion_mnist


@cache
def load_downsampled_fashion(data_directory: str, image_size: int) -> tuple[TensorDataset, TensorDataset]:
    """Return the training and test sets, average-pooled to `image_size` × `image_size` pixels and flattened."""
    task = fashion_mnist(data_directory, "linear")
    train, test = (
        TensorDataset(nn.functional.adaptive_avg_pool2d(images, image_size).flatten(1), labels)
        for images, labels in (task.train.tensors, task.test.tensors)
    )
    return train, test


def create_mlp_task(train: TensorDataset, test: TensorDataset, hidden_size: int, seed: int) -> Task:
    torch.manual_seed(seed)
    pixel_count = train.tensors[0].shape[1]
    return Task(nn.Sequential(nn.Linear(pixel_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 10)), train, test)


def run_federation(
    task: Task,
    site_type: type[SimulatedSite] = SimulatedSite,
    on_event: Callable[[object], object] = lambda event: None,
    **sections: dict[str, Any],
) -> Summary:
    """Train `task.model` with the config `sections`. `simulation.dropout_rate` defaults to 0."""
    sections["simulation"] = {"dropout_rate": 0} | sections.get("simulation", {})
    return asyncio.run(Federation(Config.model_validate(sections), task, on_event, site_type).run())


def get_site_index(site: SimulatedSite) -> int:
    return site.roster.names.index(site.identity.name)


def format_mean_and_range(values: Sequence[float], format_spec: str = ".1f") -> str:
    """Format `values`, one per seed, as "mean (min to max)"."""
    return f"{np.mean(values):{format_spec}} ({min(values):{format_spec}} to {max(values):{format_spec}})"
