"""A round of `serve` and `join` processes over TLS, against Flower's SecAgg+ in one process.

Ours includes the network, the download of the model, the stores, the checkpoint and the audit logs. Flower's includes
its serialisation but no network or disk, so it is a lower bound for a Flower deployment. Neither side trains.
"""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from secagg.fl import Task
from tests.support.deployment import COORDINATOR, NAMES, Deployment, Party

# sites, values, Flower's threshold, and the number of timed rounds
CASES = [(5, 100_000, 4, 40), (5, 1_000_003, 4, 20), (10, 1_000_003, 7, 20), (5, 11_700_000, 4, 5)]
SETTINGS = {"defaults": [], "one message": ["security.secure_aggregation.dropouts=0"]}
WARM_UP_ROUNDS = 3


def create_task(inputs: str, seed: str = "0") -> Task:
    """Return a model of `inputs` values, whose training adds a fixed vector."""
    torch.set_num_threads(1)
    model = torch.nn.Linear(int(inputs), 1, bias=False)
    update = torch.randn(model.weight.shape, generator=torch.Generator().manual_seed(int(seed))) / 100

    def add_update(model: torch.nn.Linear, training_round: object) -> None:
        model.weight.data += update

    return Task(model, TensorDataset(torch.zeros(1, 1)), fit=add_update)


def measure_deployment(site_count: int, value_count: int, round_count: int, settings: list[str]) -> float:
    """Return the mean CPU seconds of all processes in a round."""
    cpu_seconds = []

    def record_cpu_time(party: Party, event: dict) -> None:
        if party.name == COORDINATOR and event.get("event") == "round":
            cpu_seconds.append(sum(sum(psutil.Process(other.pid).cpu_times()[:2]) for other in deployment.parties))

    task_setting = f"task.function={__spec__.name}:create_task"
    total_count = WARM_UP_ROUNDS + round_count
    with tempfile.TemporaryDirectory() as directory_name, Deployment(Path(directory_name), value_count) as deployment:
        deployment.change_roster(new_keys=[chr(ord("a") + index) for index in range(len(NAMES), site_count)])
        deployment.serve(task_setting, f"aggregation.num_rounds={total_count + 1}", *settings)
        for name in deployment.identities:
            deployment.join(name, task_setting)
        deployment.run_until(lambda: len(cpu_seconds) == total_count, record_cpu_time)
    return (cpu_seconds[-1] - cpu_seconds[WARM_UP_ROUNDS - 1]) / round_count


def iterate_rows(cases: list[tuple[int, int, int, int]]) -> Iterator[tuple[object, ...]]:
    from benchmarks.timing import flower_adapter, flower_secagg  # the parties import this module, and need no Flower

    logging.getLogger("flwr").setLevel(logging.ERROR)
    for site_count, value_count, threshold, round_count in cases:
        arguments = (site_count, value_count, site_count, threshold, 0, flower_adapter.SerializingGrid)
        flower_seconds = min(flower_secagg.time_round(*arguments)["total_s"] for _ in range(2))
        times = [measure_deployment(site_count, value_count, round_count, settings) for settings in SETTINGS.values()]
        cells = (f"{seconds:.3g} ({flower_seconds / seconds:.1f}×)" for seconds in times)
        yield f"{site_count} × {value_count:,}", flower_seconds, *cells


if __name__ == "__main__":
    print_table(["sites × values", "Flower's SecAgg+, CPU s", *SETTINGS], iterate_rows(CASES))
