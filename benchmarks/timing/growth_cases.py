"""The jobs that `growth` measures. Each function prepares the inputs of one size, and returns the job."""

import asyncio
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from benchmarks.common import generate_updates
from secagg import dp
from secagg.fl import Config, Site, SitePolicy, Summary, Task, cli, load_config
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.audit.log import AuditLog
from secagg.fl.client.callbacks import AuditCallback
from secagg.fl.keyfiles import load_roster, save_roster
from secagg.fl.report import write_report
from secagg.fl.server.durability import RESUME_ENTRY_KINDS, open_durable_coordinator

type Job = Callable[[], object]

CLIENT_COUNT = 5
SITE_NAMES = ("a", "b", "c")
FEATURE_COUNT = 32
DELTA = 1e-5
MAX_EPSILON = 50


class Case(NamedTuple):
    size: int  # the smaller of the two
    create_job: Callable[[int, Path], Job]


def generate_identities(count: int) -> list[secagg.Identity]:
    return [secagg.Identity.generate(f"site-{index}") for index in range(count)]


def run_command(*arguments: object) -> None:
    if status := cli.main(list(map(str, arguments))):
        raise RuntimeError(f"secagg {arguments[0]} exited with status {status}")


def run_rounds(
    identities: list[secagg.Identity],
    roster: secagg.Roster,
    stores: list[secagg.Store],
    encoding: secagg.Encoding,
    inputs: list[np.ndarray],
    round_count: int = 1,
) -> None:
    """Run rounds among `identities`. A noisy encoding is charged to a ledger in each store."""
    policies = [secagg.Policy(colluders=1, encodings=(type(encoding),))] * len(stores)
    if isinstance(encoding, dp.NoisyEncoding):
        ledgers = [dp.Ledger(store, unit="client", epsilon=MAX_EPSILON, delta=DELTA) for store in stores]
        policies = [dp.PrivatePolicy(ledger=ledger) for ledger in ledgers]
    updates = {identity.name: secagg.Update(values) for identity, values in zip(identities, inputs, strict=True)}
    for round_number in range(1, round_count + 1):
        clients = {
            identity.name: secagg.Client(identity, roster, store, policy)
            for identity, store, policy in zip(identities, stores, policies, strict=True)
        }
        server = secagg.Server(roster, encoding, round_number, cohort=clients, threat=secagg.ThreatModel(colluders=1))
        secagg.run_in_memory(server, clients, updates).mean  # noqa: B018


def create_plain_round(value_count: int, _: Path, weights: list[int] | None = None) -> Job:
    inputs = generate_updates(CLIENT_COUNT, value_count)
    return lambda: secagg.simulate_round(inputs, weights=weights).mean


def create_encoded_round(value_count: int, _: Path, create_encoding: Callable[[secagg.Layout], secagg.Encoding]) -> Job:
    inputs = generate_updates(CLIENT_COUNT, value_count)
    identities = generate_identities(CLIENT_COUNT)
    stores: list[secagg.Store] = [secagg.MemoryStore() for _ in identities]
    encoding = create_encoding(secagg.Layout.of(inputs[0]))
    return partial(run_rounds, identities, secagg.Roster.of(identities), stores, encoding, inputs)


def create_tensor_round(tensor_count: int, _: Path) -> Job:
    inputs = [
        {f"layer.{index}": part.copy() for index, part in enumerate(np.split(update, tensor_count))}
        for update in generate_updates(CLIENT_COUNT, 64 * tensor_count)
    ]
    return lambda: secagg.simulate_round(inputs).mean


def create_client_rounds(round_count: int, directory: Path) -> Job:
    identities = generate_identities(len(SITE_NAMES))
    stores: list[secagg.Store] = [dp.SqliteStore(directory / f"{name}.db") for name in SITE_NAMES]
    inputs = generate_updates(len(stores), 100)
    encoding = dp.ClientLevel(secagg.Layout.of(inputs[0]), 1.0, 100.0)
    return partial(run_rounds, identities, secagg.Roster.of(identities), stores, encoding, inputs, round_count)


def create_roster_round(client_count: int, directory: Path) -> Job:
    identities = generate_identities(max(client_count, CLIENT_COUNT))
    save_roster(directory / "roster.yaml", secagg.Roster.of(identities))
    cohort = identities[:CLIENT_COUNT]
    stores: list[secagg.Store] = [secagg.MemoryStore() for _ in cohort]
    inputs = generate_updates(CLIENT_COUNT, 100)
    encoding = secagg.FixedPoint(secagg.Layout.of(inputs[0]))
    return lambda: run_rounds(cohort, load_roster(directory / "roster.yaml"), stores, encoding, inputs)


def create_table_query(row_count: int, directory: Path, is_private: bool = False) -> Job:
    from benchmarks.timing.table_statistics import QUERY, write_table  # DuckDB's threads must start after the fork
    from secagg.fl.analytics import QueryPrivacy, compute_statistics

    paths = [directory / f"{name}.csv" for name in SITE_NAMES]
    for path in paths:
        write_table(path, row_count)
    return partial(compute_statistics, QUERY, paths, QueryPrivacy(1.0, DELTA) if is_private else None)


def create_ledger_runs(run_count: int, directory: Path) -> Job:
    layout = secagg.Layout.of([0.0])
    plan = secagg.plan(CLIENT_COUNT)

    def charge_and_list() -> None:
        ledger = dp.Ledger(dp.SqliteStore(directory / "state.db"), unit="record", epsilon=math.inf, delta=DELTA)
        for index in range(run_count):  # without sampling, since the time of an accountant would hide the ledger's
            run = dp.RecordLevel(layout, 1.0, 100, sampling_rate=1, steps=1, batch_size=1, run_id=str(index))
            ledger.charge(run.cost, plan)
        run_command("ledger", directory / "state.db")

    return charge_and_list


class _ParallelLayers(nn.Module):
    """A sum of linear layers. A chain of thousands would only compute denormals."""

    def __init__(self, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(FEATURE_COUNT, 2) for _ in range(layer_count))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(inputs) for layer in self.layers]).mean(0)


class Deployment:
    """What `secagg serve` and `secagg join` run, in one process and without waiting for fixed reply times."""

    def __init__(
        self, directory: Path, is_private: bool, round_count: int = 2, record_count: int = 20, tensor_count: int = 2
    ) -> None:
        torch.set_num_threads(1)
        self.directory = directory
        self._identities = [secagg.Identity.generate(name) for name in SITE_NAMES]
        self._roster = secagg.Roster.of(self._identities)
        save_roster(directory / "roster.yaml", self._roster)
        inputs = torch.randn(record_count, FEATURE_COUNT)
        data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
        self._task, *self._site_tasks = (
            Task(_ParallelLayers(math.ceil(tensor_count / 2)), data) for _ in range(1 + len(SITE_NAMES))
        )
        overrides = [f"aggregation.num_rounds={round_count}"]
        self._policy = SitePolicy(privacy="none")
        if is_private:
            settings = "enabled=true", "unit=record", "sampling_rate=0.2", "noise_multiplier=5"
            overrides += [f"security.differential_privacy.{setting}" for setting in settings]
            budget = {"unit": "record", "epsilon": MAX_EPSILON, "max_records": record_count}
            self._policy = SitePolicy.model_validate({"privacy": budget})
        self.config: Config = load_config(overrides=overrides)

    def train(self) -> Summary:
        return asyncio.run(self._run_parties())

    async def _run_parties(self) -> Summary:
        with ExitStack() as stack:
            log = AuditLog(self.directory / "audit.jsonl", self._roster, retained_kinds=RESUME_ENTRY_KINDS)
            coordinator = open_durable_coordinator(self.config, self._roster, self._task, stack.enter_context(log))
            sites = []
            for identity, task in zip(self._identities, self._site_tasks, strict=True):
                log = AuditLog(self.directory / identity.name / "audit.jsonl", self._roster, identity)
                callbacks = [AuditCallback(stack.enter_context(log))]
                store = dp.SqliteStore(log.path.with_name("state.db"))
                sites.append(
                    Site(identity, self._roster, store, task, self._policy, clock=StoppedClock(), callbacks=callbacks)
                )
            async with coordinator.create_hub("127.0.0.1", 0) as hub:
                summary, *_ = await asyncio.gather(coordinator.run(hub), *(site.join(hub.url) for site in sites))
        if summary.rounds != self.config.aggregation.num_rounds:
            raise RuntimeError(f"the run ended early:\n{summary}")
        return summary


def create_training(size: int, directory: Path, dimension: str, is_private: bool = False) -> Job:
    return Deployment(directory, is_private, **{dimension: size}).train


def create_audit(round_count: int, directory: Path) -> Job:
    Deployment(directory, True, round_count).train()
    return partial(run_command, "audit", "--roster", directory / "roster.yaml", *directory.rglob("audit.jsonl"))


def create_report(round_count: int, directory: Path) -> Job:
    """Repeat the records of a short run, since the fixed cost of the charts hides thousands of rounds."""
    deployment = Deployment(directory, True)
    summary = deployment.train()
    history = [replace(summary.history[-1], round=number) for number in range(1, round_count + 1)]
    summary = replace(summary, rounds=round_count, history=history)
    return partial(write_report, directory / "report.html", summary, deployment.config)


CASES = {
    "values: a round": Case(3_000_000, create_plain_round),
    "values: a weighted round": Case(3_000_000, partial(create_plain_round, weights=[1, 10, 100, 1000, 10_000])),
    "values: a round with DP": Case(
        3_000_000, partial(create_encoded_round, create_encoding=lambda layout: dp.ClientLevel(layout, 1.0, 1.0))
    ),
    "values: a round in 8 bits": Case(
        3_000_000, partial(create_encoded_round, create_encoding=lambda layout: secagg.Quantized(layout, 1e3))
    ),
    "tensors: a round": Case(5000, create_tensor_round),
    "tensors: training": Case(400, partial(create_training, dimension="tensor_count")),
    "tensors: record-level training": Case(100, partial(create_training, dimension="tensor_count", is_private=True)),
    "rows: statistics": Case(400_000, create_table_query),
    "rows: statistics with DP": Case(400_000, partial(create_table_query, is_private=True)),
    "rows: training": Case(2000, partial(create_training, dimension="record_count")),
    "rows: record-level training": Case(20_000, partial(create_training, dimension="record_count", is_private=True)),
    "rounds: clients with a ledger in SQLite": Case(10, create_client_rounds),
    "rounds: training with checkpoints, logs and ledgers": Case(
        15, partial(create_training, dimension="round_count", is_private=True)
    ),
    "rounds: `secagg audit` of that run": Case(15, create_audit),
    "rounds: the report": Case(20_000, create_report),
    "roster: load it, and run a round of five": Case(3000, create_roster_round),
    "ledger entries: charge each run, then `secagg ledger`": Case(100, create_ledger_runs),
}
