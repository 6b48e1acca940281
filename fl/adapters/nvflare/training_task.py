"""NVFlare's training task and its result, as the arrays, metrics and weight that a secure round aggregates."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants

from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.encoding.tensors import Array, convert_like, convert_to_numpy
from secagg.errors import InputError
from secagg.fl.adapters.host.interface import AppResult
from secagg.fl.model_state import is_counter

WEIGHT_KEY: str = MetaKey.NUM_STEPS_CURRENT_ROUND
_ROUND_HEADERS = (AppConstants.START_ROUND, AppConstants.CURRENT_ROUND, AppConstants.NUM_ROUNDS)


@dataclass(frozen=True, repr=False)
class TrainingTask:
    """All that the server gives the script in one round.

    Attributes:
        params: The model as NVFlare sends it, in NumPy arrays or torch tensors.
        model: The same tensors in NumPy.
        meta: The metadata of the script's `FLModel`.
        round_headers: The first and the current round, and the round count.
    """

    params: dict[str, Any]
    model: dict[str, Array]
    meta: dict[str, Any]
    round_headers: dict[str, Any]

    @classmethod
    def parse(cls, data: Shareable) -> Self:
        """Return the task in `data`, or raise `InputError` unless it holds a model."""
        dxo = _read_dxo(data, "the training task", (DataKind.WEIGHTS,))
        round_headers = {name: data.get_header(name) for name in _ROUND_HEADERS}
        return cls(dxo.data, _convert_params(dxo.data), dxo.meta, round_headers)

    def create_script_input(self) -> Shareable:
        """Return a copy, which the script may train in place. It has only the fields that `encode_context` covers."""
        data = DXO(DataKind.WEIGHTS, deepcopy(self.params), deepcopy(self.meta)).to_shareable()
        for name, value in self.round_headers.items():
            data.set_header(name, value)
        return data

    def encode_context(self, job_id: str, packed_spec: bytes) -> bytes:
        """Return the round's context. A site that was sent another task than the announced one uploads nothing."""
        tensors = [(name, _summarize_array(value)) for name, value in self.params.items()]
        fields = json.dumps([tensors, self.meta, self.round_headers], default=_summarize_array)
        return encode_with_domain("nvflare-context", job_id, fields, packed_spec)

    def read_result(self, reply: Shareable) -> AppResult:
        """Return the trained model, the metrics and the weight in the script's reply, or raise `InputError`."""
        if (return_code := reply.get_return_code()) != ReturnCode.OK:
            raise InputError(f"the script or a filter of the job failed, with return code {return_code}")
        dxo = _read_dxo(reply, "the script's result", (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF))
        trained = _convert_params(dxo.data)
        if dxo.data_kind == DataKind.WEIGHT_DIFF:
            trained = {name: self._add_change(name, change) for name, change in trained.items()}
        weight = dxo.get_meta_prop(WEIGHT_KEY)
        metrics = dxo.get_meta_prop(MetaKey.INITIAL_METRICS) or {}
        return AppResult(trained, {**metrics, WEIGHT_KEY: 1 if weight is None else float(weight)})

    def convert_to_params(self, model: Mapping[str, Array]) -> dict[str, Any]:
        """Return `model` in the order and array types of `params`. Averaged counters stay floats, as in FedAvg."""
        return {
            name: convert_like(value, model[name], cast=not is_counter(self.model[name]))
            for name, value in self.params.items()
        }

    def _add_change(self, name: str, change: Array) -> Array:
        if name not in self.model or change.shape != self.model[name].shape:
            raise InputError(f"the server's model has no tensor {name!r} of shape {change.shape}")
        # float64 keeps a small change to a large float32 value.
        return np.asarray(self.model[name] + (change if is_counter(change) else change.astype(np.float64)))


def _read_dxo(data: Shareable, description: str, data_kinds: tuple[str, ...]) -> DXO:
    try:
        dxo = from_shareable(data)
    except ValueError:
        raise InputError(f"{description} holds no model") from None
    if dxo.data_kind not in data_kinds:
        raise InputError(f"{description} has data kind {dxo.data_kind!r:.40}; expected {' or '.join(data_kinds)}")
    return dxo


def _convert_params(params: Mapping[Any, Any]) -> dict[str, Array]:
    model = {}
    for name, value in params.items():
        if not isinstance(name, str):
            raise InputError(f"the model has the key {name!r:.80}; expected a string")
        model[name] = convert_to_numpy(value, name)
        if model[name].dtype.kind not in "biuf":
            raise InputError(f"tensor {name!r:.80} has dtype {model[name].dtype.name}; expected real numbers")
    return model


def _summarize_array(value: Any) -> tuple[object, ...]:
    array = convert_to_numpy(value, "meta")
    return type(value).__name__, str(getattr(value, "dtype", array.dtype)), array.shape, sha256(array.tobytes()).hex()
