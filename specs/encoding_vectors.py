"""The test vectors of encoding.md: one input and its unmasked vector for each format."""

from random import Random
from typing import Any

import numpy as np

from secagg import FixedPoint, Layout, Update, plan, wire
from secagg.encoding.formats import TensorLimits
from secagg.encoding.tensors import Tensor

_CLIENT_COUNT = 5
_WIDE_WEIGHTS = (1, 10**7)
_VALUES = [1.0, -1.0, 0.3125, -(2.0**-20), 0.0]  # Exact in every floating-point dtype.


def _create_layout(**dtypes: str) -> Layout:
    return Layout(True, tuple(Tensor(name, dtype, (len(_VALUES),)) for name, dtype in dtypes.items()))


_LAYOUT = _create_layout(x="float32")
_MIXED_LAYOUT = _create_layout(wide="float64", count="int32", narrow="float32")
# Each is an encoding and a weight.
_CASES = {
    "fixed lanes of 8 bits": (FixedPoint(_LAYOUT, 1.0, precision=0.1), 1),
    "fixed lanes of 16 bits": (FixedPoint(_LAYOUT, 1.0, (1, 3), precision=1e-3), 3),
    "one word": (FixedPoint(_LAYOUT, 1.0, _WIDE_WEIGHTS), 12345),
    "estimated lanes": (FixedPoint(_LAYOUT, 1.0, _WIDE_WEIGHTS, max_total_weight=1000), 77),
    "estimated lanes that wrap": (FixedPoint(_LAYOUT, 1.0, _WIDE_WEIGHTS, max_total_weight=10), 9_999_999),
    "bfloat16 at a limit above the bound": (
        FixedPoint(_create_layout(x="bfloat16"), 0.999, _WIDE_WEIGHTS, max_total_weight=1024),
        1024,
    ),
    "checked lanes that wrap": (
        FixedPoint(_LAYOUT, 1.0, _WIDE_WEIGHTS, max_total_weight=1000, tensor_limits=[TensorLimits(1.0, None, 0.01)]),
        333,
    ),
    "several words beside lanes and integers": (
        FixedPoint(_MIXED_LAYOUT, {"wide": 1e18, "narrow": 1.0}, (1, 9), precision={"wide": 2.0**-30}),
        7,
    ),
}


def build_encoding_vectors() -> dict[str, Any]:
    return {name: _build_case(encoding, weight) for name, (encoding, weight) in _CASES.items()}


def _build_case(encoding: FixedPoint, weight: int) -> dict[str, Any]:
    codec = encoding.codec(plan(_CLIENT_COUNT))
    values = {tensor.name: np.array(_VALUES).astype(tensor.storage_dtype) for tensor in encoding.layout.tensors}
    rng = Random(0)
    random_bytes = bytearray()

    def draw_bytes(size: int) -> bytes:
        data = rng.randbytes(size)
        random_bytes.extend(data)
        return data

    vector = np.zeros(codec.length, f"<u{codec.bits // 8}")
    codec.encode(Update(values, weight), vector, draw_bytes)
    return {
        "record": wire.pack(encoding),
        "clients": _CLIENT_COUNT,
        "bits": codec.bits,
        "length": codec.length,
        "weight": weight,
        "input": {name: array.tolist() for name, array in values.items()},
        "random_bytes": bytes(random_bytes),
        "encoded": vector.tobytes(),
    }
