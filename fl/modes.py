"""Train and eval modes, which keep what the user set on frozen layers."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def list_eval_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules that stay in eval mode during training.

    These are in eval mode now, and either belong to a frozen module or are a single layer of a module in train mode.
    Any other module in eval mode is there because a whole model is, as `from_pretrained` returns it.
    """
    if not model.training and hasattr(model, "peft_config"):
        # PEFT froze this model, so its dropout was not disabled on purpose. Running statistics stay fixed.
        layers = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
        return [layer for layer in layers if not layer.training and not _has_trainable_parameters(layer)]
    modules = []
    for child in model.children():
        if not child.training and (_is_frozen(child) or (model.training and next(child.children(), None) is None)):
            modules += [module for module in child.modules() if not module.training]
        else:
            modules += list_eval_modules(child)
    return modules


def set_training_mode(model: nn.Module) -> None:
    """Call `model.train()`, except for `list_eval_modules(model)`."""
    eval_modules = list_eval_modules(model)
    model.train()
    for module in eval_modules:
        module.training = False


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and restore the mode of each module afterwards."""
    with _preserve_modes(model):
        model.eval()
        yield


@contextmanager
def training_mode(model: nn.Module) -> Iterator[None]:
    """Call `set_training_mode`, and undo the block's changes to modes and `requires_grad` afterwards.

    A round then starts alike at every site, whichever rounds the site has trained in.
    """
    set_training_mode(model)
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with _preserve_modes(model):
            yield
    finally:
        for parameter, requires_grad in flags:
            parameter.requires_grad = requires_grad


@contextmanager
def _preserve_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    was_training = model.training
    try:
        yield
    finally:
        if model.training != was_training:
            model.train(was_training)  # a layer may override `train`
        for module, is_training in modes:
            module.training = is_training


def _is_frozen(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None and not _has_trainable_parameters(module)


def _has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
