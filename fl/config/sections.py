"""The sections of the coordinator's settings, each with the checks of its own keys."""

from dataclasses import replace
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from secagg.dp.budget.studies import validate_study_name
from secagg.dp.mechanisms.record_level import MAX_GROUP_SIZE, MAX_RECORDS
from secagg.fl.config.loader import (
    Count,
    LocalPath,
    Positive,
    Section,
    UnitFraction,
    make_case_insensitive_validator,
)
from secagg.planning.plans import ThreatModel
from secagg.transport import Deadlines, Limits

ROBUST_ALGORITHMS = ("Krum", "TrimmedMean", "Median")
BuiltinAlgorithm = Literal["FedAvg", "FedProx", "FedAdam", "FedNova", "Krum", "TrimmedMean", "Median"]
Optimizer = Literal["SGD", "Adam"]
Selection = Literal["Uniform", "PowerOfChoice"]
Unit = Literal["client", "record", "group"]
ServerKind = Literal["malicious", "curious"]
Capacity = Annotated[int, Field(ge=1, le=MAX_RECORDS)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Momentum = BelowOne
StudyName = Annotated[str, AfterValidator(validate_study_name)]
NonNegativeInt = Annotated[int, Field(ge=0, le=1 << 40)]
_UNITS_BY_PRIVACY_KEY = {
    "sampling_rate": ("record", "group"),
    "epochs": ("record", "group"),
    "max_records": ("record",),
    "evaluations": ("record",),
    "normalization": ("record",),
    "max_loss": ("record",),
    "max_groups": ("group",),
    "max_group_size": ("group",),
}


def _validate_algorithm(value: object) -> object:
    """Accept the name of a built-in algorithm, or a `module:Class` reference."""
    if isinstance(value, str) and ":" in value:
        return value
    names = get_args(BuiltinAlgorithm)
    if value not in names:
        raise ValueError(f"expected one of {', '.join(names)}, or module:Class, not {value!r:.60}")
    return value


class Network(Section):
    ip: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8088
    max_message_size_bytes: Annotated[int, Field(ge=1 << 12, le=1 << 32)] = 1 << 20
    certificate: LocalPath | None = None
    key: LocalPath | None = None
    wait_seconds: Positive = 600
    phase_seconds: Positive = 60
    upload_seconds: Positive = 600
    silence_seconds: Positive = 40

    @property
    def deadlines(self) -> Deadlines:
        return replace(Deadlines.from_seconds(self.phase_seconds), upload=self.upload_seconds)

    @property
    def limits(self) -> Limits:
        return Limits(
            max_message_bytes=self.max_message_size_bytes,
            silence_seconds=self.silence_seconds,
            ping_seconds=self.silence_seconds / 4,
        )


class Aggregation(Section):
    algorithm: Annotated[
        str, BeforeValidator(_validate_algorithm), make_case_insensitive_validator(BuiltinAlgorithm)
    ] = "FedAvg"
    num_rounds: Count = 30
    max_retries: NonNegativeInt = 5
    evaluate_every: Count | None = None
    minimize: str | None = None
    maximize: str | None = None
    early_stopping_rounds: Count | None = None
    min_fit_clients: Count = 1
    min_available_clients: Count | None = None
    fraction_fit: UnitFraction = 1.0
    selection: Annotated[Selection, make_case_insensitive_validator(Selection)] = "Uniform"
    candidates: Count | None = None
    proximal_mu: Positive = 0.01
    server_learning_rate: Positive | None = None
    server_momentum: Momentum | None = None
    group_size: Annotated[int, Field(ge=2, le=4096)] = 4
    poisoned: NonNegativeInt = 1

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.minimize and self.maximize:
            raise ValueError("minimize and maximize each name the metric that selects the best round: set one")
        return self

    @property
    def monitored_metric(self) -> str:
        """The name of the metric that selects the best round."""
        return self.minimize or self.maximize or "loss"

    @property
    def min_row_count(self) -> int:
        """The number of groups or updates that a robust rule needs in order to tolerate `poisoned` of them."""
        return 2 * self.poisoned + (3 if self.algorithm == "Krum" else 1)


class LocalTraining(Section):
    epochs: Annotated[int, Field(ge=1, le=10_000)] = 3
    batch_size: Count = 32
    optimizer: Annotated[Optimizer, make_case_insensitive_validator(Optimizer)] = "SGD"
    learning_rate: Positive = 0.3
    learning_rate_decay: Annotated[float, Field(ge=0)] = 0
    momentum: Momentum = 0
    weight_decay: Annotated[float, Field(ge=0)] = 0
    balance_classes: bool = False
    time_budget_seconds: Positive | None = None

    def get_learning_rate(self, training_round: int) -> float:
        return self.learning_rate / (1 + self.learning_rate_decay * (training_round - 1))


class DifferentialPrivacy(Section):
    enabled: bool = False
    unit: Annotated[Unit, make_case_insensitive_validator(Unit)] = "client"
    noise_multiplier: Positive | None = None
    target_epsilon: Positive | None = None
    target_delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    l2_norm_clip: Positive = 1.0
    sampling_rate: UnitFraction | None = None
    max_records: Capacity | None = None
    max_groups: Capacity | None = None
    max_group_size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] | None = None
    epochs: Annotated[float, Field(gt=0, le=10_000)] | None = None
    spare_rounds: NonNegativeInt = 0
    evaluations: Annotated[int, Field(ge=1, le=100)] | None = None
    max_loss: Positive | None = None
    normalization: bool | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if "enabled" not in self.model_fields_set and self.model_fields_set:
            raise ValueError("set `enabled: true` or `enabled: false`")
        if self.enabled and not (self.noise_multiplier or self.target_epsilon):
            raise ValueError("give noise_multiplier or target_epsilon")
        if not self.enabled:
            return self
        for key, units in _UNITS_BY_PRIVACY_KEY.items():
            if getattr(self, key) is not None and self.unit not in units:
                raise ValueError(f"{key} goes with `unit: {units[0]}`")
        capacity = self.max_records or self.max_groups
        if self.unit != "client" and (self.sampling_rate is None) == (capacity is None):
            raise ValueError(
                f"`unit: {self.unit}` needs either sampling_rate or max_{self.unit}s, a public bound for one site, "
                "which gives the rate as local_training.batch_size divided by it"
            )
        if self.unit == "group" and self.max_group_size is None:
            raise ValueError("`unit: group` needs max_group_size, the most records that a step reads from one group")
        return self


class SecureAggregation(Section):
    enabled: bool = True
    server: Annotated[ServerKind, make_case_insensitive_validator(ServerKind)] = "malicious"
    colluders: NonNegativeInt | None = None
    dropouts: NonNegativeInt | None = None
    bound: Positive = 8.0
    min_examples: Count = 1
    max_examples: Count = 10**7

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(self.colluders, self.dropouts, self.server)


class Security(Section):
    differential_privacy: DifferentialPrivacy = DifferentialPrivacy()
    secure_aggregation: SecureAggregation = SecureAggregation()


class Compression(Section):
    bits: int | None = None
    keep: UnitFraction = 1.0
    prune: BelowOne = 0
    federated_dropout: BelowOne = 0
    threshold: Positive | None = None
    error_feedback: bool | None = None  # by default, on wherever it can work

    @property
    def is_sparse(self) -> bool:
        return self.keep < 1 or self.threshold is not None

    @property
    def is_enabled(self) -> bool:
        return bool(self.bits or self.is_sparse or self.prune or self.federated_dropout)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.bits not in (None, 8, 16):
            raise ValueError("bits must be 8 or 16; leave it out for full precision")
        if self.prune and self.federated_dropout:
            raise ValueError("prune and federated_dropout each decide which weights are trained: choose one")
        if self.error_feedback and not self.is_sparse:
            raise ValueError("error_feedback carries over what `keep` or `threshold` leaves unsent: set one of them")
        return self


class TaskSettings(Section):
    function: str | None = None
    arguments: dict[str, str] = Field(default_factory=dict)


class Simulation(Section):
    sites: Annotated[int, Field(ge=1, le=10_000)] | None = None
    alpha: Positive = 0.5
    seed: NonNegativeInt = 0
    dropout_rate: Annotated[float, Field(ge=0, le=1)] = 0.2
