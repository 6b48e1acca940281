"""The studies in a site's ledger, as `secagg ledger` and the privacy statement list them."""

from datetime import UTC, datetime
from typing import NamedTuple

from secagg.dp import Account, Guarantee
from secagg.dp.budget.studies import StudyRun


class StudySummary(NamedTuple):
    """One study. `cost` is the guarantee for what it added to the ledger, without the other studies."""

    name: str
    cost: Guarantee
    runs: list[StudyRun]

    @property
    def steps_used(self) -> int:
        return sum(run.steps_used for run in self.runs)

    @property
    def first_date(self) -> str | None:
        """The UTC date of the first charge, or None if a run precedes the ledger's dates."""
        return _format_date(min(run.first_time or 0 for run in self.runs))

    @property
    def last_date(self) -> str | None:
        return _format_date(max(run.last_time or 0 for run in self.runs))

    def format_dates(self) -> str:
        if not self.first_date:
            return f"until {self.last_date}" if self.last_date else "dates not recorded"
        return self.first_date if self.first_date == self.last_date else f"{self.first_date} to {self.last_date}"

    def format_runs(self) -> list[str]:
        """Return a line with the steps and the parameters of each run."""
        return list(map(_format_run, self.runs))


def list_studies(account: Account) -> list[StudySummary]:
    """Return the studies of `account`, in order of their first charge."""
    studies = {name: StudySummary(name, cost, []) for name, cost in account.compute_study_costs().items()}
    for run in account.studies:
        studies[run.name].runs.append(run)
    return list(studies.values())


def _format_run(run: StudyRun) -> str:
    noise = "not recorded" if run.noise_multiplier is None else f"{run.noise_multiplier:.4g}"
    if run.planned_steps is None:
        text = f"{run.steps_used:,} round{'s' * (run.steps_used != 1)}, minimum noise multiplier {noise}"
    else:
        text = f"{run.steps_used:,} of {run.planned_steps:,} steps, noise multiplier {noise}"
        text += f", sampling rate {run.sampling_rate:.4g}"
    return f"{text} ({run.kind})" if run.kind else text


def _format_date(time: int) -> str | None:
    return datetime.fromtimestamp(time, UTC).date().isoformat() if time else None
