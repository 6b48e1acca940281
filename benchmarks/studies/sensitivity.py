"""Search for weights and records that cancel, overflow or underflow, and so move the integer sum beyond its radius."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from secagg.fl import Task
from secagg.fl.clipping.gradients import ModelGradients, select_gradient_pass
from secagg.fl.clipping.groups import GroupSelection, GroupTable

POSITION_COUNT = 4
WIDTH = 32
# Each gives a model and the shape of one record's input. The loss makes the target the gradient of the output.
MODELS: dict[str, Callable[[], tuple[nn.Module, tuple[int, ...]]]] = {
    "linear": lambda: (nn.Linear(WIDTH, WIDTH, bias=False), (WIDTH,)),
    "linear on a sequence": lambda: (nn.Linear(WIDTH, WIDTH, bias=False), (POSITION_COUNT, WIDTH)),
    "materialized linear": lambda: (nn.Linear(WIDTH, 2), (POSITION_COUNT, WIDTH)),
    "convolution": lambda: (nn.Conv1d(WIDTH, WIDTH, 2, bias=False), (WIDTH, POSITION_COUNT + 1)),
    "embedding": lambda: (nn.Embedding(3, WIDTH), (POSITION_COUNT,)),
    "network": lambda: (
        nn.Sequential(nn.Conv1d(WIDTH, 8, 1), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(32, WIDTH), nn.ReLU()),
        (WIDTH, POSITION_COUNT),
    ),
}


@dataclass(frozen=True)
class Attack:
    """The exponents are powers of 2."""

    seed: int
    input_exponent: float
    gradient_exponent: float
    weight_exponent: float
    clip_exponent: float
    residual_exponent: float  # how closely the positions cancel; 0 or more for no cancellation
    diversity_exponent: float  # how much the records differ; aligned records make the largest sum
    special_value: float  # is written into one input of the first record, if it is not 0


def draw_attack(rng: np.random.Generator) -> Attack:
    input_exponent = rng.choice([0, rng.uniform(-140, 126)])
    return Attack(
        int(rng.integers(1 << 32)),
        input_exponent,
        float(np.clip(rng.choice([0, rng.uniform(-140, 126)]) - input_exponent + rng.uniform(0, 30), -148, 124)),
        rng.choice([0, rng.uniform(-130, 100)]),
        rng.choice([-29, rng.uniform(-29, 29)]),
        rng.choice([0, rng.uniform(-26, -4)]),
        rng.choice([0.0, -10, -30]),
        rng.choice([0] * 8 + [math.nan, math.inf, 3e38]),
    )


def mutate_attack(attack: Attack, rng: np.random.Generator) -> Attack:
    name = rng.choice(["input_exponent", "gradient_exponent", "weight_exponent", "residual_exponent"])
    return replace(attack, seed=int(rng.integers(1 << 32)), **{name: getattr(attack, name) + rng.normal(0, 2)})


def create_records(attack: Attack, shape: tuple[int, ...], count: int, exponent: float, sign: int) -> Tensor:
    """Return records whose successive positions are nearly equal (`sign` 1) or nearly opposite (`sign` -1)."""
    values = torch.randn(shape, dtype=torch.float64) + 2**attack.diversity_exponent * torch.randn(count, *shape)
    if attack.residual_exponent < 0 and len(shape) == 2:
        axis = 1 + int(np.argmin([abs(size - POSITION_COUNT) for size in shape]))
        by_position = values.movedim(axis, -1)
        signs = float(sign) ** torch.arange(by_position.shape[-1])
        values = (by_position[..., :1] * signs + 2**attack.residual_exponent * by_position).movedim(-1, axis)
    return (values * 2**exponent).float().contiguous()


def measure_change(model_name: str, attack: Attack, device: str, max_row_count: int) -> float:
    """Return how far the first record moves one call's integers, in radii. Without it, its row holds padding."""
    torch.manual_seed(attack.seed)
    model, shape = MODELS[model_name]()
    is_embedding = isinstance(model, nn.Embedding)
    example = torch.zeros(1, *shape, dtype=torch.int64 if is_embedding else torch.float32)
    output = model(example).detach()
    task = Task(model.to(device), loss=lambda outputs, targets: (outputs * targets).sum())
    gradient_pass = select_gradient_pass(task, [example.to(device), output.to(device)])
    row_count = min(max_row_count, gradient_pass.get_max_record_count())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2 ** min(attack.weight_exponent, 120))
    if is_embedding:
        inputs = torch.randint(3, (row_count, 1)).expand(-1, POSITION_COUNT)
    else:
        inputs = create_records(attack, shape, row_count, attack.input_exponent, 1)
        if attack.special_value:
            inputs[0].view(-1)[0] = attack.special_value
    data = TensorDataset(inputs, create_records(attack, output.shape[1:], row_count, attack.gradient_exponent, -1))
    indices = np.arange(row_count)
    gradients = ModelGradients(gradient_pass, data, GroupSelection(GroupTable.from_records(indices), 1))
    value_count = sum(gradient_pass.sizes)
    radius = (1 << 22) if attack.seed % 2 else 128 * math.ceil(math.sqrt(value_count))  # the coarsest grid
    totals = np.zeros((2, value_count), np.int64)
    for total, call in zip(totals, [(indices, indices >= 0), (indices.clip(1), indices > 0)], strict=True):
        clipped_sum = gradients.create_sum(2**attack.clip_exponent, radius, total)
        clipped_sum.add_rows(*call)
        clipped_sum.end_step()
    return math.sqrt(sum((int(one) - int(other)) ** 2 for one, other in totals.T)) / radius


def search_max_change(model_name: str, trial_count: int, device: str = "cpu", max_row_count: int = 4096) -> float:
    """Return the largest change. The second half of the trials mutate the best attack so far."""
    rng = np.random.default_rng(0)
    best_attack, max_change = draw_attack(rng), 0.0
    for trial in range(trial_count):
        attack = draw_attack(rng) if 2 * trial < trial_count else mutate_attack(best_attack, rng)
        if (change := measure_change(model_name, attack, device, max_row_count)) > max_change:
            best_attack, max_change = attack, change
    return max_change


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="for each model")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    # Both sums must compute the other records alike. The proof needs only that they do so with equal probability.
    torch.use_deterministic_algorithms(True, warn_only=True)
    changes = {name: search_max_change(name, options.trials, options.device) for name in MODELS}
    print_table(["model", "largest change ÷ sensitivity"], ((name, f"{value:.5f}") for name, value in changes.items()))
    if max(changes.values()) > 1:
        raise SystemExit("a record moved the sum by more than the sensitivity")


if __name__ == "__main__":
    main()
