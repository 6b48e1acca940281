"""The coordinator's settings as a whole, and the rules between sections. docs/configuration.md explains each key."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

from pydantic import model_validator

from secagg.fl.config.loader import (
    LocalPath,
    Section,
    load_settings,
)
from secagg.fl.config.sections import (
    ROBUST_ALGORITHMS,
    Aggregation,
    Compression,
    LocalTraining,
    Network,
    Security,
    Simulation,
    StudyName,
    TaskSettings,
)
from secagg.fl.storage.files import FilePath


class Config(Section):
    """The settings under `coordinator:`. The configuration reference explains each key.

    Attributes:
        study: The name under which the sites' ledgers list this run.
        roster: The roster file.
        output: The run's output directory.
        initial_weights: A safetensors file with the weights from which a new run starts.
        task: The function that creates the model, and its arguments.
        network: The address, TLS files and timeouts.
        aggregation: The algorithm, the number of rounds and the cohorts.
        local_training: What each site does in a round.
        security: Secure aggregation and differential privacy.
        compression: How uploads are reduced.
        simulation: The sites and data split of a simulation.
    """

    study: StudyName = ""
    roster: LocalPath | None = None
    output: LocalPath | None = None
    initial_weights: LocalPath | None = None
    task: TaskSettings = TaskSettings()
    network: Network = Network()
    aggregation: Aggregation = Aggregation()
    local_training: LocalTraining = LocalTraining()
    security: Security = Security()
    compression: Compression = Compression()
    simulation: Simulation = Simulation()

    @property
    def is_secure(self) -> bool:
        """Whether updates are summed by secure aggregation, and not sent in plaintext."""
        return self.security.secure_aggregation.enabled

    @property
    def unit(self) -> str | None:
        """What DP protects, or None without it."""
        privacy = self.security.differential_privacy
        return privacy.unit if privacy.enabled else None

    @property
    def is_dp_sgd(self) -> bool:
        """Whether DP protects records or groups, so that a round is one noisy gradient step."""
        return self.unit not in (None, "client")

    @property
    def sampling_rate(self) -> float | None:
        """The probability that a step of DP-SGD includes a record or a group, or None without DP-SGD."""
        privacy = self.security.differential_privacy
        if not self.is_dp_sgd:
            return None
        capacity = privacy.max_records or privacy.max_groups
        return min(1.0, self.local_training.batch_size / capacity) if capacity else privacy.sampling_rate

    @property
    def is_robust(self) -> bool:
        """Whether the algorithm is Krum, TrimmedMean or Median."""
        return self.aggregation.algorithm in ROBUST_ALGORITHMS

    @property
    def has_error_feedback(self) -> bool:
        """Whether sites add the values that one round did not send to the next round."""
        is_possible = self.compression.is_sparse and not any(
            is_conflict for is_conflict, _ in self._iterate_feedback_conflicts()
        )
        return is_possible and self.compression.error_feedback is not False

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        for is_conflict, reason in self._iterate_conflicts():
            if is_conflict:
                raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _derive_round_count(self) -> Self:
        epochs = self.security.differential_privacy.epochs
        if not (epochs and self.sampling_rate):
            return self
        round_count = math.ceil(epochs / self.sampling_rate * (1 - 1e-12))
        if "num_rounds" in self.aggregation.model_fields_set and self.aggregation.num_rounds != round_count:
            raise ValueError(f"epochs={epochs:g} takes {round_count} rounds: remove either it or num_rounds")
        object.__setattr__(self, "aggregation", self.aggregation.model_copy(update={"num_rounds": round_count}))
        return self

    def _iterate_conflicts(self) -> Iterator[tuple[object, str]]:
        algorithm = self.aggregation.algorithm
        local = self.local_training
        is_plain_sgd = local.optimizer == "SGD" and not local.momentum
        if algorithm == "FedNova":
            yield self.unit, "FedNova needs each site's step count, which a site does not send under DP"
            yield not is_plain_sgd, "FedNova's step scaling is right only for SGD without momentum"
        if self.aggregation.selection == "PowerOfChoice":
            yield self.unit, "PowerOfChoice weighs sites unequally, which DP does not allow"
            yield self.is_robust, "PowerOfChoice is unbiased only for a mean, not for a robust rule"
        if self.is_robust:
            colluders = self.security.secure_aggregation.colluders
            yield self.unit and not self.is_secure, "central DP bounds a site's effect on a mean, not on a robust rule"
            yield (
                self.is_secure and colluders is None,
                "secure groups withstand few colluders: set `colluders` explicitly",
            )
        if self.is_dp_sgd:
            one_step = "record-level DP takes one gradient a round"
            yield (
                not self.is_secure,
                "record-level DP needs secure aggregation: a site adds only its share of the noise",
            )
            yield not is_plain_sgd, f"{one_step}: for momentum or Adam, use server_momentum or FedAdam"
            yield algorithm == "FedProx", f"{one_step}, so FedProx has no local drift to limit"
            yield local.balance_classes, "balance_classes would make each record's gradient depend on all the others"
            yield local.weight_decay, f"{one_step}, so there is no local training for weight_decay"
            yield (
                {"epochs", "time_budget_seconds"} & local.model_fields_set,
                f"{one_step}: drop epochs and time budgets, and set the run's epochs under differential_privacy",
            )
        is_too_long = (local.time_budget_seconds or 0) >= self.network.upload_seconds
        yield is_too_long, "time_budget_seconds must be below network.upload_seconds, or every site misses the deadline"
        yield from self._iterate_unused_settings()
        yield from self._iterate_compression_conflicts()

    def _iterate_unused_settings(self) -> Iterator[tuple[object, str]]:
        """A user who sets one of these expects a protection or a method that would not run."""
        aggregation = self.aggregation
        rules = "the algorithm Krum, TrimmedMean or Median"
        for key, is_used, requirement in (
            ("proximal_mu", aggregation.algorithm == "FedProx", "the algorithm FedProx"),
            ("candidates", aggregation.selection == "PowerOfChoice", "the selection PowerOfChoice"),
            ("group_size", self.is_robust, rules),
            ("poisoned", self.is_robust, rules),
        ):
            yield key in aggregation.model_fields_set and not is_used, f"{key} has no effect without {requirement}"

    def _iterate_compression_conflicts(self) -> Iterator[tuple[object, str]]:
        bits = self.compression.bits
        threshold = self.compression.threshold
        yield threshold and self.is_secure, "threshold is for plaintext only: a site's own mask would show. Use `keep`"
        yield (
            bits and not self.is_secure,
            "bits narrows the lanes of a secure sum: in plaintext use `keep` or `threshold`",
        )
        yield bits == 8 and self.unit, "8 bits cannot hold the noise of DP: use 16, at the client level"
        if self.is_dp_sgd:
            yield bits, "record-level DP bounds each record's own integers, which 16 bits are too coarse for"
            yield self.compression.federated_dropout, "record-level DP has no local training for federated_dropout"
        if self.compression.error_feedback:
            yield from self._iterate_feedback_conflicts()

    def _iterate_feedback_conflicts(self) -> Iterator[tuple[object, str]]:
        is_sampled = self.aggregation.fraction_fit < 1 or self.aggregation.selection == "PowerOfChoice"
        yield (
            is_sampled,
            "error_feedback needs the same sites in each round, or one site's remainder could be alone in the sum",
        )
        yield self.local_training.weight_decay, "weight_decay would shrink the remainders of error_feedback unequally"
        yield self.is_dp_sgd, "error_feedback would carry a record into rounds that did not sample it"


def load_config(path: FilePath | None = None, overrides: Iterable[str] = ()) -> Config:
    """Load the coordinator's settings.

    Args:
        path: A YAML file, or None for the defaults.
        overrides: Changes such as "aggregation.num_rounds=5", applied in order.

    Returns:
        The validated settings.

    Raises:
        InputError: The file cannot be read, or a setting is unknown, invalid or in conflict with another.
    """
    return load_settings(Config, "coordinator", path, overrides)
