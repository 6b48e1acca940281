"""A layer that asks for the mean and standard deviation of its inputs, over all sites, before training."""

from contextlib import suppress

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import Batch
from secagg.fl.step import run_batch
from secagg.fl.task import Task

_MIN_SCALED_VARIANCE = 1e-14  # anything less is rounding: the feature is constant


class Normalize(nn.Module):
    """Standardizes its input. A run fills `mean` and `std` from one secure round before its first training round.

    Until then they are those of a uniform distribution on the range. They are saved with the model, so a run that
    resumes or has `initial_weights` keeps them.

    Args:
        minimum: The public lower bound of each feature. It is broadcast against a record, so an image's channels have
            the shape [channels, 1, 1]. Values outside the range are clamped in the statistics only.
        maximum: The public upper bound of each feature.

    Attributes:
        mean: Each feature's mean.
        std: Each feature's standard deviation; for a constant feature, half of its range.
        is_fitted: 1 once a run has set both, and otherwise 0.

    Raises:
        InputError: A bound is not finite, or a minimum is not below its maximum.
    """

    has_pooled_statistics = True  # so that the buffers are sent and checkpointed with the weights
    mean: Tensor
    std: Tensor
    is_fitted: Tensor

    def __init__(self, minimum: ArrayLike | Tensor, maximum: ArrayLike | Tensor) -> None:
        super().__init__()
        lower, upper = (torch.as_tensor(bound, dtype=torch.float64, device="cpu") for bound in (minimum, maximum))
        self._center = (upper + lower) / 2
        self._half_width = (upper - lower) / 2
        if not (self._half_width.isfinite().all() and (self._half_width > 0).all()):
            raise InputError("Normalize needs finite bounds, with each minimum below its maximum")
        self.register_buffer("mean", self._center.to(torch.get_default_dtype(), copy=True))
        self.register_buffer("std", (self._half_width / 3**0.5).to(torch.get_default_dtype()))
        self.register_buffer("is_fitted", torch.tensor(0))

    def forward(self, inputs: Tensor) -> Tensor:
        """Standardize a batch.

        Args:
            inputs: The records.

        Returns:
            (`inputs` - `mean`) / `std`.
        """
        return (inputs - self.mean) / self.std


class _ForwardStopped(Exception):
    """The layer's input is known, so the rest of the model need not run."""


def find_normalization(model: nn.Module) -> Normalize | None:
    """Return the model's `Normalize` layer, if any. Raise `InputError` if there are several."""
    layers = [module for module in model.modules() if isinstance(module, Normalize)]
    if len(layers) > 1:
        raise InputError(f"the model has {len(layers)} Normalize layers; expected one, with a range for each feature")
    return layers[0] if layers else None


def count_normalization_terms(layer: Normalize) -> int:
    return 1 + 2 * layer.mean.numel()


def compute_normalization_terms(task: Task, layer: Normalize, batch: Batch) -> Array:
    """Return a row for each record: 1, then each feature's mean of u and of 2u² - 1, for u scaled to [-1, 1].

    A record with NaN has a row of zeros.
    """
    inputs: list[Tensor] = []

    def capture_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.append(arguments[0])
        raise _ForwardStopped

    with layer.register_forward_pre_hook(capture_input), suppress(_ForwardStopped):
        run_batch(task, batch)
    if not inputs:
        raise InputError("the model's forward pass does not call its Normalize layer")
    scaled = ((inputs[0].cpu().double() - layer._center) / layer._half_width).clamp(-1, 1)
    shape = (len(scaled), *[1] * (scaled.ndim - 1 - layer.mean.ndim), *layer.mean.shape)
    repeat_count = scaled[0].numel() // layer.mean.numel()
    means = [term.sum_to_size(shape).reshape(len(scaled), -1) / repeat_count for term in (scaled, 2 * scaled**2 - 1)]
    terms = torch.cat([scaled.new_ones(len(scaled), 1), *means], dim=1)
    return terms.where(terms.isfinite().all(dim=1, keepdim=True), 0).numpy()


def apply_normalization_sums(layer: Normalize, sums: Array, noise_deviation: float) -> None:
    """Set the layer's buffers from the pooled terms, whose noise has the standard deviation `noise_deviation`."""
    count = max(float(sums[0]), 1.0)
    means, square_terms = (sums[1:] / count).clip(-1, 1).reshape(2, *layer.mean.shape)
    # A variance that the noise has lowered to nearly 0 would magnify its feature without limit.
    variances = np.clip((square_terms + 1) / 2 - means**2, min(noise_deviation / count, 1), 1)
    variances = np.where(variances > _MIN_SCALED_VARIANCE, variances, 1)
    layer.mean.copy_(layer._center + layer._half_width * torch.as_tensor(means))
    layer.std.copy_(layer._half_width * torch.as_tensor(variances).sqrt())
    layer.is_fitted.fill_(1)
