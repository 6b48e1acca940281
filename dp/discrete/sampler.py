"""Discrete Gaussian noise and Poisson samples from the AES keystream (specs/privacy.md §2 and §5)."""

import itertools
import math
import os
from bisect import bisect_right
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache

import numpy as np

from secagg.crypto.masks import generate_keystream
from secagg.crypto.prg import SCRATCH_BYTES, create_writer
from secagg.crypto.primitives import KEY_BYTES, Entropy
from secagg.encoding.tensors import Array
from secagg.executor import Threads
from secagg.validation import validate_float, validate_int

SMOOTHING_VARIANCE = 9  # from this variance on, a Gaussian's sum over the integers is its integral to within 2^-255
MAX_VARIANCE = 2.0**112  # keeps every sample inside an int64

_CDF_BITS = 256
_TAIL_CUTOFF = 19  # in standard deviations
_GUIDE_BITS = 16
_UNDECIDED = -(1 << 15)
# A sample with a variance above _MAX_TABLE_VARIANCE is a sample of _FINE_VARIANCE plus _RADIX times a sample of
# smaller variance. At such variances, the distribution of the sum has no periodic ripple.
_FINE_VARIANCE = Fraction(128**2)
_RADIX = 32
_MAX_TABLE_VARIANCE = 200**2
_BLOCK_SIZE = 1 << 16  # stays in cache; as 64-bit words, it fills one segment of a keystream
_CHUNK_SIZE = 1 << 19  # has its own key
_MAX_THREADS = 4


def discrete_gaussian(variance: float, count: int, entropy: Entropy = os.urandom) -> Array:
    """Draw independent samples of the discrete Gaussian distribution.

    Args:
        variance: The parameter σ², from 2^-10 to 2^112.
        count: The number of samples.
        entropy: Returns the requested number of random bytes. For privacy, it must be cryptographically secure.

    Returns:
        An int64 array, in which each value x has probability proportional to exp(−x² / 2σ²).

    Raises:
        InputError: `variance` or `count` is out of range.
    """
    noise = np.zeros(validate_int(count, "count"), np.int64)
    add_discrete_gaussian(noise, variance, entropy)
    return noise


def add_discrete_gaussian(vector: Array, variance: float, entropy: Entropy) -> None:
    """Add noise to each value of an integer vector, in place and modulo its lane size.

    Precondition: `entropy` is cryptographically secure. Postcondition: each added value is independent, and within
    2^-240 in total variation of the discrete Gaussian with parameter `variance` (specs/privacy.md §2).
    """
    validate_float(variance, "variance", 2.0**-10, MAX_VARIANCE)
    coarse_variance = Fraction(variance if isinstance(variance, int) else float(variance))
    digit_count = 0
    while coarse_variance > _MAX_TABLE_VARIANCE:
        coarse_variance = (coarse_variance - _FINE_VARIANCE) / _RADIX**2
        digit_count += 1
    tables = [_get_table(coarse_variance), *(_get_table(_FINE_VARIANCE) for _ in range(digit_count))]
    max_sample = sum(table.max_value * _RADIX**power for power, table in enumerate(reversed(tables)))
    dtype = np.int32 if max_sample < 1 << 31 else np.int64
    signed = vector.view(f"<i{vector.itemsize}")
    chunks = [signed[start : start + _CHUNK_SIZE] for start in range(0, len(signed), _CHUNK_SIZE)]
    streams = [_RandomStream(entropy(KEY_BYTES)) for _ in chunks]

    def add_noise(chunk: Array, stream: _RandomStream) -> None:
        for start in range(0, len(chunk), _BLOCK_SIZE):
            block = chunk[start : start + _BLOCK_SIZE]
            noise: Array = tables[0].draw_samples(len(block), stream).astype(dtype)
            for table in tables[1:]:
                noise *= _RADIX
                noise += table.draw_samples(len(block), stream)
            block += noise

    # Beside a GPU, the noise takes most of a step. On few cores, threads would only contend for the GIL.
    executor = Threads(max(1, min(len(chunks), Threads().workers // 2, _MAX_THREADS)))
    list(executor.map(lambda arguments: add_noise(*arguments), zip(chunks, streams, strict=True)))


def draw_poisson_sample(count: int, rate: float, entropy: Entropy) -> Array:
    """Return a sorted sample of the indices below `count`.

    Precondition: `entropy` is cryptographically secure. Postcondition: each index is included independently with
    probability `rate`, rounded down to 64 bits (specs/privacy.md §5).
    """
    if rate == 1:
        return np.arange(count)
    threshold = np.uint64(int(rate * 2.0**64))
    blocks = [np.zeros(0, np.int64)]
    for start in range(0, count, _BLOCK_SIZE):
        words = generate_keystream(entropy(KEY_BYTES), min(_BLOCK_SIZE, count - start), "<u8")
        blocks.append(start + np.flatnonzero(words < threshold))
    return np.concatenate(blocks)


class _RandomStream:
    """Successive segments of one key's stream."""

    def __init__(self, key: bytes) -> None:
        self._write_segment = create_writer(key)
        self._segment_indices = itertools.count()

    def read(self, count: int, dtype: str) -> Array:
        """Return `count` integers, which must fit one segment."""
        buffer = np.empty(count * np.dtype(dtype).itemsize + SCRATCH_BYTES, np.uint8)
        self._write_segment(next(self._segment_indices), buffer.data)
        return buffer[:-SCRATCH_BYTES].view(dtype)


class _CdfTable:
    """Samples by inverting the CDF at a uniform 256-bit number, and draws only the bits that determine the result."""

    def __init__(self, variance: Fraction) -> None:
        self.max_value = math.ceil(_TAIL_CUTOFF * math.sqrt(variance))
        weights = _compute_weights(variance, self.max_value)
        *partial_sums, total = itertools.accumulate(weights[:0:-1] + weights)
        # The boundaries between consecutive values. Adding 1 keeps every boundary below 2^256.
        self.boundaries = [(partial_sum << _CDF_BITS) // (total + 1) for partial_sum in partial_sums]
        self.high_words = np.array([boundary >> _CDF_BITS - 64 for boundary in self.boundaries], np.uint64)
        cells = (self.high_words >> np.uint64(64 - _GUIDE_BITS)).astype(np.intp)
        boundary_counts = np.bincount(cells, minlength=1 << _GUIDE_BITS)
        self.guide = np.where(boundary_counts, _UNDECIDED, np.cumsum(boundary_counts) - self.max_value).astype(np.int16)

    def draw_samples(self, count: int, stream: _RandomStream) -> Array:
        cells = stream.read(count, "<u2")
        values: Array = self.guide.take(cells, mode="wrap")  # no index is out of range, and this mode is the fastest
        undecided = (values == _UNDECIDED).nonzero()[0]
        words = stream.read(len(undecided), "<u8") >> np.uint64(_GUIDE_BITS)
        words |= cells[undecided].astype(np.uint64) << np.uint64(64 - _GUIDE_BITS)
        ranks = self.high_words.searchsorted(words)
        for tie_index in (self.high_words.take(ranks, mode="clip") == words).nonzero()[0]:
            low_bits = int.from_bytes(stream.read(_CDF_BITS // 8 - 8, "<u1").tobytes())
            ranks[tie_index] = bisect_right(self.boundaries, int(words[tie_index]) << _CDF_BITS - 64 | low_bits)
        values[undecided] = ranks - self.max_value
        return values


_get_table = lru_cache(maxsize=16)(_CdfTable)


def _compute_weights(variance: Fraction, max_value: int) -> list[int]:
    """Return exp(−x² / 2·variance) for x from 0 to `max_value`, in fixed point with 64 guard bits."""
    bits = _CDF_BITS + 64
    with localcontext(Context(prec=120)):
        ratio = int((Decimal(-variance.denominator) / (2 * variance.numerator)).exp() * (1 << bits))
    ratio_decay = ratio * ratio >> bits
    weights = [1 << bits]
    for _ in range(max_value):
        weights.append(weights[-1] * ratio >> bits)
        ratio = ratio * ratio_decay >> bits
    return weights
