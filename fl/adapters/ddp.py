"""PyTorch's DistributedDataParallel for ranks that may see only the mean of each other's gradients."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.graph import queue_callback
from torch.nn.parallel import DistributedDataParallel

from secagg import FixedPoint, Identity, InputError, Layout, Roster, Store, Update
from secagg.fl.adapters.gloo import GlooAggregator
from secagg.fl.adapters.gloo_channel import RankLost, StepAborted
from secagg.fl.adapters.torch_internals import create_single_rank_group, get_ignored_names

__all__ = ["DDPOptions", "RankLost", "SecureDDP", "StepAborted"]

_USAGE_FLAGS_KEY = ".used"  # no parameter name starts with a dot


class DDPOptions(TypedDict, total=False):
    """The options of `DistributedDataParallel` that `SecureDDP` accepts.

    Attributes:
        device_ids: The one device that holds the module, or None for a CPU or multi-device module.
        output_device: The device of the module's output.
        dim: The batch dimension of the inputs.
        bucket_cap_mb: The size of a gradient bucket in MiB. A secure round always covers all buckets.
        find_unused_parameters: Whether a forward pass may leave parameters unused.
        gradient_as_bucket_view: Whether gradients are views of DDP's buckets, which saves memory.
    """

    device_ids: Sequence[int | torch.device] | None
    output_device: int | torch.device | None
    dim: int
    bucket_cap_mb: float | None
    find_unused_parameters: bool
    gradient_as_bucket_view: bool


class SecureDDP(DistributedDataParallel):
    """A replacement for `DistributedDataParallel` that ends each backward pass with one secure round.

    If the round fails, `backward()` sets every gradient to None and raises `InputError`, `StepAborted`,
    `ProtocolViolation` or `RankLost`.

    Args:
        module: The model. Its parameters must be equal on all ranks, since they are not broadcast.
        identity: This rank's identity.
        roster: The common roster, with one name for each rank.
        store: This rank's persistent store.
        bound: The maximum absolute value in any rank's gradient. It must be equal on all ranks.
        colluders: The number of colluding ranks, which may include rank 0, from which a gradient stays hidden.
            By default, a tenth of the ranks and at least 1.
        process_group: A group with a gloo backend. By default, the default group.
        **options: Passed to `DistributedDataParallel`. See `DDPOptions`.

    Attributes:
        error_bound: The maximum error of each value of a mean gradient, before the cast to its dtype.

    Raises:
        InputError: An option or a layer is unsupported, there is no gloo group, the group does not match `roster`,
            or it has fewer than `colluders + 2` ranks.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        identity: Identity,
        roster: Roster,
        store: Store,
        *,
        bound: float = 8.0,
        colluders: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        **options: Unpack[DDPOptions],
    ) -> None:
        _validate_options(options)
        _validate_layers(module)
        group = process_group or dist.group.WORLD
        if group is None:
            raise InputError('call torch.distributed.init_process_group("gloo") first')
        averager = _GradientAverager(module, bound)
        aggregator = GlooAggregator(group, identity, roster, store, averager.encoding, colluders)
        # Outside its hook, DDP sends parameters, buffers, bucket orders and maps of unused parameters.
        # With a single-rank group, none of these leaves the process.
        super().__init__(module, process_group=create_single_rank_group(), **options)
        self.broadcast_buffers = False
        self.error_bound = aggregator.error_bound
        self.register_comm_hook(lambda: averager.average_gradients(aggregator), _schedule_round)

    def join_hook(self, **kwargs: Any) -> NoReturn:
        """Reject `join()`, which would reveal the gradient of the last rank that has data.

        Args:
            **kwargs: Ignored.

        Raises:
            InputError: Always.
        """
        raise InputError("join() is not supported: as ranks run out of data, the mean would become one rank's gradient")


def _validate_options(options: DDPOptions) -> None:
    supported_names = DDPOptions.__optional_keys__
    if unsupported_names := options.keys() - supported_names:
        raise InputError(
            f"SecureDDP does not take {min(unsupported_names)}; "
            f"the supported DDP options are {', '.join(sorted(supported_names))}"
        )


def _validate_layers(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.SyncBatchNorm):
            raise InputError(f"layer {name!r} is a SyncBatchNorm, which sends each rank's statistics in plaintext")
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse:
            raise InputError(f"layer {name!r} has sparse gradients, which a round cannot encode: use sparse=False")


def _schedule_round(
    run_round: Callable[[], None],
    bucket: dist.GradBucket,  # type: ignore[name-defined]  # public, but missing from torch's type exports
) -> torch.futures.Future[torch.Tensor]:
    """DDP's communication hook: return `bucket` unchanged, and queue `run_round` after the last one.

    Buckets change between steps and differ between ranks, so the round is laid out by parameter instead.
    """
    if bucket.is_last():
        # The nested callback runs after DDP's own final callback, so an error leaves DDP ready for the next step.
        queue_callback(lambda: queue_callback(run_round))
    buffer = bucket.buffer()
    devices = [buffer.device] if buffer.is_cuda else None
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
    future.set_result(buffer)
    return future


class _GradientAverager:
    """Converts a module's gradients to the input of a round, with a flag for each that this rank has computed."""

    def __init__(self, module: torch.nn.Module, bound: float) -> None:
        ignored_names = get_ignored_names(module)  # these parameters and their gradients stay local, as in DDP
        shared_parameters = {name: value for name, value in module.named_parameters() if name not in ignored_names}
        self._shared_parameters = list(shared_parameters.values())
        self._module = module
        self._parameters = {name: value for name, value in shared_parameters.items() if value.requires_grad}
        usage_flags = np.empty(len(self._parameters), np.float32)
        self.encoding = FixedPoint(Layout.of({**self._parameters, _USAGE_FLAGS_KEY: usage_flags}), bound)
        self._context = b""  # a hash chain over the initial parameters and the outcome of each round

    @torch.no_grad()
    def average_gradients(self, aggregator: GlooAggregator) -> None:
        """Replace each gradient with its mean over the ranks, or with None if the round fails.

        Postcondition: no shared parameter keeps this rank's own gradient, and `_context` covers the round's outcome.
        """
        try:
            if not self._context:
                self._context = _hash_parameters(self._shared_parameters)
            flat_mean = aggregator.compute_mean(Update(self._collect_values(), context=self._context))
        except BaseException:
            self._module.zero_grad()  # a step on the local gradient would make this rank diverge
            # An honest abort reaches every rank. If rank 0 aborts only one rank, to shift its data and schedule,
            # the contexts differ in the next round.
            if self._context:
                self._context = hashlib.sha256(self._context + b"aborted").digest()
            raise
        # If rank 0 sends the ranks different means, to isolate one, the next round stops before any upload.
        # Hashing the parameters instead would fail honest ranks whose hardware rounds differently.
        self._context = hashlib.sha256(self._context + hashlib.sha256(flat_mean.data).digest()).digest()
        means = self.encoding.layout.unflatten(flat_mean, np.empty(0))
        for (name, parameter), is_used in zip(self._parameters.items(), means[_USAGE_FLAGS_KEY], strict=True):
            if not is_used:
                parameter.grad = None  # rank 0 may falsify the flag, and a step on the local gradient would reveal it
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(torch.from_numpy(means[name]))

    def _collect_values(self) -> dict[str, Any]:
        gradients = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in self._parameters.items()
        }
        usage_flags = [0 if parameter.grad is None else self.encoding.bound for parameter in self._parameters.values()]
        return {**gradients, _USAGE_FLAGS_KEY: np.array(usage_flags, np.float32)}


def _hash_parameters(parameters: Sequence[torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
