"""Time large cohorts in memory against a lower bound: the required cryptography, at unit costs measured in this run."""

import argparse
import os
import time
from collections.abc import Callable
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl.signing import SigningKey

import secagg
from benchmarks.common import measure_min_time, print_table
from secagg.crypto.prg import SEGMENT_BYTES
from secagg.planning.plans import get_mask_connectivity


def time_operation(operation: Callable[[], object], call_count: int = 2000) -> float:
    """Return the CPU seconds per call of `operation`."""
    return measure_min_time(lambda: [operation() for _ in range(call_count)]) / call_count


@cache
def measure_unit_costs() -> tuple[float, float, float]:
    """Return the CPU seconds per keystream byte (faster AES mode), X25519 exchange and signature verification."""
    gcm = AESGCM(os.urandom(32))
    ctr = Cipher(algorithms.AES256(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    zeros = bytes(SEGMENT_BYTES)
    output = bytearray(SEGMENT_BYTES + 16)
    private_key = X25519PrivateKey.generate()
    public_key = X25519PrivateKey.generate().public_key()
    signing_key = SigningKey.generate()
    signed_message = signing_key.sign(bytes(32))
    gcm_seconds = time_operation(lambda: gcm.encrypt_into(bytes(12), zeros, None, output))
    ctr_seconds = time_operation(lambda: ctr.update_into(zeros, output))
    exchange_seconds = time_operation(lambda: private_key.exchange(public_key))
    verify_seconds = time_operation(lambda: signing_key.verify_key.verify(signed_message))
    return min(gcm_seconds, ctr_seconds) / SEGMENT_BYTES, exchange_seconds, verify_seconds


def estimate_floor_seconds(plan: secagg.Plan, vector_bytes: int, dropout_count: int) -> float:
    """Return the CPU seconds of a round's cryptography alone, if `dropout_count` clients drop out at the upload."""
    byte_seconds, exchange_seconds, verify_seconds = measure_unit_costs()
    client_count = plan.clients
    neighbour_count = plan.neighbours
    if plan.is_one_message:  # after the first round of a session
        return client_count * neighbour_count * vector_bytes * byte_seconds
    partner_count = get_mask_connectivity(client_count, plan.honest) if plan.is_complete else neighbour_count
    survivor_count = plan.clients - dropout_count
    recovered_pair_count = dropout_count * partner_count * survivor_count / client_count
    stream_count = survivor_count * (partner_count + 2) + recovered_pair_count
    verification_count = (
        client_count * (neighbour_count + 1)
        + survivor_count * plan.quorum
        + plan.committee * survivor_count / client_count
    )
    exchange_count = client_count * neighbour_count + survivor_count * partner_count + recovered_pair_count
    return (
        stream_count * vector_bytes * byte_seconds
        + exchange_count * exchange_seconds
        + verification_count * verify_seconds
    )


def time_round(client_count: int, value_count: int) -> tuple[object, ...]:
    # Multiples of 2⁻¹⁰ lie on the fixed-point grid, so the sum must be exact.
    base = np.random.default_rng(0).integers(-8192, 8193, value_count + client_count).astype(np.float32) / 1024
    inputs = [base[index : index + value_count] for index in range(client_count)]
    dropouts = dict.fromkeys(range(0, client_count, 10), "upload")
    start_time = time.process_time()
    result = secagg.simulate_round(inputs, dropouts=dropouts)
    total = result.sum
    seconds = time.process_time() - start_time
    if not np.array_equal(total, sum(inputs[index].astype(np.float64) for index in result.included)):
        raise SystemExit("the secure sum differs from the sum of the included inputs")

    plan = secagg.plan(client_count)
    codec = secagg.FixedPoint(secagg.Layout.of(inputs[0])).codec(plan)
    floor_cpu_seconds = estimate_floor_seconds(plan, codec.length * codec.bits // 8, len(dropouts))
    return (
        f"{client_count:,} × {value_count:,}",
        plan.neighbours,
        codec.bits,
        seconds,
        1000 * seconds / client_count,
        floor_cpu_seconds,
        seconds / floor_cpu_seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="add 10,000 clients, which takes several minutes")
    cases = [(100, 100_000), (1000, 100_000), (1000, 10_000)]
    if parser.parse_args().full:
        cases.append((10_000, 10_000))
    header = ["clients × values", "neighbours", "lane bits", "CPU, s", "ms a client", "floor, s", "CPU / floor"]
    print_table(header, (time_round(*case) for case in cases))


if __name__ == "__main__":
    main()
