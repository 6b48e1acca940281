"""What a task's own optimizer or training function receives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from secagg.fl.batches import Batch
from secagg.fl.config.sections import LocalTraining
from secagg.fl.data import Data


@dataclass(frozen=True, repr=False)
class TrainingRound:
    """One round of local training at one site.

    Attributes:
        number: The training round's number, from 1.
        learning_rate: This round's learning rate, after `learning_rate_decay`.
        settings: The coordinator's `local_training` settings, such as `epochs` and `weight_decay`.
        data: The site's training data. In a simulation, this is the site's part of `train`.
        batch_count: The number of batches in all of this round's epochs.
        batches: Those batches, on the model's device. They end early when the site's time is over.
        compute_loss: Returns the task's loss on a batch.
        should_stop: For a loop that does not use `batches`: call it after each step, and stop if it returns True.
    """

    number: int
    learning_rate: float
    settings: LocalTraining
    data: Data
    batch_count: int
    batches: Iterator[Batch]
    compute_loss: Callable[[Batch], Tensor]
    should_stop: Callable[[], bool]
