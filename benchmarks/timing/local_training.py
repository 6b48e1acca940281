"""A site's local training against the same loop in plain torch. On the CPU, the figures are CPU time."""

import argparse
import copy
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import print_table
from secagg.fl import Task
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.rounds.train import RoundConfig

BATCH_SIZE = 32
LEARNING_RATE = 0.01


def iterate_workloads(is_gpu: bool) -> Iterator[tuple[str, nn.Module, TensorDataset, int]]:
    """Yield each model with its data and its number of repeats."""
    from torchvision.models import resnet18

    small_model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    yield "MLP, 9,610 parameters", small_model, TensorDataset(torch.randn(3200, 64), torch.randint(10, (3200,))), 30
    count, size = (640, 224) if is_gpu else (96, 32)
    images = TensorDataset(torch.randn(count, 3, size, size), torch.randint(10, (count,)))
    yield f"ResNet-18, {size} × {size} images", resnet18(num_classes=10), images, 5


def train_plain(model: nn.Module, create_batches: Callable[[], Iterator[list[Tensor]]], device: str) -> None:
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for inputs, targets in create_batches():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()


def compare_loops(model: nn.Module, data: TensorDataset, repeat_count: int, device: str) -> Iterator[tuple]:
    """Yield the minimum milliseconds of an epoch in plain torch and through a task, for each form of the data."""
    settings = LocalTraining(epochs=1, batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE)
    round_config = RoundConfig(round=1, training=settings)
    loader = DataLoader(data, BATCH_SIZE, shuffle=True)
    initial_state = copy.deepcopy(model.to(device).state_dict())

    def index_batches() -> Iterator[list[Tensor]]:
        return ([tensor[part] for tensor in data.tensors] for part in torch.randperm(len(data)).split(BATCH_SIZE))

    def read_clock() -> float:
        if device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    def time_call(function: Callable[..., object], *arguments: object) -> float:
        model.load_state_dict(initial_state)
        start_time = read_clock()
        function(*arguments)
        return 1000 * (read_clock() - start_time)

    for form, task_data, create_batches in (("tensors", data, index_batches), ("DataLoader", loader, loader.__iter__)):
        durations = [  # alternating, so that the machine's load affects both alike
            (
                time_call(train_plain, model, create_batches, device),
                time_call(train_epochs, Task(model), task_data, round_config, lambda step_count: False),
            )
            for _ in range(repeat_count)
        ]
        plain_duration, task_duration = map(min, zip(*durations, strict=True))
        yield form, plain_duration, task_duration, task_duration / plain_duration


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    selected_device = parser.parse_args().device
    rows = (
        (name, *row)
        for name, *workload in iterate_workloads(selected_device != "cpu")
        for row in compare_loops(*workload, selected_device)
    )
    print_table(("model", "data", "plain ms", "secagg ms", "ratio"), rows)
