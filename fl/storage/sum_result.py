"""The result file of `secagg sum`: its values, a bound on their error, and an atomic write that never overwrites."""

import os
from pathlib import Path

import numpy as np

from secagg.crypto.primitives import sha256
from secagg.encoding.base import Aggregate
from secagg.encoding.tensors import Values
from secagg.errors import InputError
from secagg.fl.storage.arrays import pack_arrays
from secagg.fl.storage.files import write_atomically

_FLOAT64_ERROR = 2.0**-51  # A relative bound that covers three roundings.


def compute_sum(aggregate: Aggregate) -> tuple[Values, float]:
    """Return the sum in float64 and int64, and a bound on the error of each value."""
    return aggregate.sum, aggregate.error_bound * aggregate.total_weight * (1 + _FLOAT64_ERROR)


def compute_mean(aggregate: Aggregate) -> tuple[Values, float]:
    """Return the mean, and a bound on the error of each value as it is stored.

    Floats keep their dtype, unless noise makes them overflow it. The mean of integers and booleans is float64.
    """
    layout = aggregate.layout
    arrays = {}
    error_bound = 0.0
    means = aggregate.float64_mean if layout.named else {"": aggregate.float64_mean}
    for tensor in layout.tensors:
        mean = means[tensor.name]
        if tensor.is_floating:
            with np.errstate(over="ignore"):
                downcast_mean = mean.astype(tensor.storage_dtype, copy=False)
            stored_mean = downcast_mean if np.isfinite(downcast_mean).all() else mean
            tensor_error = aggregate.error_bound + float(np.abs(stored_mean - mean).max(initial=0))
        else:
            stored_mean = mean
            tensor_error = float(np.abs(mean).max(initial=0)) * _FLOAT64_ERROR
        arrays[tensor.name] = stored_mean
        error_bound = max(error_bound, tensor_error)
    values = arrays if layout.named else arrays[""]
    return values, error_bound * (1 + _FLOAT64_ERROR)


def save_result(path: Path, values: Values) -> tuple[Path, str]:
    """Write `values` to `path`. If `path` exists, append a prefix of the digest to its stem instead of overwriting.

    Returns:
        The path written, and the hexadecimal SHA-256 of its content.

    Raises:
        StorageError: The file cannot be written.
    """
    data = pack_arrays(path, values)
    digest = sha256(data).hex()
    while True:
        try:
            write_atomically(path, data, overwrite=False)
        except InputError:
            if not os.path.lexists(path):
                raise
            path = path.with_stem(f"{path.stem}-{digest[:16]}")
        else:
            return path, digest
