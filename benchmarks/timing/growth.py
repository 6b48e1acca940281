"""Measure how CPU time and peak memory grow with ten times the values, tensors, rows, rounds, roster or ledger entries.

python -m benchmarks.timing.growth [WORD ...] runs the cases whose name has one of the words. It needs Linux and glibc.
"""

import argparse
import ctypes
import gc
import io
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import print_table
from benchmarks.timing.growth_cases import CASES

FACTOR = 10
MAX_RATIO = 12
MIN_MEGABYTES = 2.0  # the size of a huge page, below which the resident size is noise


def read_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def measure_job(name: str, size: int, warm_up_size: int) -> tuple[float, float]:
    """Return the job's CPU seconds over all threads, and the rise of the resident megabytes above its inputs."""
    create_job = CASES[name].create_job
    with TemporaryDirectory() as warm_up_directory, TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        create_job(warm_up_size, Path(warm_up_directory))()  # imports and caches would otherwise hide growth
        run_job = create_job(size, Path(directory))
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # otherwise the job could reuse resident pages that are already free
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM; see proc_pid_clear_refs(5)
        start_megabytes = read_megabytes("VmRSS")
        start_time = time.process_time()
        run_job()
        return time.process_time() - start_time, read_megabytes("VmHWM") - start_megabytes


def measure_case(pool: ProcessPoolExecutor, name: str, scale: float, repeat_count: int) -> tuple[str, ...]:
    size = max(1, round(CASES[name].size * scale))
    sizes = size, FACTOR * size
    trials = [
        [pool.submit(measure_job, name, job_size, max(1, size // FACTOR)).result() for job_size in sizes]
        for _ in range(repeat_count)
    ]
    seconds, megabytes = np.min(trials, axis=0).T
    time_ratio = seconds[1] / seconds[0]
    memory_ratio = max(megabytes[1], MIN_MEGABYTES) / max(megabytes[0], MIN_MEGABYTES)
    return (
        name,
        "{:,} → {:,}".format(*sizes),
        "{:.3g} → {:.3g}".format(*seconds),
        format_ratio(time_ratio),
        "{:,.1f} → {:,.1f}".format(*megabytes),
        format_ratio(memory_ratio),
    )


def format_ratio(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio <= MAX_RATIO else f"**{ratio:.1f}×**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], metavar="WORD")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=1, help="the number of trials, of which the minimum is shown")
    parser.add_argument("--cores", type=int, default=1, help="the number of cores to use")
    options = parser.parse_args()
    # With more cores, simulated clients mask large uploads at the same time, which is a step in memory.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    names = [name for name in CASES if any(word in name for word in options.words)]
    # Each job gets a new process, forked from one that has done nothing but the slow imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.timing.growth_cases", "torch._dynamo"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = (measure_case(pool, name, options.scale, options.repeats) for name in names)
        print_table(["Case", "Sizes", "CPU, s", "Ratio", "Peak memory, MB", "Ratio"], rows)


if __name__ == "__main__":
    main()
