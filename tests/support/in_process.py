"""A deployment whose coordinator and sites run in the test's process, and crashes to inject into it."""

import asyncio
import shutil
from contextlib import ExitStack

import pytest

from secagg.fl import RoundRecord, Site, load_config
from secagg.fl.audit.log import AuditLog, AuditLogReader
from secagg.fl.cli.site_resources import SiteResources
from secagg.fl.client.callbacks import AuditCallback
from secagg.fl.config.site import load_site_settings
from secagg.fl.server.durability import RESUME_ENTRY_KINDS, open_durable_coordinator
from tests.support.clocks import SkippingClock
from tests.support.deployment import COORDINATOR, NAMES, Deployment, create_regression_task

_COORDINATOR_DP = "security.differential_privacy={enabled: true, target_epsilon: 8, spare_rounds: 2}"
_SITE_BUDGET = "policy.privacy={unit: client, epsilon: 8, step_seconds: 60}"


class _InjectedCrash(Exception):
    pass


class InProcessDeployment(Deployment):
    """Uses the files of a `Deployment`, and starts no process."""

    def __init__(self, directory, private=True):
        super().__init__(directory)
        self.coordinator_overrides = ["aggregation.num_rounds=3"]
        self.site_overrides = []
        self.create_task = create_regression_task
        if private:
            self.coordinator_overrides.append(_COORDINATOR_DP)
            self.site_overrides.append(_SITE_BUDGET)

    def open_coordinator(self, stack, *settings, task=None, roster=None):
        """Return a durable coordinator, whose log `stack` closes. It resumes from the checkpoint if there is one."""
        config = load_config(self.config, [*self.coordinator_overrides, *settings])
        roster = roster or self.roster
        log = stack.enter_context(AuditLog(self.get_log_path(COORDINATOR), roster, retained_kinds=RESUME_ENTRY_KINDS))
        return open_durable_coordinator(config, roster, task or self.create_task(), log)

    def open_resources(self, name, *settings):
        return SiteResources.open(self._load_site_settings(name, *settings))

    def train(self, *settings, prepare=lambda coordinator: None, names=None):
        """Run the coordinator and the sites in `names`, by default the roster, to the end, and return the summary."""

        async def run_parties(coordinator, sites):
            async with coordinator.create_hub("127.0.0.1", 0) as hub:
                summary, *_ = await asyncio.gather(coordinator.run(hub), *(site.join(hub.url) for site in sites))
                return summary

        with ExitStack() as stack:
            coordinator = self.open_coordinator(stack, *settings)
            prepare(coordinator)
            sites = [self._open_site(stack, name, seed) for seed, name in enumerate(names or self.roster.names)]
            return asyncio.run(run_parties(coordinator, sites))

    def train_until_event(self, should_crash):
        """Train, and crash the coordinator at the first event for which `should_crash` is true."""

        def handle_event(event):
            if should_crash(event):
                raise _InjectedCrash

        with pytest.raises(_InjectedCrash):
            self.train(prepare=lambda coordinator: coordinator.listeners.append(handle_event))

    def train_until_round(self, last_round):
        self.train_until_event(lambda event: isinstance(event, RoundRecord) and event.round == last_round)

    def train_and_restore_backup(self, backup_round, last_round):
        """Train until `last_round`, then restore the coordinator's output directory as of `backup_round`."""
        output_directory = self.get_log_path(COORDINATOR).parent
        backup_directory = self.directory / "backup"
        self.train_until_round(backup_round)
        shutil.copytree(output_directory, backup_directory)
        self.train_until_round(last_round)
        shutil.rmtree(output_directory)
        shutil.copytree(backup_directory, output_directory)

    def count_uploads(self):
        """Return the number of uploads in each site's audit log, in the order of `NAMES`."""
        logs = [AuditLogReader(self.get_log_path(name)) for name in NAMES]
        return [sum(entry["kind"] in ("model", "plaintext") for entry in log) for log in logs]

    def _load_site_settings(self, name, *settings):
        return load_site_settings(self.get_settings_path(name), [*self.site_overrides, *settings])

    def _open_site(self, stack, name, seed):
        resources = stack.enter_context(self.open_resources(name))
        return Site(
            resources.identity,
            resources.roster,
            resources.store,
            self.create_task(seed=seed),
            self._load_site_settings(name).policy,
            clock=SkippingClock(),
            callbacks=[AuditCallback(resources.log)],
        )
