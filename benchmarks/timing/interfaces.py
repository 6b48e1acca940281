"""Time the Python API on difficult inputs, each against a baseline or a lower bound."""

import os
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import secagg
from benchmarks.common import generate_updates, measure_min_time, print_table
from benchmarks.timing import flower_secagg, shapes
from benchmarks.timing.scale import estimate_floor_seconds, measure_unit_costs
from secagg import dp
from secagg.crypto.masks import Mask, add_masks

Row = tuple[str, float, str, float]


def time_masking() -> Iterator[Row]:
    vector = np.ones(11_700_000, np.uint32)
    masks = [Mask(os.urandom(32), bool(index % 2)) for index in range(20)]
    serial_seconds = measure_min_time(partial(add_masks, vector, masks, secagg.Threads(1)), 5, time.perf_counter)
    parallel_seconds = measure_min_time(partial(add_masks, vector, masks, secagg.Threads(2)), 5, time.perf_counter)
    yield (
        "20 masks on 11.7M values",
        serial_seconds,
        "the raw keystream",
        measure_unit_costs()[0] * vector.nbytes * len(masks),
    )
    yield "the same on two threads, wall", parallel_seconds, "one thread", serial_seconds


def time_round(inputs: list, repeat_count: int = 3, **options: object) -> float:
    return measure_min_time(lambda: secagg.simulate_round(inputs, **options).mean, repeat_count)


def compare_with_floor(label: str, inputs: list, dropout_count: int = 0, weights: list[int] | None = None) -> Row:
    plan = secagg.plan(len(inputs))
    weight_range = (min(weights), max(weights)) if weights else (1, 1)
    codec = secagg.FixedPoint(secagg.Layout.of(inputs[0]), weight_range=weight_range).codec(plan)
    seconds = time_round(inputs, weights=weights, dropouts=dict.fromkeys(range(dropout_count), "upload"))
    return (
        label,
        seconds,
        "its cryptography",
        estimate_floor_seconds(plan, codec.length * codec.bits // 8, dropout_count),
    )


def time_rounds() -> Iterator[Row]:
    yield compare_with_floor("3 × 10", generate_updates(3, 10))
    yield compare_with_floor("7 × 1,000,003", generate_updates(7, 1_000_003))
    yield compare_with_floor(
        "10 × 1M, weighted, 64-bit lanes", generate_updates(10, 10**6), weights=[50] * 9 + [50_000]
    )
    yield compare_with_floor("50 × 1M, 10 dropouts", generate_updates(50, 10**6), dropout_count=10)
    yield compare_with_floor("5 × ResNet-18", [shapes.create_state_dict(shapes.get_resnet18_shapes())] * 5)
    yield compare_with_floor("3 × GPT-2", [shapes.create_state_dict(shapes.get_gpt2_shapes())] * 3)
    for value_count in (10**6, 11_700_000):
        flat_inputs = generate_updates(10, value_count)
        split_inputs = [
            {f"layer.{index}": part.copy() for index, part in enumerate(np.split(update, 2000))}
            for update in flat_inputs
        ]
        yield (
            f"10 × {value_count / 1e6:g}M as 2,000 tensors",
            time_round(split_inputs, 5),
            "one array",
            time_round(flat_inputs, 5),
        )


def time_encoded_round(inputs: list, encoding: secagg.Encoding) -> float:
    """Return the CPU seconds of a round per client, including the server's time."""
    identities = [secagg.Identity.generate(str(index)) for index in range(len(inputs))]
    roster = secagg.Roster.of(identities)
    updates = {identity.name: secagg.Update(values) for identity, values in zip(identities, inputs, strict=True)}

    def run_round() -> None:
        clients = {}
        for identity in identities:
            store = secagg.MemoryStore()
            policy = secagg.Policy(encodings=(type(encoding),))
            if isinstance(encoding, dp.NoisyEncoding):
                ledger = dp.Ledger(store, unit="client", epsilon=50, delta=1e-5)
                policy = dp.PrivatePolicy(ledger=ledger, encodings=policy.encodings)
            clients[identity.name] = secagg.Client(identity, roster, store, policy)
        secagg.run_in_memory(secagg.Server(roster, encoding, 1), clients, updates).mean  # noqa: B018

    return measure_min_time(run_round) / len(inputs)


def time_private_rounds() -> Iterator[Row]:
    inputs = generate_updates(10, 10**6)
    flower_seconds = min(flower_secagg.time_round(10, 10**6, 10, 7, 0)["client_s"] for _ in range(3))
    seconds = time_encoded_round(inputs, dp.ClientLevel(secagg.Layout.of(inputs[0]), 1.0, 1.0))
    yield "a client at 10 × 1M, with DP", seconds, "Flower's, without", flower_seconds
    compact_seconds = time_encoded_round(inputs, dp.CompactClientLevel(secagg.Layout.of(inputs[0]), 1.0, 1.0))
    yield "the same in 16 bits", compact_seconds, "32 bits", seconds


def time_compressed_rounds() -> Iterator[Row]:
    for client_count, value_count in ((10, 10**6), (5, 11_700_001)):
        inputs = generate_updates(client_count, value_count)
        seconds = time_encoded_round(inputs, secagg.Quantized(secagg.Layout.of(inputs[0]), clip=0.2 * value_count**0.5))
        yield (
            f"{client_count} × {value_count / 1e6:.3g}M in 8 bits",
            seconds * client_count,
            "32 bits",
            time_round(inputs),
        )


GROUPS = {
    "masking": time_masking,
    "rounds": time_rounds,
    "private": time_private_rounds,
    "compressed": time_compressed_rounds,
}


def main() -> None:
    rows = (row for name in sys.argv[1:] or GROUPS for row in GROUPS[name]())
    formatted_rows = (
        (label, f"{1000 * seconds:.1f}", baseline_label, f"{1000 * baseline_seconds:.1f}", seconds / baseline_seconds)
        for label, seconds, baseline_label, baseline_seconds in rows
    )
    print_table(["case", "ms", "baseline", "ms", "ratio"], formatted_rows)


if __name__ == "__main__":
    main()
