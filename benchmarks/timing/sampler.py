"""Time the noise sampler against NumPy's insecure generator, and the codecs that use it against float arithmetic."""

import os
from functools import partial

import numpy as np

import secagg
from benchmarks.common import measure_min_time, print_table
from secagg.dp import ClientLevel, NoisyEncoding, RecordLevel, Records, discrete_gaussian

SAMPLE_COUNT = 10**6
sample_normal = np.random.default_rng(0).standard_normal


def time_sampler(deviation: float) -> tuple[object, ...]:
    secagg_seconds = measure_min_time(partial(discrete_gaussian, deviation**2, SAMPLE_COUNT), 7)
    numpy_seconds = measure_min_time(partial(sample_normal, SAMPLE_COUNT), 7)
    return deviation, secagg_seconds * 1e3, numpy_seconds * 1e3, numpy_seconds / secagg_seconds


def time_encoding(encoding: NoisyEncoding, inputs: object) -> float:
    codec = encoding.codec(secagg.plan(5))
    lanes = np.zeros(codec.length, f"<u{codec.bits // 8}")
    return measure_min_time(lambda: codec.encode(secagg.Update(inputs), lanes, os.urandom), 7)


def time_client_level(value_count: int) -> tuple[object, ...]:
    update = sample_normal(value_count, np.float32)
    secagg_seconds = time_encoding(ClientLevel(secagg.Layout.of(update), 1.0, 1.0), update)
    numpy_seconds = measure_min_time(
        lambda: update / max(1, np.linalg.norm(update)) + sample_normal(value_count, np.float32), 7
    )
    return (
        f"client level, {value_count:,} values",
        secagg_seconds * 1e3,
        numpy_seconds * 1e3,
        secagg_seconds / numpy_seconds,
    )


def time_record_level(value_count: int) -> tuple[object, ...]:
    """Time clipping and noise only: the gradients are precomputed."""
    gradients = sample_normal((256, value_count), np.float32)
    encoding = RecordLevel(secagg.Layout.of(gradients[0]), 1.0, 1.0, 0.01, 1000, 500, "benchmark")
    secagg_seconds = time_encoding(
        encoding, Records(10_000, lambda indices: gradients[: len(indices)], capacity=10_000)
    )
    batch = gradients[:100]
    numpy_seconds = measure_min_time(
        lambda: 1 / np.linalg.norm(batch, axis=1).clip(1) @ batch + sample_normal(value_count, np.float32), 7
    )
    return (
        f"record level, 100 examples (padded) × {value_count:,} values",
        secagg_seconds * 1e3,
        numpy_seconds * 1e3,
        secagg_seconds / numpy_seconds,
    )


def main() -> None:
    deviations = 1.0, 4.25, 64.0, 1e3, 1e5, 1e6, 1e7, 1e9, 1e12, 2.0**56
    print_table(["σ", "ms for 10⁶", "standard_normal, ms", "our rate ÷ its rate"], map(time_sampler, deviations))
    print()
    rows = [*map(time_client_level, (10**4, 10**6, 10**7)), *map(time_record_level, (7850, 30_000, 200_000))]
    print_table(["clip and noise", "ms", "in NumPy floats, ms", "our time ÷ its time"], rows)


if __name__ == "__main__":
    main()
