"""Metrics whose states add up over records, so that a secure sum can pool them over the sites."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from secagg.errors import InputError
from secagg.fl.batches import Batch
from secagg.validation import validate_int

__all__ = ["AUROC", "Dice", "Mean", "Metric"]

IGNORED_TARGET = -100  # the default `ignore_index` of torch's losses
# AUROC's bins are uniform in asinh(logit / _LOGIT_SCALE): fine near 0, and of equal relative width elsewhere.
_LOGIT_SCALE = 0.01
_MAX_LOGIT = 1000.0


class Metric(ABC):
    """A figure that is a function of sums over records. Subclass it for your own."""

    @abstractmethod
    def create_states(self) -> dict[str, Tensor]:
        """Create the states of an empty data set.

        Returns:
            Zeros by name, with the shape of each state. Counts have an integer dtype.
        """

    @abstractmethod
    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        """Compute the states of one batch.

        Args:
            outputs: The model's outputs, or their `logits` if they have that field.
            targets: The batch's targets.

        Returns:
            Each state, summed over the batch's records.
        """

    @abstractmethod
    def compute_value(self, states: Mapping[str, Tensor]) -> float | Tensor | Mapping[str, float | Tensor]:
        """Compute the figure.

        Args:
            states: The states, summed over all batches and sites.

        Returns:
            One figure, or several. A figure that is NaN is not reported.
        """


@dataclass(frozen=True)
class Mean(Metric):
    """The mean of a function's values.

    Attributes:
        function: From a batch's outputs and targets to a tensor with a value for each record, or for each element.
    """

    function: Callable[[Batch, Batch], Tensor]

    def create_states(self) -> dict[str, Tensor]:
        return {"total": torch.tensor(0.0), "count": torch.tensor(0)}

    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        """Sum the function's values over one batch.

        Args:
            outputs: The model's outputs, or their `logits` if they have that field.
            targets: The batch's targets.

        Returns:
            The total and the count of the values.

        Raises:
            InputError: `function` returned one value for the whole batch.
        """
        values = self.function(outputs, targets)
        if not values.ndim:
            raise InputError("the function of Mean must return a value for each record, not one for the batch")
        return {"total": values.cpu().double().sum(), "count": torch.tensor(values.numel())}

    def compute_value(self, states: Mapping[str, Tensor]) -> Tensor:
        return states["total"] / states["count"]


@dataclass(frozen=True)
class AUROC(Metric):
    """The area under the ROC curve, from histograms of the logits.

    Attributes:
        class_count: With 2, the outputs are one or two logits for each target. With more, the result is the mean
            over the classes that occur, each against the rest.
        bin_count: The number of bins in each histogram.
    """

    class_count: int = 2
    bin_count: int = 16384

    def __post_init__(self) -> None:
        validate_int(self.class_count, "class_count", 2)
        validate_int(self.bin_count, "bin_count", 2)

    def create_states(self) -> dict[str, Tensor]:
        curve_count = len(_list_scored_classes(self.class_count))
        return {"histograms": torch.zeros(curve_count, 2, self.bin_count, dtype=torch.int64)}

    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        logits, classes = _flatten_predictions(outputs, targets, self.class_count)
        histograms = []
        for index in _list_scored_classes(self.class_count):
            other_logits = torch.cat([logits[:, :index], logits[:, index + 1 :]], dim=1)
            log_odds = logits[:, index] - other_logits.logsumexp(dim=1)
            position = (log_odds / _LOGIT_SCALE).asinh() / math.asinh(_MAX_LOGIT / _LOGIT_SCALE)
            bins = ((position + 1) / 2 * self.bin_count).clamp(0, self.bin_count - 1).long()
            histograms.append(torch.bincount(bins + self.bin_count * (classes == index), minlength=2 * self.bin_count))
        return {"histograms": torch.stack(histograms).view(-1, 2, self.bin_count)}

    def compute_value(self, states: Mapping[str, Tensor]) -> Tensor:
        negatives, positives = states["histograms"].double().unbind(dim=1)
        ordered_pairs = (positives * (negatives.cumsum(dim=1) - negatives / 2)).sum(dim=1)  # a tie counts half
        return (ordered_pairs / (positives.sum(dim=1) * negatives.sum(dim=1))).nanmean()


@dataclass(frozen=True)
class Dice(Metric):
    """The Dice coefficient of all pixels together, averaged over the classes that occur, without class 0.

    Attributes:
        class_count: The number of classes, with the background. With 2, one logit for each pixel is enough.
    """

    class_count: int = 2

    def __post_init__(self) -> None:
        validate_int(self.class_count, "class_count", 2)

    def create_states(self) -> dict[str, Tensor]:
        return {name: torch.zeros(self.class_count, dtype=torch.int64) for name in ("overlap", "size")}

    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        logits, classes = _flatten_predictions(outputs, targets, self.class_count)
        predictions = logits.argmax(dim=1)
        return {
            "overlap": torch.bincount(classes[predictions == classes], minlength=self.class_count),
            "size": torch.bincount(torch.cat([predictions, classes]), minlength=self.class_count),
        }

    def compute_value(self, states: Mapping[str, Tensor]) -> Tensor:
        return (2 * states["overlap"].double() / states["size"])[1:].nanmean()


def _list_scored_classes(class_count: int) -> range:
    return range(1, 2) if class_count == 2 else range(class_count)


def _flatten_predictions(logits: Tensor, targets: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return a row of `class_count` logits and a class for each target that is not ignored."""
    if class_count == 2 and logits.numel() == targets.numel():
        rows = torch.stack([torch.zeros_like(logits), logits], dim=-1)
    elif logits.shape == (*targets.shape, class_count) and logits.ndim == 3:  # [batch, token, class]
        rows = logits
    elif logits.numel() == class_count * targets.numel() and logits.shape[1] == class_count:
        rows = logits.movedim(1, -1)
    else:
        raise InputError(
            f"outputs of shape {list(logits.shape)} are not [batch, {class_count}, ...] logits "
            f"for targets of shape {list(targets.shape)}"
        )
    is_kept = targets.flatten().long() != IGNORED_TARGET
    rows = rows.reshape(-1, class_count)[is_kept].float()
    classes = targets.flatten()[is_kept]
    if (classes != classes.long().clamp(0, class_count - 1)).any():
        raise InputError(f"the targets must be integers from 0 to {class_count - 1}")
    if rows.isnan().any():
        raise FloatingPointError("the outputs hold NaN")
    return rows.clamp(-1e30, 1e30), classes.long()
