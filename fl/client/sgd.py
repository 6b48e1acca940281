"""The built-in SGD. `torch.optim.SGD` imports TorchDynamo on first use, which takes as long as importing torch."""

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd


class Sgd:
    """Takes the steps of `torch.optim.SGD`, through torch's functional interface."""

    def __init__(
        self, parameters: list[nn.Parameter], learning_rate: float, momentum: float, weight_decay: float
    ) -> None:
        self._parameters = parameters
        self._learning_rate = learning_rate
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._momentum_buffers: dict[Tensor, Tensor | None] = {}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        gradients: dict[Tensor, Tensor] = {item: item.grad for item in self._parameters if item.grad is not None}
        buffers = [self._momentum_buffers.get(parameter) for parameter in gradients] if self._momentum else []
        with torch.no_grad():
            sgd(
                list(gradients),
                list(gradients.values()),
                buffers,
                has_sparse_grad=any(gradient.is_sparse for gradient in gradients.values()),
                weight_decay=self._weight_decay,
                momentum=self._momentum,
                lr=self._learning_rate,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        self._momentum_buffers.update(zip(gradients, buffers, strict=False))
