"""AES keystreams, and their addition to vectors as masks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from secagg.crypto import prg
from secagg.crypto.prg import SCRATCH_BYTES, SEGMENT_BYTES
from secagg.executor import INLINE, Executor

Lanes = NDArray[np.unsignedinteger[Any]]

# Below these sizes, contention for the GIL costs more than a second core gains.
_MIN_PARALLEL_VECTOR_BYTES = 1 << 18
_MIN_PARALLEL_KEYSTREAM_BYTES = 1 << 24


class Mask(NamedTuple):
    key: bytes
    added: bool  # if false, the keystream is subtracted

    def __repr__(self) -> str:
        return f"Mask(added={self.added})"


class _Shard(NamedTuple):
    lanes: Lanes
    masks: Sequence[Mask]
    first_segment: int
    narrow_count: int  # the number of lanes before the 64-bit words


def generate_keystream(key: bytes, count: int, dtype: str) -> Lanes:
    """Return the first `count` lanes of the keystream of `key`, in a `dtype` such as "<u8"."""
    return _mask_shard(_Shard(np.zeros(count, dtype), [Mask(key, True)], 0, count))


def iterate_keystream(key: bytes, count: int, dtype: str) -> Iterator[Lanes]:
    """Yield the lanes of `generate_keystream` one segment at a time. Each segment overwrites the previous one."""
    byte_count = count * np.dtype(dtype).itemsize
    write_segment = prg.select_writer_factory(byte_count)(key)
    buffer = np.empty(min(byte_count, SEGMENT_BYTES) + SCRATCH_BYTES, np.uint8)
    for index, start in enumerate(range(0, byte_count, SEGMENT_BYTES)):
        size = min(byte_count - start, SEGMENT_BYTES)
        write_segment(index, buffer.data[: size + SCRATCH_BYTES])
        yield buffer[:size].view(dtype)


def should_parallelize(vector_bytes: int, mask_count: int) -> bool:
    """Return whether masking of this size is faster with more than one worker."""
    return vector_bytes >= _MIN_PARALLEL_VECTOR_BYTES and vector_bytes * mask_count >= _MIN_PARALLEL_KEYSTREAM_BYTES


def add_vector(total: Lanes, vector: Lanes, words: int = 0) -> None:
    """Add `vector` to `total` in place. Both end in `words` 64-bit lanes, whatever the width of the others."""
    for part, addend in _pair_by_lane_width(total, vector, _count_narrow_lanes(total, words)):
        part += addend


def add_masks(vector: Lanes, masks: Sequence[Mask], executor: Executor = INLINE, words: int = 0) -> None:
    """Add or subtract each mask's keystream in place, with the lane widths of `add_vector`."""
    segment_length = SEGMENT_BYTES // vector.itemsize
    narrow_count = _count_narrow_lanes(vector, words)
    segment_count = -(-len(vector) // segment_length)
    worker_count = executor.workers
    if worker_count == 1 or not should_parallelize(vector.nbytes, len(masks)):
        _mask_shard(_Shard(vector, masks, 0, narrow_count))
    elif segment_count >= 2 * worker_count:
        shard_length = -(-segment_count // worker_count) * segment_length
        shards = [
            _Shard(vector[start : start + shard_length], masks, start // segment_length, narrow_count - start)
            for start in range(0, len(vector), shard_length)
        ]
        for shard, masked in zip(shards, executor.map(_mask_shard, shards), strict=True):
            if masked is not shard.lanes:
                shard.lanes[:] = masked
    else:  # too few segments to partition evenly, so partition the masks
        shards = [
            _Shard(np.zeros_like(vector), masks[offset::worker_count], 0, narrow_count)
            for offset in range(worker_count)
        ]
        for total in executor.map(_mask_shard, shards):
            add_vector(vector, total, words)


def _mask_shard(shard: _Shard) -> Lanes:
    lanes: Lanes = shard.lanes if shard.lanes.flags.writeable else shard.lanes.copy()  # Ray passes read-only arrays
    segment_length = SEGMENT_BYTES // lanes.itemsize
    create_writer = prg.select_writer_factory(lanes.nbytes)
    operations = [(create_writer(key), np.add if added else np.subtract) for key, added in shard.masks]
    buffer = np.empty(min(lanes.nbytes, SEGMENT_BYTES) + SCRATCH_BYTES, np.uint8)
    for index, start in enumerate(range(0, len(lanes), segment_length), shard.first_segment):
        chunk = lanes[start : start + segment_length]  # stays in cache while every mask is applied
        output = buffer.data[: chunk.nbytes + SCRATCH_BYTES]
        pairs = _pair_by_lane_width(chunk, buffer[: chunk.nbytes].view(lanes.dtype), max(shard.narrow_count - start, 0))
        for write_segment, operation in operations:
            write_segment(index, output)
            for part, stream in pairs:
                operation(part, stream, part)
    return lanes


def _count_narrow_lanes(vector: Lanes, words: int) -> int:
    return len(vector) - words * 8 // vector.itemsize


def _pair_by_lane_width(first: Lanes, second: Lanes, narrow_count: int) -> list[tuple[Lanes, Lanes]]:
    """Return matching views of both vectors: their narrow lanes, then their 64-bit words if any."""
    if narrow_count >= len(first):
        return [(first, second)]
    return [
        (first[:narrow_count], second[:narrow_count]),
        (first[narrow_count:].view("<u8"), second[narrow_count:].view("<u8")),
    ]
