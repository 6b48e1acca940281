"""Gradient inversion: search for inputs whose gradient has the direction of an observed one (Geiping et al., 2020)."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from secagg.fl.model_state import ModelState
from secagg.fl.task import Task

_INITIAL_STEP_SIZE = 0.1  # as a fraction of the range of the inputs
_TOTAL_VARIATION_WEIGHT = 0.5


def compute_gradient(task: Task, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the flattened gradient of the batch's loss. It is differentiable if `inputs.requires_grad`."""
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
        loss = task.loss(task.model(inputs), targets)
    parameters = list(ModelState.from_module(task.model).trainable.values())
    gradients = torch.autograd.grad(loss, parameters, create_graph=inputs.requires_grad, materialize_grads=True)
    return torch.cat([gradient.reshape(-1) for gradient in gradients])


def invert_gradient(
    task: Task, observed: Tensor, targets: Tensor, initial: Tensor, bounds: tuple[float, float], steps: int
) -> Tensor:
    """Return an input within `bounds` for each target, starting from `initial`. The norm of `observed` is ignored."""
    min_input, max_input = bounds
    input_range = max_input - min_input
    candidate = initial.clone().requires_grad_()
    direction = nn.functional.normalize(observed.double(), dim=0, eps=1e-300).to(candidate)
    optimizer = torch.optim.Adam([candidate], _INITIAL_STEP_SIZE * input_range)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def compute_cosine_distance(inputs: Tensor) -> Tensor:
        return 1 - nn.functional.normalize(compute_gradient(task, inputs, targets), dim=0, eps=1e-20) @ direction

    for _ in range(steps):
        distance = compute_cosine_distance(candidate)
        # The weight of the prior decays with the distance, so that an exact match is not blurred.
        prior_weight = _TOTAL_VARIATION_WEIGHT * distance.detach().sqrt().nan_to_num()
        objective = distance + prior_weight * _compute_total_variation(candidate) / input_range
        candidate.grad = torch.autograd.grad(objective, candidate)[0].nan_to_num().sign()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            candidate.clamp_(min_input, max_input)
    solutions = [
        inputs.view_as(initial).clamp(min_input, max_input)
        for inputs in _solve_dense_layers(task.model, direction, initial)
    ]
    return min([candidate.detach(), *solutions], key=lambda inputs: float(compute_cosine_distance(inputs)))


def _solve_dense_layers(model: nn.Module, observed: Tensor, initial: Tensor) -> Iterator[Tensor]:
    """Yield closed-form solutions: for one example, a dense layer's weight gradient is bias gradient ⊗ input."""
    parameters = list(ModelState.from_module(model).trainable.values())
    gradients = torch.split(observed, [parameter.numel() for parameter in parameters])
    gradient_by_parameter = dict(zip(parameters, gradients, strict=True))
    declared_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    declared_gradients = [gradient_by_parameter[parameter].view_as(parameter) for parameter in declared_parameters]
    for weight, bias in pairwise(declared_gradients):
        if len(initial) == 1 and weight.shape == (*bias.shape, initial.numel()) and bias.ndim == 1 and bias.any():
            yield bias @ weight / (bias @ bias)


def _compute_total_variation(batch: Tensor) -> Tensor | float:
    """Return the total variation of images, and 0 for inputs without rows and columns."""
    if batch.ndim < 3 or min(batch.shape[-2:]) < 2:
        return 0.0
    return batch.diff(dim=-1).abs().mean() + batch.diff(dim=-2).abs().mean()
