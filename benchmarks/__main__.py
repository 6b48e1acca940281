"""Run the timing benchmarks: `python -m benchmarks [NAME ...]`. Each module can also be run directly."""

import subprocess
import sys

BENCHMARK_NAMES = (
    "versus_flower",
    "interfaces",
    "scale",
    "growth",
    "deployment",
    "commands",
    "transport",
    "latency",
    "flower_adapter",
    "flower_supernodes",
    "nvflare_adapter",
    "local_training",
    "frozen_weights",
    "table_statistics",
    "ddp",
    "ray_executor",
    "accountants",
    "ledger",
    "opacus_accountant",
    "sampler",
    "clipping",
    "reply_times",
)

for name in sys.argv[1:] or BENCHMARK_NAMES:
    print(f"\n## {name}\n", flush=True)
    # One process per benchmark, so that none warms up the caches of another.
    subprocess.run([sys.executable, "-m", f"benchmarks.timing.{name}"], check=True)
