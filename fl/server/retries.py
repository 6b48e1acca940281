"""Decides which sites may be in the attempt after an aborted one, and when aborts end a run."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from secagg.errors import RoundAborted, format_names
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.retries import create_repeat_threat, list_summed_sites, partition_sites
from secagg.fl.rounds.train import CohortSample
from secagg.planning.plans import ThreatModel
from secagg.protocol.server import Server
from secagg.transport import Event, Hub, PhaseBegan, TransportError

_MAX_SUSPENDED_ATTEMPTS = 256
_REPEAT_RETRY_FACTOR = 10  # a retained sum has at most this many times `max_retries` retries in total
_RETENTION_ADVICE = (
    "An unused sum must be repeated with the same sites, or the difference would be one site's update: resume with all "
    "of them, or remove the missing ones from the roster"
)
_log = logging.getLogger(__name__)


class CohortRetention:
    """Keeps the sites of each sum without noise that may have been seen but was not used, also across a restart.

    The difference between that sum and a smaller cohort's sum for the same model would be one site's update.
    `on_retain` must save `progress.retained_sample`. It is called before the requests whose replies complete a sum.
    """

    def __init__(
        self, run_plan: RunPlan, progress: Progress, roster_names: Collection[str], on_retain: Callable[[], None]
    ) -> None:
        self._run_plan = run_plan
        self._config = run_plan.config
        self._progress = progress
        self._on_retain = on_retain
        self._guarded_sample: CohortSample | None = None
        self._is_grouped = False
        if removed_names := sorted(set(self._sample.cohort).difference(roster_names)):
            self._release_removed_sites(removed_names, roster_names)

    @property
    def cohort(self) -> list[str]:
        """The exact cohort of the next attempt, or [] if it may have any."""
        return [] if self.groups else self._sample.cohort

    @property
    def groups(self) -> list[list[str]]:
        """The groups of a robust rule that the next attempt must repeat exactly, or omit with all their sites."""
        return self._sample.groups

    @property
    def threat(self) -> ThreatModel:
        """The threat model of the next attempt. That of a retained cohort tolerates no dropout."""
        return create_repeat_threat(self._run_plan.threat) if self.cohort else self._run_plan.threat

    @property
    def _sample(self) -> CohortSample:
        return self._progress.retained_sample or CohortSample([])

    async def wait_for_cohort(self, hub: Hub) -> list[str]:
        """Return the retained cohort when all of its sites are connected, or raise `TransportError`."""
        return await _wait_for_sites(hub, len(self.cohort), self._config.network.wait_seconds, self.cohort)

    async def wait_for_groups(self, hub: Hub, available: list[str]) -> list[str]:
        """Return the `available` sites and later ones, once they form enough groups, or raise `TransportError`."""
        deadline = time.monotonic() + self._config.network.wait_seconds
        while self.groups and len(available) < len(hub.roster) and not self._has_enough_groups(self.groups, available):
            available = await _wait_for_sites(hub, len(available) + 1, max(deadline - time.monotonic(), 0))
        return available

    def release_cohort(self) -> None:
        """Allow any cohort. Call it with the change to the progress that uses the sum, so that both are saved."""
        self._progress.retained_sample = None

    @contextmanager
    def guard_round(self, sample: CohortSample, is_grouped: bool = False) -> Iterator[None]:
        """Retain the sites of each sum in the enclosed round until `release_cohort`, even if the round aborts."""
        self._guarded_sample = None if self.cohort or self._config.unit else sample
        self._is_grouped = is_grouped
        try:
            yield
        finally:
            self._guarded_sample = None

    def handle_event(self, event: Event) -> None:
        """Retain a guarded sum's sites when its last phase begins, since a crash may follow the replies."""
        if not (self._guarded_sample and isinstance(event, PhaseBegan) and isinstance(event.machine, Server)):
            return
        names = list_summed_sites(event.machine)
        if not names or names in self.groups:
            return
        groups = [*self.groups, names] if self._is_grouped else []
        cohort = sorted([*self._sample.cohort, *names])
        self._progress.retained_sample = replace(self._guarded_sample, cohort=cohort, groups=groups)
        self._on_retain()

    def add_advice(self, abort: RoundAborted) -> None:
        """Add to the `abort` that ends a run how to continue, if a restart would need the same sites."""
        if self._progress.retained_sample:
            abort.cause += f". {_RETENTION_ADVICE}"

    def _has_enough_groups(self, retained_groups: list[list[str]], names: Collection[str]) -> bool:
        complete_groups, free_names = partition_sites(retained_groups, names)
        group_count = len(complete_groups) + self._run_plan.get_group_count(len(free_names))
        return group_count >= self._config.aggregation.min_row_count

    def _release_removed_sites(self, removed_names: list[str], roster_names: Collection[str]) -> None:
        """Release the cohort, or groups until `roster_names` form enough of them: first those of `removed_names`."""
        groups = sorted(self.groups, key=set(removed_names).isdisjoint)
        while groups and not self._has_enough_groups(groups, roster_names):
            del groups[0]
        if groups and len(groups) == len(self.groups):
            return  # the round omits the groups of `removed_names`
        _log.warning(
            "round %d is repeated without %s, which the roster no longer lists: delete any recording of this "
            "run's traffic, since the difference of the two sums would be their update",
            self._progress.completed_rounds + 1,
            format_names(removed_names),
        )
        self._progress.retained_sample = CohortSample(sorted(chain(*groups)), groups=groups) if groups else None


async def _wait_for_sites(hub: Hub, count: int, timeout: float, among: list[str] | None = None) -> list[str]:
    try:
        return await hub.wait_for(count, timeout, among=among)
    except TransportError as error:
        raise TransportError(f"{error}. {_RETENTION_ADVICE}") from None


class RetryTracker:
    """Applies `aggregation.max_retries`, and suspends the sites that abort one-message rounds under DP."""

    def __init__(self, run_plan: RunPlan, progress: Progress) -> None:
        self._run_plan = run_plan
        self._progress = progress
        self._attempt_count = 0
        self._failure_count = 0
        self._round_miss_counts = Counter[str]()  # in the attempts of this round that left a retained sum
        self._miss_counts = Counter[str]()
        self._suspended_until: dict[str, int] = {}
        self._spare_count = 0  # how many of the last attempt's sites a later one can do without

    def select_sites(self, available: list[str]) -> list[str]:
        """Return `available` without the sites that recently aborted a DP round, as far as enough remain."""
        self._attempt_count += 1
        suspended = [name for name in available if self._suspended_until.get(name, 0) >= self._attempt_count]
        spare_count = max(0, len(available) - self._run_plan.min_available)
        excluded = set(sorted(suspended, key=self._suspended_until.__getitem__, reverse=True)[:spare_count])
        self._spare_count = spare_count - len(suspended)
        return [name for name in available if name not in excluded]

    def record_attempt(self, abort: RoundAborted | None) -> None:
        """Record the outcome of an attempt, and raise `abort` if too many consecutive ones failed."""
        if abort is None:
            self._failure_count = 0
            self._round_miss_counts.clear()
            return
        config = self._run_plan.config
        if config.unit and self._run_plan.plan and self._run_plan.plan.is_one_message:
            self._suspend_sites(abort.missing)
            if abort.missing and len(abort.missing) <= self._spare_count:
                return  # the other sites continue without them
        self._failure_count += 1
        max_retries = config.aggregation.max_retries
        max_failure_count = max_retries
        missing_names = self._progress.last_record.missing.keys()
        # Any dropout aborts the repeat of a retained sum, so `max_retries` applies to each site separately.
        if self._progress.retained_sample and missing_names:
            self._round_miss_counts.update(missing_names)
            if names := sorted(name for name in missing_names if self._round_miss_counts[name] > max_retries):
                abort.cause += f"; {format_names(names)} missed {max_retries + 1} of this round's attempts"
            else:
                max_failure_count *= _REPEAT_RETRY_FACTOR
        if self._failure_count > max_failure_count:
            abort.cause += f"; aggregation.max_retries is {max_retries}"
            raise abort

    def _suspend_sites(self, names: tuple[str, ...]) -> None:
        """Each abort costs every site a step, so the suspension of a site doubles with each one that it causes."""
        self._miss_counts.update(names)
        for name in names:
            duration = min(2 ** (self._miss_counts[name] - 1), _MAX_SUSPENDED_ATTEMPTS)
            self._suspended_until[name] = self._attempt_count + duration
