"""What a Ray task costs a simulated round, against the calling thread, on one machine."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.common import generate_updates, measure_min_time, print_table
from secagg import Executor, Threads, simulate_round
from secagg.fl.adapters.ray import local_ray
from secagg.protocol.messages import PHASES


def generate_rows(executor: Executor) -> Iterator[tuple[object, ...]]:
    simulate_round(generate_updates(10, 10), executor=executor)  # starts the workers
    for client_count, value_count in (100, 10_000), (300, 10_000), (300, 1_000_000):
        run_round = partial(simulate_round, generate_updates(client_count, value_count))
        inline_seconds = measure_min_time(partial(run_round, executor=Threads(1)), 1, time.perf_counter)
        cpu_start = time.process_time()
        ray_seconds = measure_min_time(partial(run_round, executor=executor), 1, time.perf_counter)
        task_milliseconds = 1000 * (time.process_time() - cpu_start) / (client_count * len(PHASES))
        yield (
            client_count,
            f"{value_count:,}",
            inline_seconds,
            ray_seconds,
            ray_seconds / inline_seconds,
            task_milliseconds,
        )


if __name__ == "__main__":
    with local_ray() as executor:
        header = "clients", "values", "one thread, s", "Ray, s", "ratio", "caller's CPU ms per client and phase"
        print_table(header, generate_rows(executor))
