"""Pads a secret sample to gradient calls whose number and shape are public (specs/privacy.md §5)."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # loads `scipy.special` on first use, which a site without a budget never reaches

from secagg.crypto.masks import generate_keystream
from secagg.crypto.primitives import KEY_BYTES, Entropy
from secagg.dp.budget.costs import RunCost
from secagg.encoding.tensors import Array

_MICRO_BATCH_VALUES = 1 << 22
_MICRO_BATCH_ROWS = 256


class CallPlan(NamedTuple):
    """A step makes `call_count` gradient calls of `row_count` rows each."""

    call_count: int
    row_count: int


def get_default_micro_batch(value_count: int) -> int:
    """Return the maximum rows in one call, for gradients of `value_count` values."""
    return min(_MICRO_BATCH_ROWS, max(1, _MICRO_BATCH_VALUES // value_count))


def plan_calls(run: RunCost, capacity: int, micro_batch: int) -> CallPlan:
    """Return the calls of each step of `run`, at a site with at most `capacity` records."""
    padded_size = get_padded_size(capacity, run.sampling_rate, run.overflow_probability)
    call_count = -(-padded_size // micro_batch)
    return CallPlan(call_count, -(-padded_size // call_count))


@lru_cache(maxsize=64)
def get_padded_size(capacity: int, sampling_rate: float, overflow_probability: float) -> int:
    """Return a size that a Poisson sample of `capacity` records exceeds with at most `overflow_probability`."""

    def is_sufficient(size: int) -> bool:
        # P[Binomial(capacity, sampling_rate) > size]
        tail_probability = float(scipy.special.betainc(size + 1, capacity - size, sampling_rate))
        return tail_probability <= overflow_probability / 2  # the factor covers the rounding of `betainc`

    return bisect_left(range(capacity), True, lo=1, key=is_sufficient)


def pad_sample(sample: Array, record_count: int, plan: CallPlan, entropy: Entropy) -> tuple[Array, Array]:
    """Fill the calls of `plan` with `sample` and random records, in a random order.

    A sample that does not fit gets more calls of the same shape. It is never truncated, since one record could then
    displace another.

    Postcondition: each index of `sample` is marked exactly once, at a uniformly random row (specs/privacy.md §5).

    Returns:
        The indices, and whether each belongs to the sample; both have the shape [calls, `plan.row_count`].
    """
    size = max(plan.call_count, -(-len(sample) // plan.row_count)) * plan.row_count
    indices = (generate_keystream(entropy(KEY_BYTES), size, "<u8") % np.uint64(record_count)).astype(np.int64)
    indices[: len(sample)] = sample
    # A kernel's rounding varies with the row. In a random order, an added record only replaces a padding row.
    order = np.argsort(generate_keystream(entropy(KEY_BYTES), size, "<u8")).reshape(-1, plan.row_count)
    return indices[order], order < len(sample)
