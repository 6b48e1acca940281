"""A round's aggregate, and what a run reports: a record of each round, and a summary at the end."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from secagg.dp import Guarantee
from secagg.encoding.tensors import Array
from secagg.fl.disclosure import NO_PRIVACY_SUMMARY
from secagg.planning.plans import MALICIOUS

if TYPE_CHECKING:
    from torch import Tensor

_STOP_CAUSES = {"budget": ", stopped at the privacy budget", "early": ", stopped early"}


def describe_run_privacy(guarantee: Guarantee | None) -> str:
    """Return the privacy statement of a run, given the coordinator's `guarantee`, which is None without DP."""
    if guarantee is None:
        return NO_PRIVACY_SUMMARY
    if guarantee.server != MALICIOUS:
        return str(guarantee)
    return f"{guarantee}; against a server that cheats, only a site's own budget enforces this"


@dataclass(frozen=True)
class AggregationResult:
    """The weighted mean of some sites' uploads.

    Attributes:
        included: The names of the sites in the mean.
        weight: Their total weight.
        error_bound: The encoding's bound on each value, noise included, if one is known.
        mean: The flat change under "update". Without DP, also "statistics", "counters", "steps" and "loss".
        norm: In a quantized round, approximately the largest weighted norm of an update.
    """

    included: list[str]
    weight: int
    error_bound: float | None
    mean: dict[str, Array] = field(repr=False)
    norm: float = 0.0


@dataclass
class RoundRecord:
    """One attempt at a training round.

    Attributes:
        round: The training round's number, from 1.
        number: The protocol's round number, which is new for each attempt.
        cohort: The sites that were asked.
        included: The sites whose updates are in the mean.
        missing: For each dropout, the phase in which it did not reply.
        aborted: The cause, if the attempt gave no update.
        seconds: The duration of the attempt.
        phase_seconds: The duration of each phase.
        bytes_in: The bytes received from sites.
        bytes_out: The bytes sent to sites.
        error_bound: The bound on each sent value of the mean, relative to updates clipped to `clip_norm`.
        training_loss: The sites' mean training loss, without DP.
        loss: The loss on the coordinator's test set, or else on those of the sites, if the model was evaluated.
        accuracy: The accuracy on the same data, from 0 to 1, if it applies.
        epsilon: The largest ε of any site in this run so far, under DP.
        model_digest: The SHA-256 of the model after the round, as it is sent: with a digest in place of its constants.
        clip_norm: The clipping norm, under DP.
        metrics: The loss, the accuracy and the task's metrics on the coordinator's test set, by name.
        site_metrics: The same on the pooled test sets of the sites.
        evaluation_number: The protocol's round number of the evaluation at the sites, if one was attempted.
    """

    round: int
    number: int
    cohort: list[str] = field(default_factory=list)
    included: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    aborted: str | None = None
    seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    bytes_in: int = 0
    bytes_out: int = 0
    error_bound: float | None = None
    training_loss: float | None = None
    loss: float | None = None
    accuracy: float | None = None
    epsilon: float | None = None
    model_digest: str | None = None
    clip_norm: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    site_metrics: dict[str, float] = field(default_factory=dict)
    evaluation_number: int | None = None


@dataclass(frozen=True)
class Summary:
    """The outcome of a training run. `str(summary)` is the text that the commands print.

    Attributes:
        rounds: The number of completed rounds.
        stopped: "finished"; "budget" if a privacy budget ended the run; or "early" after early stopping or a request.
        accuracy: The final accuracy, from 0 to 1, on the coordinator's test set or else on those of the sites.
        loss: The final loss on the same data, if there is any.
        privacy: The guarantee of the site that has spent most in this run; None without DP.
        site_epsilons: Each site's ε in this run.
        exposure: A sentence on what the coordinator learns from a round.
        model_digest: The SHA-256 of the final model's whole `state_dict`, as safetensors.
        history: The record of each attempt.
        unverified_sites: Sites that have not reported their upload count since a restart. Their ε is the whole run's.
        metrics: The final loss, accuracy and task's metrics on the coordinator's test set, by name.
        site_metrics: The same on the pooled test sets of the sites.
        best_round: The round with the best value of the monitored metric, if any round was evaluated.
        best_weights: The `state_dict` of that round.
    """

    rounds: int
    stopped: str
    accuracy: float | None
    loss: float | None
    privacy: Guarantee | None
    site_epsilons: dict[str, float]
    exposure: str
    model_digest: str
    history: list[RoundRecord] = field(repr=False)
    unverified_sites: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    site_metrics: dict[str, float] = field(default_factory=dict)
    best_round: int | None = None
    best_weights: dict[str, Tensor] | None = field(default=None, repr=False, compare=False)

    @property
    def privacy_statement(self) -> str:
        """The guarantee and its conditions, or what the coordinator can learn without one."""
        statement = describe_run_privacy(self.privacy)
        if names := ", ".join(self.unverified_sites):
            statement += f"; ε assumes every planned round for sites with no upload count since a restart: {names:.300}"
        return statement

    @property
    def unrecorded_round_count(self) -> int:
        """Completed rounds that `history`, and so every total, leaves out: those before a resume without a log."""
        return max(0, self.rounds - sum(record.aborted is None for record in self.history))

    @property
    def epsilon(self) -> float | None:
        """The ε of `privacy`; None without DP."""
        return self.privacy.epsilon if self.privacy else None

    def as_json(self) -> dict[str, object]:
        """Convert the summary to the last line of `--json`.

        Returns:
            The figures by name, without `history` and `best_weights`.
        """
        figures = {key: value for key, value in vars(self).items() if key not in ("history", "privacy", "best_weights")}
        privacy: dict[str, object] = dict.fromkeys(("epsilon", "delta", "unit", "trust"))
        if self.privacy:
            privacy = asdict(self.privacy) | {"trust": self.privacy.trust}
        notes = {"privacy": self.privacy_statement, "unrecorded_round_count": self.unrecorded_round_count}
        return figures | privacy | notes | self._compute_totals()

    def __str__(self) -> str:
        totals = self._compute_totals()
        stop_cause = _STOP_CAUSES.get(self.stopped, "")
        data = "the sites' test sets" if self.site_metrics and not self.metrics else "the test set"
        user_metrics = {name: value for name, value in self.metrics.items() if name not in ("loss", "accuracy")}
        lines = {
            "rounds": f"{self.rounds}{stop_cause} "
            f"({totals['aborted']} aborted, {totals['dropouts']} dropouts, {totals['seconds']:.1f} s)",
            "accuracy": None if self.accuracy is None else f"{self.accuracy:.1%} on {data}",
            "loss": None if self.loss is None or not math.isfinite(self.loss) else f"{self.loss:.4g} on {data}",
            "metrics": _format_metrics(user_metrics),
            "at sites": _format_metrics(self.site_metrics),
            "best": self.best_round and f"round {self.best_round}",
            "secrecy": self.exposure,
            "privacy": self.privacy_statement,
            "uploads": f"{totals['bytes_in'] / 1e6:.3g} MB",
            "totals": self.unrecorded_round_count and f"omit {self.unrecorded_round_count} rounds before the resume",
            "model": f"sha256 {self.model_digest}",
        }
        return "\n".join(f"{label:<9} {text}" for label, text in lines.items() if text)

    def _compute_totals(self) -> dict[str, float]:
        return {
            "aborted": sum(record.aborted is not None for record in self.history),
            "dropouts": sum(len(record.missing) for record in self.history),
            "seconds": sum(record.seconds for record in self.history),
            "bytes_in": sum(record.bytes_in for record in self.history),
        }


def _format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
