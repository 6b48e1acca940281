"""One party's copy of the global model. Its variables are sent in each round, and its constants at most once."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from secagg.errors import InputError
from secagg.fl.model_serialization import (
    copy_to_cpu,
    load_state_dict,
    parse_tensors,
    read_tensors,
    serialize_tensors,
    validate_module,
)
from secagg.fl.model_state import ModelState, get_statistic_names
from secagg.fl.tensor_layout import TensorLayout, view_bytes
from secagg.protocol.messages import Buffer

_CONSTANTS_KEY = "__constants__"  # beside the variables: the digest of the constants
_SAMPLE_SIZE = 64


@dataclass(frozen=True, repr=False)
class SerializedModel:
    """A result of `SharedModel.serialize`, as `data`."""

    data: bytes

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()


class SharedModel:
    """A module whose tensors have fixed roles. It hashes each constant once, on first use.

    Args:
        module: The model, which is modified in place.
        statistic_names: The tensors that training changes without a gradient, beside those of normalization layers.

    Attributes:
        template: The initial shape and dtype of each tensor, without values. Requests are validated against it,
            since a shape that training changed may depend on the records.

    Raises:
        InputError: A tensor of `module` cannot be sent, or `statistic_names` has an unknown name.
    """

    def __init__(self, module: nn.Module, statistic_names: Iterable[str] = ()) -> None:
        validate_module(module)
        self.module = module
        state = ModelState.from_module(module, ())
        self._trainable_names = frozenset(state.trainable)
        self.untrained_names = frozenset(state.constants)
        self._templates = {
            name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for name, tensor in (state.trainable | state.constants).items()
        }
        self._snapshot: SerializedModel | None = None
        self._layout: TensorLayout | None = None
        self._digests: dict[str, bytes] = {}
        self._local_digests: dict[str, bytes] = {}  # differs if this module holds a constant in another dtype
        # To detect changes: each constant buffer in full, and a sample of each frozen parameter.
        self._samples: dict[str, Tensor] = {}
        # A sample misses a change to a few rows, as of an embedding, which torch's count of in-place writes shows.
        self._versions: dict[str, int] = {}
        self.set_statistic_names([*statistic_names, *get_statistic_names(module) & self.untrained_names])

    @property
    def state(self) -> ModelState[Tensor]:
        """The current tensors. A layer may replace a buffer, so do not keep them across a forward pass."""
        return ModelState.from_module(self.module, self.statistic_names, self._trainable_names)

    @property
    def constant_names(self) -> tuple[str, ...]:
        """The names of the constants, sorted."""
        return tuple(sorted(self.untrained_names.difference(self.statistic_names)))

    def compute_tensor_digests(self) -> tuple[bytes, ...]:
        """Return the SHA-256 of each constant's name, dtype, shape and values, in the order of `constant_names`."""
        names = self.constant_names
        if missing_names := [name for name in names if name not in self._digests]:
            constants = self.state.constants
            self._record_constants({name: constants[name] for name in missing_names})
        return tuple(self._digests[name] for name in names)

    def compute_constants_digest(self) -> bytes:
        """Return one SHA-256 for all constants, or b"" if there are none."""
        digests = self.compute_tensor_digests()
        return hashlib.sha256(b"".join(digests)).digest() if digests else b""

    def set_statistic_names(self, names: Iterable[str]) -> None:
        """Make `names` the statistics and counters, and the other untrained tensors the constants."""
        sorted_names = tuple(sorted(set(names)))
        for name in sorted_names:
            if name not in self.untrained_names:
                cause = "is a trainable parameter of" if name in self._trainable_names else "is not a tensor of"
                raise InputError(f"the running statistic {name!r:.200} {cause} this task's model")
        self.statistic_names = sorted_names
        self.template = ModelState.from_tensors(self._templates, sorted_names, self._trainable_names)
        self._discard_records(sorted_names)

    def serialize(self) -> bytes:
        """Return the variables and the digest of the constants, as safetensors."""
        return serialize_tensors(self._list_sent_tensors())

    def get_snapshot(self) -> SerializedModel:
        """Return `serialize()` and its digest. The last result is reused if it still equals the model.

        The values are compared, since a write through `.data`, as in a task's evaluation, leaves no other trace.
        """
        tensors = self._list_sent_tensors()
        previous = self._snapshot
        data = self._get_layout(tensors).pack_tensors(tensors, previous.data if previous else b"")
        self._snapshot = previous if previous and previous.data is data else SerializedModel(data)
        return self._snapshot

    def parse(self, data: Buffer) -> dict[str, Tensor]:
        """Return the variables in `data` from `serialize`, or raise `InputError` if they do not fit this model.

        They may be views of `data`, so do not write to them.
        """
        views = self._layout.view_tensors(data) if self._layout else None
        tensors = views or parse_tensors(bytes(data))
        variables = {name: tensor for name, tensor in tensors.items() if name != _CONSTANTS_KEY}
        self._validate_tensors(variables, self.template.variables)
        digest = view_bytes(tensors.get(_CONSTANTS_KEY, torch.zeros(0))).numpy().tobytes()
        if digest != self.compute_constants_digest():
            raise InputError("the weights do not fit this task's model: they belong to other frozen weights or buffers")
        if not views:
            self._get_layout(tensors)  # for the next round
        return variables

    def load(self, data: Buffer) -> None:
        """Load the variables in `data` from `serialize`, and undo any change to a constant buffer."""
        tensors = self.parse(data)
        state = self.state
        _copy_tensors(tensors, state.variables)
        for name, constant in state.constants.items():
            if not isinstance(constant, nn.Parameter) and name in self._samples:
                constant.data = self._samples[name].clone()

    def load_file(self, path: Path) -> None:
        """Load a safetensors file of the whole state or from `serialize`, or raise `InputError`."""
        tensors = read_tensors(path)
        if _CONSTANTS_KEY in tensors:
            self.set_statistic_names(self.untrained_names.intersection(tensors))
            self.load(serialize_tensors(tensors))
        else:
            load_state_dict(self.module, tensors)
            self._discard_records(self.untrained_names)

    def assign_variables(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy each variable's value from `tensors`."""
        _copy_tensors(tensors, self.state.variables)

    def create_state_dict(self, data: bytes) -> dict[str, Tensor]:
        """Return a copy of the module's `state_dict`, with the variables of an earlier `serialize`."""
        tensors = parse_tensors(data)
        earlier_by_id = {id(tensor): tensors.get(name, tensor) for name, tensor in self.state.variables.items()}
        entries = self.module.state_dict(keep_vars=True)
        return {name: copy_to_cpu(earlier_by_id.get(id(entry), entry)) for name, entry in entries.items()}

    def serialize_constants(self, names: Iterable[str] | None = None) -> bytes:
        """Return the constants in `names`, or all of them, as safetensors."""
        constants = self.state.constants
        selected_names = constants if names is None else names
        return serialize_tensors({name: constants[name] for name in selected_names})

    def load_constants(self, data: bytes) -> list[str]:
        """Load `data` from `serialize_constants` and return its names, or raise `InputError` if it does not fit."""
        tensors = parse_tensors(data)
        self._validate_tensors(
            tensors, {name: item for name, item in self.template.constants.items() if name in tensors}
        )
        _copy_tensors(tensors, {name: item for name, item in self.state.constants.items() if name in tensors})
        if extra_state := {name: tensor for name, tensor in tensors.items() if name.endswith("_extra_state")}:
            self.module.load_state_dict(extra_state, strict=False)
        self._record_constants(tensors)  # as received, since this module may hold them in another dtype
        return list(tensors)

    def find_changed_constants(self, state: ModelState[Tensor]) -> list[str]:
        """Return the constants of the current `state` that changed since they were hashed, and must be loaded again."""
        constants = state.constants
        if new_names := sorted(constants.keys() - self.untrained_names):
            raise InputError(
                f"training added the tensor {new_names[0]!r} to the model: create it in the task's function, "
                "or register it as a buffer with persistent=False"
            )
        changed_names = [name for name in self._samples if self._has_changed(name, constants[name])]
        self._discard_records(changed_names)
        return changed_names

    def _get_layout(self, tensors: Mapping[str, Tensor]) -> TensorLayout:
        if not (self._layout and self._layout.describes(tensors)):
            self._layout = TensorLayout(tensors)
        return self._layout

    def _list_sent_tensors(self) -> dict[str, Tensor]:
        tensors = self.state.variables
        if digest := self.compute_constants_digest():
            tensors[_CONSTANTS_KEY] = torch.tensor(list(digest), dtype=torch.uint8)
        return tensors

    def _has_changed(self, name: str, constant: Tensor) -> bool:
        if not _is_equal(self._samples[name], _sample(constant)):
            return True
        if not isinstance(constant, nn.Parameter) or constant._version == self._versions[name]:
            return False
        self._versions[name] = constant._version
        return _compute_digest(name, constant) != self._local_digests[name]

    def _record_constants(self, tensors: Mapping[str, Tensor]) -> None:
        constants = self.state.constants
        for name, tensor in tensors.items():
            constant = constants.get(name, tensor)  # training may have removed it, which no reply may reveal
            self._digests[name] = digest = _compute_digest(name, tensor)
            self._local_digests[name] = digest if tensor.dtype == constant.dtype else _compute_digest(name, constant)
            self._samples[name] = _sample(constant).clone()
            if isinstance(constant, nn.Parameter):
                self._versions[name] = constant._version

    def _discard_records(self, names: Collection[str]) -> None:
        for name in names:
            self._digests.pop(name, None)
            self._samples.pop(name, None)

    def _validate_names(self, received: Collection[str], expected: Collection[str]) -> None:
        for name in sorted(set(received).symmetric_difference(expected)):
            if name in expected:
                raise _create_mismatch_error(name, "is missing from them, or has another role there")
            if name in self._trainable_names | self.untrained_names:
                raise _create_mismatch_error(name, "is trainable at one party and frozen at the other")
            raise _create_mismatch_error(name, "is not in this model")

    def _validate_tensors(self, received: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
        self._validate_names(received, expected)
        for name, tensor in expected.items():
            if received[name].shape != tensor.shape:
                shape = list(received[name].shape)
                raise _create_mismatch_error(name, f"has the shape {shape!s:.100}; expected {list(tensor.shape)}")
            if received[name].is_complex() != tensor.is_complex():
                raise _create_mismatch_error(name, f"is {received[name].dtype}; expected {tensor.dtype}")


def _copy_tensors(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    """A target that training resized gets its shape back."""
    with torch.no_grad():
        for name, target in targets.items():
            source = sources[name]
            if target.shape != source.shape:
                target.data = target.new_empty(source.shape)
            target.copy_(source)


def _create_mismatch_error(name: str, cause: str) -> InputError:
    return InputError(f"the weights do not fit this task's model: the tensor {name!r:.200} {cause}")


def _compute_digest(name: str, tensor: Tensor) -> bytes:
    digest = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(view_bytes(tensor).numpy(force=True).data)
    return digest.digest()


def _sample(constant: Tensor) -> Tensor:
    """Return a whole buffer, or evenly spaced values of a parameter, which may be too large to read in each round."""
    if not isinstance(constant, nn.Parameter):
        return constant.detach()
    indices = torch.arange(0, constant.numel(), constant.numel() // _SAMPLE_SIZE | 1, device=constant.device)
    return constant.detach()[torch.unravel_index(indices, constant.shape)] if constant.ndim else constant.detach()


def _is_equal(first: Tensor, second: Tensor) -> bool:
    """Compare the bytes, so that NaN equals itself."""
    return torch.equal(view_bytes(first), view_bytes(second))
