"""The coordinator's upper bound on what each site has spent in a run."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from secagg.dp import Guarantee
from secagg.errors import RoundAborted, format_names
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.queries import StepCounts, UploadCountQuery
from secagg.fl.rounds.requests import RunSchedule
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Phase

_logger = logging.getLogger(__name__)


class BudgetTracker:
    """Interprets the round counts in `progress`. Without DP, every site always has budget."""

    def __init__(self, run_plan: RunPlan, roster: Roster, progress: Progress) -> None:
        self._run_plan = run_plan
        self._roster = roster
        self._progress = progress
        self._round_limits: dict[str, int] = {}  # for each site that was asked: the count at which its budget ends

    @property
    def has_run_ended(self) -> bool:
        """Whether all rounds are completed, or too few sites have budget for another."""
        is_complete = self._progress.completed_rounds >= self._run_plan.config.aggregation.num_rounds
        return is_complete or not self._has_enough_sites()

    def list_sites_with_budget(self) -> list[str]:
        """Return the sites that can be charged for another round."""
        max_count = self._run_plan.rounds_per_site if self._run_plan.config.unit else 1
        counts = self._progress.charged_round_counts
        exhausted_sites = self._progress.exhausted_sites
        return [name for name in self._roster.names if counts[name] < max_count and name not in exhausted_sites]

    def mark_exhausted_sites(self, refusing_sites: Iterable[str] = ()) -> None:
        """Exclude the sites that refused a round for their budget, and those that have used the steps they reported."""
        counts = self._progress.charged_round_counts
        self._progress.exhausted_sites.update(
            refusing_sites,
            (
                name
                for name, limit in self._round_limits.items()
                if limit <= counts[name] < self._run_plan.rounds_per_site
            ),
        )

    def describe_exhausted_sites(self) -> str:
        """Return the names of the sites that cannot be charged for another round."""
        return format_names(sorted(set(self._roster.names).difference(self.list_sites_with_budget())))

    def compute_max_guarantee(self) -> Guarantee | None:
        """Return the guarantee of the site that may have spent most, or None without DP."""
        return self._run_plan.compute_guarantee(max(self._get_round_bounds().values()))

    def compute_site_epsilons(self) -> dict[str, float]:
        """Return an upper bound on each site's ε. Without DP it is empty."""
        guarantees = {name: self._run_plan.compute_guarantee(count) for name, count in self._get_round_bounds().items()}
        return {name: guarantee.epsilon for name, guarantee in guarantees.items() if guarantee}

    def prepare_resume(self) -> None:
        """Distrust the saved counts of an unfinished run, which may have continued after they were saved."""
        if not self._progress.completed_rounds or self._has_enough_sites():
            self._progress.exhausted_sites.clear()  # these sites may have raised their budgets
        if self._run_plan.config.unit and not self.has_run_ended:
            self._progress.unverified_sites = self._list_counted_sites()

    def create_query(self, connected: Iterable[str]) -> UploadCountQuery | None:
        """Return a query for the `connected` sites that are unverified or were never asked, or None without any."""
        config = self._run_plan.config
        names = set(self._progress.unverified_sites)
        if config.unit and config.is_secure and not self.has_run_ended:  # a site with a budget refuses plaintext
            names.update(self._roster.names - self._round_limits.keys())
        names.intersection_update(connected)
        if not names or not config.unit:
            return None
        max_count = self._run_plan.rounds_per_site
        self._round_limits = dict.fromkeys(names, max_count) | self._round_limits
        privacy = config.security.differential_privacy
        noise_multiplier = float(self._run_plan.noise_multiplier)
        sampling_rate = float(config.sampling_rate or 1)
        schedule = RunSchedule(config.unit, noise_multiplier, sampling_rate, max_count, privacy.target_delta)
        known_counts = {name: self._progress.charged_round_counts[name] for name in names}
        return UploadCountQuery(self._progress.run_id, known_counts, schedule)

    def apply_reported_counts(self, reported_counts: Mapping[str, StepCounts]) -> dict[str, int]:
        """Mark the sites in `reported_counts` as verified, and return the upload counts that this raised."""
        progress = self._progress
        max_count = self._run_plan.rounds_per_site
        # A false report can only exclude its own site, and raise the reported ε to that of the whole run.
        counts = {name: min(report.used, max_count) for name, report in reported_counts.items()}
        raised_counts = {name: count for name, count in counts.items() if count > progress.charged_round_counts[name]}
        progress.charged_round_counts |= Counter(raised_counts)
        progress.unverified_sites = [name for name in progress.unverified_sites if name not in reported_counts]
        steps_left = {name: report.left for name, report in reported_counts.items()}
        for name, count in steps_left.items():
            self._round_limits[name] = min(progress.charged_round_counts[name] + count, max_count)
        self.mark_exhausted_sites()
        self._warn_about_short_budgets(steps_left)
        return raised_counts

    def select_verified_sites(self, available: list[str]) -> list[str]:
        """Return the `available` sites whose counts are verified, or raise `RoundAborted` if they are too few."""
        verified = sorted(set(available).difference(self._progress.unverified_sites))
        min_count = self._run_plan.min_available
        if len(verified) < min_count:
            names = ", ".join(sorted(set(available).difference(verified)))
            raise RoundAborted(Phase.ADVERTISE, len(verified), min_count, f"no upload count came from {names:.300}")
        return verified

    def _has_enough_sites(self) -> bool:
        return len(self.list_sites_with_budget()) >= self._run_plan.min_available

    def _warn_about_short_budgets(self, steps_left: Mapping[str, int]) -> None:
        needed_count = self._run_plan.config.aggregation.num_rounds - self._progress.completed_rounds
        short_sites = [f"{name}: {count}" for name, count in steps_left.items() if count < needed_count]
        if short_sites:
            _logger.warning(
                "%d rounds remain, and some sites have the privacy budget for fewer: %.300s",
                needed_count,
                ", ".join(short_sites),
            )

    def _list_counted_sites(self) -> list[str]:
        """Return the roster, and then the sites that may have uploaded before they were removed from it."""
        charged_sites = +self._progress.charged_round_counts
        return list(dict.fromkeys([*self._roster.names, *charged_sites, *self._progress.unverified_sites]))

    def _get_round_bounds(self) -> dict[str, int]:
        """Return the maximum number of DP rounds to which each site can have uploaded."""
        unverified_sites = set(self._progress.unverified_sites)
        counts = self._progress.charged_round_counts
        return {
            name: self._run_plan.rounds_per_site if name in unverified_sites else counts[name]
            for name in self._list_counted_sites()
        }
