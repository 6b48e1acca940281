"""A whole federation in one process: the real coordinator and sites, over WebSockets on loopback."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack, cast

import numpy as np
import torch

from secagg.dp import Clock
from secagg.errors import InputError, RoundAborted
from secagg.fl.client.callbacks import SiteCallback
from secagg.fl.client.participation import NoFinalModel
from secagg.fl.client.private_steps import PrivateSteps
from secagg.fl.client.record_check import validate_record_level_task
from secagg.fl.client.site import Site
from secagg.fl.client.task_check import validate_client_level_task
from secagg.fl.config.coordinator import Config
from secagg.fl.config.site_policy import build_simulation_policy
from secagg.fl.data import Data, get_record_count, is_split
from secagg.fl.event_loop import run_coroutine
from secagg.fl.gap import HeterogeneityGap
from secagg.fl.model_copy import copy_model, reject_gradients
from secagg.fl.partition import class_counts, split_task
from secagg.fl.rounds.results import RoundRecord, Summary
from secagg.fl.server.coordinator import Coordinator, Listener
from secagg.fl.storage.files import write_result
from secagg.fl.storage.output import AUDIT_LOG_FILE_NAME, REPORT_FILE_NAME
from secagg.fl.task import Task, load_task
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import PHASES, Buffer, Phase
from secagg.protocol.rounds import Round
from secagg.protocol.server import Server
from secagg.protocol.store import MemoryStore
from secagg.transport import ConnectionOptions, Event, OnEvent, PhaseBegan, Refused
from secagg.transport.descriptors import reserve_file_descriptors

DEFAULT_SITE_COUNT = 5
DEFAULT_TASK = "secagg.fl.tasks:digits"
_log = logging.getLogger(__name__)


class _SimulatedDropout(Exception):
    """A simulated site drops out of a round."""


class _DropoutCallback(SiteCallback):
    """Withholds the reply of each site in `dropout_phases` in its phase."""

    def __init__(self) -> None:
        self.dropout_phases: dict[str, Phase] = {}

    def on_reply(self, client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        if self.dropout_phases.get(client.identity.name) is phase:
            raise _SimulatedDropout


class SimulatedSite(Site):
    """Needs no privacy statement and has no fixed reply time. Subclass it to give sites other speeds or behaviour."""

    async def join(self, url: str, *, on_event: OnEvent | None = None, **options: Unpack[ConnectionOptions]) -> None:
        with suppress(NoFinalModel):  # a simulation's result is the coordinator's
            await super().join(url, on_event=on_event, **options)

    def _prepare_privacy(self, clock: Clock) -> PrivateSteps:
        """The coordinator is in this process, so there is nothing to hide from it."""
        return PrivateSteps()


def load_configured_task(config: Config) -> Task:
    """Return the config's task, or the digits. The simulation's seed fixes the model's initial weights."""
    torch.manual_seed(config.simulation.seed)
    return load_task(config.task.function or DEFAULT_TASK, config.task.arguments)


def create_site_tasks(config: Config, task: Task) -> list[Task]:
    """Return each simulated site's task: its part of `task.train`, and of a `task.test` that is a list."""
    settings = config.simulation
    if isinstance(task.train, Sequence) and is_split(task.train) and settings.sites not in (None, len(task.train)):
        raise InputError(f"the task has data for {len(task.train)} sites, not {settings.sites}")
    aggregation = config.aggregation
    default_count = max(DEFAULT_SITE_COUNT, aggregation.min_available_clients or 0, aggregation.min_fit_clients)
    site_tasks = split_task(task, settings.sites or default_count, settings.alpha, settings.seed)
    tests = task.test if isinstance(task.test, Sequence) and is_split(task.test) else [None] * len(site_tasks)
    if len(tests) != len(site_tasks):
        raise InputError(f"`test` has {len(tests)} data sets; expected one for each of the {len(site_tasks)} sites")
    return [replace(site_task, test=test) for site_task, test in zip(site_tasks, tests, strict=True)]


class Federation:
    """A coordinator and its simulated sites.

    Args:
        config: The run's settings.
        task: The model, which is trained in place, and the data to split among the sites.
        on_event: Receives the hub's events, the sites' refusals and each `RoundRecord`.
        site_type: The class of the sites.

    Raises:
        InputError: The settings do not suit the task.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        on_event: Listener = lambda event: None,
        site_type: type[SimulatedSite] = SimulatedSite,
    ) -> None:
        site_tasks = create_site_tasks(config, task)
        digit_count = len(str(len(site_tasks) - 1))
        identities = [Identity.generate(f"site-{index:0{digit_count}}") for index in range(len(site_tasks))]
        roster = Roster.of(identities)
        self.coordinator = Coordinator(config, roster, task, listeners=[self._handle_coordinator_event])
        if config.unit:  # the largest shard only, since a split may leave other sites too few records to train
            validate_task = validate_record_level_task if config.is_dp_sgd else validate_client_level_task
            largest_task = max(site_tasks, key=lambda site_task: get_record_count(cast(Data, site_task.train)))
            with reject_gradients(task.model):
                validate_task(
                    replace(largest_task, model=copy_model(task.model)), cast(Data, largest_task.train), Clock()
                )
        policy = build_simulation_policy(self.coordinator.run_plan)
        self._dropouts = _DropoutCallback()
        self.sites: dict[str, SimulatedSite] = {}
        for identity, site_task in zip(identities, site_tasks, strict=True):
            model = copy_model(task.model)
            site = site_type(identity, roster, MemoryStore(), replace(site_task, model=model), policy)
            site.callbacks.append(self._dropouts)
            self.sites[identity.name] = site
        self._on_event = on_event
        self._settings = config.simulation
        self._rng = np.random.default_rng(config.simulation.seed)
        self._site_error: Exception | None = None

    async def run(self) -> Summary:
        """Train over loopback connections.

        Returns:
            The coordinator's summary.

        Raises:
            RoundAborted: Too many consecutive attempts failed. If a site refused, its own error is raised instead.
        """
        site_count = len(self.sites)
        reserve_file_descriptors(2 * site_count, f"a simulation of {site_count} sites", 3 * site_count)
        async with self.coordinator.create_hub("127.0.0.1", 0) as hub:
            coordinator_task = asyncio.create_task(self.coordinator.run(hub))
            site_tasks = [
                asyncio.create_task(site.join(hub.url, on_event=self._handle_site_event))
                for site in self.sites.values()
            ]
            try:
                with reject_gradients(self.coordinator.task.model):
                    await asyncio.gather(coordinator_task, *site_tasks)
                return coordinator_task.result()
            except RoundAborted as abort:
                raise self._site_error or abort from None  # a deployment's coordinator never sees a site's error
            finally:
                for task in (coordinator_task, *site_tasks):
                    task.cancel()
                await asyncio.wait([coordinator_task, *site_tasks])

    def _handle_coordinator_event(self, event: Event | RoundRecord) -> None:
        if isinstance(event, PhaseBegan) and event.phase is Phase.ADVERTISE and isinstance(event.machine, Server):
            self._sample_dropout(event.machine.round)
        self._on_event(event)

    def _sample_dropout(self, secure_round: Round) -> None:
        dropout_phases = self._dropouts.dropout_phases
        for name in secure_round.names:
            dropout_phases.pop(name, None)
        if secure_round.plan.dropouts and self._rng.random() < self._settings.dropout_rate:
            phase = PHASES[self._rng.integers(len(PHASES))]
            dropout_phases[self._rng.choice(secure_round.names)] = phase

    def _handle_site_event(self, event: Event) -> None:
        if isinstance(event, Refused) and not isinstance(event.error, _SimulatedDropout):
            self._site_error = event.error
            self._on_event(event)


def run_federation(federation: Federation) -> Summary:
    """Run `federation`, and save its models in the config's `output`, if any, also when the run fails or is stopped."""
    coordinator = federation.coordinator
    output_directory = coordinator.config.output
    if output_directory and (output_directory / AUDIT_LOG_FILE_NAME).exists():
        raise InputError(f"{output_directory} belongs to a deployment: give the simulation another output")
    try:
        return run_coroutine(federation.run())
    finally:
        if output_directory and coordinator.progress.completed_rounds:
            coordinator.save_models(output_directory)


def write_simulation_report(
    output_directory: Path, federation: Federation, summary: Summary, gap: HeterogeneityGap | None = None
) -> Path:
    """Write the report and the chart of the split, and return the report's path."""
    from secagg.fl.report import charts, write_report  # only a run with an output needs their libraries

    counts = class_counts([site.data for site in federation.sites.values()])
    write_result(output_directory / "partition.svg", charts.plot_partition(counts))
    report_path = output_directory / REPORT_FILE_NAME
    write_report(report_path, summary, federation.coordinator.config, partition=counts, gap=gap)
    return report_path


def simulate(config: Config | None = None, task: Task | None = None) -> Summary:
    """Train a model among simulated sites.

    Args:
        config: The settings. By default there are five sites, and one drops out of some rounds. If `output` is
            set, that directory receives the models and the report.
        task: The model, which is trained in place, and its data. By default, the config's task or the digits.

    Returns:
        The outcome of the run.

    Raises:
        InputError: The settings do not suit the task, or `output` belongs to a deployment.
        StorageError: `output` cannot be written.
        BudgetExhausted: The budget ended the run before any round was completed.
        RoundAborted: Too many consecutive attempts failed.
    """
    if not isinstance(config, Config | None):
        raise InputError(f"config must be a result of load_config, not a {type(config).__name__}")
    if not isinstance(task, Task | None):
        raise InputError(f"task must be a secagg.fl.Task, not a {type(task).__name__}")
    config = config or Config()
    logged_causes: set[str] = set()

    def log_site_error(event: Event | RoundRecord) -> None:
        """The run goes on without a site that fails, so its error would otherwise be lost."""
        if isinstance(event, Refused) and event.error and str(event.error) not in logged_causes:
            logged_causes.add(str(event.error))
            _log.warning("%s refused a round: %s", event.site, event.error)

    federation = Federation(config, task or load_configured_task(config), log_site_error)
    summary = run_federation(federation)
    if config.output:
        write_simulation_report(config.output, federation, summary)
    return summary
