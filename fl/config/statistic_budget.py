"""Divides a run's ε between its training steps and its statistics, as a ledger prices them (specs/statistics.md §6)."""

import math
from dataclasses import dataclass
from functools import lru_cache

from secagg.dp import Guarantee, noise_for
from secagg.dp.budget.account import Account, LedgerBudget
from secagg.dp.budget.costs import LOSS_UNIT, MAX_NOISE_MULTIPLIER, RECORD, RunCost
from secagg.planning.plans import Plan

_SHARE_OF_TRAINING_LOSS = 0.15  # μ² of all statistics, over that of training
_INITIAL_TRAINING_SHARE = 0.9  # of ε
_CALIBRATION_MARGIN = 0.995


@dataclass(frozen=True)
class StatisticBudget:
    """A run of DP-SGD at `sampling_rate` with `statistic_count` more releases, each a run of one step."""

    statistic_count: int
    sampling_rate: float
    delta: float

    def calibrate_training_noise(self, target_epsilon: float, steps: int) -> float:
        """Return a noise multiplier for training at which the whole run fits `target_epsilon`."""
        training_epsilon = target_epsilon * _INITIAL_TRAINING_SHARE
        while True:
            noise = noise_for(epsilon=training_epsilon, delta=self.delta, steps=steps, sampling_rate=self.sampling_rate)
            epsilon = self.compute_guarantee(noise, steps, None).epsilon
            if epsilon <= target_epsilon * (1 - 1e-6):  # another machine may differ in the last digits
                return noise
            training_epsilon *= max(target_epsilon / epsilon, 0.5) * _CALIBRATION_MARGIN

    def compute_statistic_noise(self, training_noise: float, steps: int) -> float:
        """Return the noise multiplier of each statistic."""
        if self.sampling_rate == 1:  # a ledger would let a statistic with more noise use up a training step
            return training_noise
        account = self._charge_run(training_noise, steps, MAX_NOISE_MULTIPLIER, None)
        training_loss = max(reservation.loss for reservation in account.reservations) * LOSS_UNIT
        return min(math.sqrt(self.statistic_count / (_SHARE_OF_TRAINING_LOSS * training_loss)), MAX_NOISE_MULTIPLIER)

    def compute_guarantee(self, training_noise: float, steps: int, plan: Plan | None) -> Guarantee:
        """Return what a new ledger has spent after the whole run."""
        return self._charge_run(training_noise, steps, self.compute_statistic_noise(training_noise, steps), plan).spent

    @lru_cache(maxsize=64)  # noqa: B019, since an instance is three numbers
    def _charge_run(self, training_noise: float, steps: int, statistic_noise: float, plan: Plan | None) -> Account:
        account = Account(RECORD, LedgerBudget(math.inf, self.delta))
        for index in range(self.statistic_count):
            account = account.apply_charge(RunCost(f"statistic {index}", statistic_noise, 1.0, 1, self.delta), plan)
        return account.apply_charge(RunCost("training", training_noise, self.sampling_rate, steps, self.delta), plan)
