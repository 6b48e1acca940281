"""What SecureDDP adds to a training step of plain DDP, with three gloo ranks on loopback."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import print_table
from secagg import Identity, Roster
from secagg.dp import SqliteStore
from secagg.fl.adapters.ddp import SecureDDP

RANK_COUNT = 3
STEP_COUNT = 20
REPEAT_COUNT = 3  # the two models alternate, so that both meet the same load
WARMUP_STEP_COUNT = 2  # DDP rebuilds its buckets after the first step
BATCH_SIZE = 128
WIDTHS = (50, 500, 1580)  # of four layers: 10 thousand, 1 million and 10 million parameters


def create_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())))


def time_training(model: nn.Module, width: int) -> tuple[float, float]:
    """Return the milliseconds per step after the warm-up: CPU time summed over the ranks, and wall time."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.randn(BATCH_SIZE, width, generator=torch.Generator().manual_seed(dist.get_rank()))
    for step in range(-WARMUP_STEP_COUNT, STEP_COUNT):
        if step == 0:
            cpu_start = time.process_time()
            wall_start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    cpu_seconds = torch.tensor(time.process_time() - cpu_start)
    wall_seconds = time.perf_counter() - wall_start
    dist.all_reduce(cpu_seconds)
    return 1000 * float(cpu_seconds) / STEP_COUNT, 1000 * wall_seconds / STEP_COUNT


def run_rank(rank: int, output_directory: Path, identities: list[Identity]) -> None:
    torch.set_num_threads(1)
    rendezvous_store = dist.FileStore(str(output_directory / "group"), RANK_COUNT)
    dist.init_process_group("gloo", store=rendezvous_store, rank=rank, world_size=RANK_COUNT)
    store = SqliteStore(output_directory / f"{rank}.db")
    rows = []
    for width in WIDTHS:
        plain_model = DistributedDataParallel(create_model(width))
        secure_model = SecureDDP(create_model(width), identities[rank], Roster.of(identities), store)
        timings = [[time_training(model, width) for model in (plain_model, secure_model)] for _ in range(REPEAT_COUNT)]
        (plain_cpu, plain_wall), (secure_cpu, secure_wall) = np.median(timings, axis=0).tolist()
        secure_weights = nn.utils.parameters_to_vector(secure_model.parameters()).detach()
        plain_weights = nn.utils.parameters_to_vector(plain_model.parameters()).detach()
        max_difference = float((secure_weights - plain_weights).abs().max())
        cpu_ratio = secure_cpu / plain_cpu
        wall_ratio = secure_wall / plain_wall
        rows.append((f"{len(secure_weights):,}", plain_cpu, secure_cpu, cpu_ratio, wall_ratio, max_difference))
    if rank == 0:
        print_table(("parameters", "DDP CPU ms", "SecureDDP CPU ms", "CPU ratio", "wall ratio", "weight gap"), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory_name:
        identities = [Identity.generate(f"site-{rank}") for rank in range(RANK_COUNT)]
        torch.multiprocessing.spawn(run_rank, (Path(directory_name), identities), RANK_COUNT)
