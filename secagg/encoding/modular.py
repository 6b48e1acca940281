"""Exact modular arithmetic on integers that are held as floats and may exceed 64 bits (specs/encoding.md §4)."""

import numpy as np

from secagg.crypto.masks import generate_keystream
from secagg.crypto.primitives import Entropy
from secagg.encoding.tensors import Array

MAX_WORDS = 8
_WORD_SHIFT = 24  # the bits of range that each further word adds
_DITHER_SUM_BITS = 38  # so that the dither of a cohort, shifted by `_WORD_SHIFT`, stays below 2⁶²


def reduce_to_int64(integers: Array) -> Array:
    """Return the float64 `integers` mod 2⁶⁴. A plain cast turns every overflow into one constant."""
    words: Array = np.fmod(np.abs(integers), 2.0**64).astype(np.uint64).view(np.int64)
    np.negative(words, out=words, where=integers < 0)
    return words


def get_max_multiword_step_count(word_count: int, client_count: int) -> int:
    """Return the maximum magnitude at which `combine_words` recovers the sum of `client_count` values."""
    return (1 << 62) // client_count << _WORD_SHIFT * (word_count - 1)


def split_into_words(integers: Array, out: Array, client_count: int, entropy: Entropy) -> None:
    """Write each of the float64 `integers` to one row of `out`: its low 64 bits, then ever coarser copies.

    The sum of the coarser copies would reveal the carries, which say more than the sum. Random dither hides them.
    """
    value_count, word_count = out.shape
    for index in range(word_count):
        out[:, index] = reduce_to_int64(np.floor(np.ldexp(integers, -_WORD_SHIFT * index)))
    dither_bits = _DITHER_SUM_BITS - (client_count - 1).bit_length()
    dither = np.frombuffer(entropy(8 * value_count * (word_count - 1)), "<u8") >> 64 - dither_bits
    out[:, 1:] += dither.view(np.int64).reshape(value_count, word_count - 1)


def combine_words(words: Array) -> Array:
    """Return in float64 the sum of the integers whose rows from `split_into_words` add up to `words`."""
    total: Array = words[:, -1].astype(np.float64)
    for index in reversed(range(words.shape[1] - 1)):
        total = np.ldexp(total, _WORD_SHIFT) + (words[:, index] - (words[:, index + 1] << _WORD_SHIFT))
        total = np.where(np.abs(total) < 2.0**62, words[:, index], total)  # exact where the word did not wrap
    return total


def split_exact_integers(integers: Array, out: Array, client_count: int, entropy: Entropy) -> None:
    """Like `split_into_words`, for an array of Python integers with more digits than float64 holds."""
    split_into_words(np.zeros(len(out)), out, client_count, entropy)  # only the dither
    for index in range(out.shape[1]):
        out[:, index] += ((integers >> _WORD_SHIFT * index) % (1 << 64)).astype(np.uint64).view(np.int64)


def combine_exact_words(words: Array) -> Array:
    """Like `combine_words`, with Python integers as the result."""
    total: Array = words[:, -1].astype(object)
    for index in reversed(range(words.shape[1] - 1)):
        total = (total << _WORD_SHIFT) + (words[:, index] - (words[:, index + 1] << _WORD_SHIFT)).astype(object)
    return total


def generate_checksum_coefficients(lane_count: int) -> Array:
    """Return the public coefficient of each lane in the checksum."""
    return generate_keystream(bytes(32), lane_count, "<u8").view("<i8")


def compute_checksum(integers: Array, coefficients: Array) -> Array:
    """Return the inner product mod 2⁶⁴. It is linear, so the sum of checksums depends on the sum of inputs only."""
    checksum: Array = np.einsum("i,i", integers, coefficients, dtype=np.int64)
    return checksum
