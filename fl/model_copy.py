"""Copies of a task's model, as simulated sites train them."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from secagg.errors import InputError
from secagg.fl.task import TaskError


def copy_model[Model: nn.Module](model: Model) -> Model:
    """Return a deep copy of `model`, or raise `InputError`."""
    # `weight_norm` and pruning keep a computed tensor as an attribute, which `deepcopy` rejects.
    attributes = [value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False))]
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(f"the task's model must support copy.deepcopy, which raised: {error!s:.300}") from error


@contextmanager
def reject_gradients(model: nn.Module) -> Iterator[None]:
    """Make a backward pass through `model` raise `TaskError`. Its gradients would be lost to the copy in training."""
    with ExitStack() as stack:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_hook(partial(_raise_gradient_error, name)))  # type: ignore[no-untyped-call]
        yield


def _raise_gradient_error(name: str, gradient: Tensor) -> None:
    raise TaskError(
        f"the loss depends on {name!r} of the task's original model, but each simulated site trains a copy: "
        "compute it in `batch_loss`, from the model that this function receives"
    )
