"""A client's privacy budget, as pure transitions on a frozen account (specs/ledger.md)."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

from secagg.dp.accounting.events import validate_delta
from secagg.dp.budget.costs import (
    CLIENT,
    MAX_LOSS,
    MAX_ROUNDS,
    SERVER_KINDS,
    TRUSTED,
    UNITS,
    Cost,
    Guarantee,
    RoundCost,
    RunCost,
    convert_loss_to_epsilon,
    format_upper_bound,
)
from secagg.dp.budget.reservations import (
    COMPOSED,
    EXACT,
    MAX_RUNS,
    MIGRATED,
    Reservation,
    allocate_slack,
    compute_composed_epsilon,
)
from secagg.dp.budget.studies import NO_LABEL, StudyLabel, StudyRun
from secagg.errors import BudgetExhausted, InputError, PolicyViolation
from secagg.planning.plans import MALICIOUS, Plan
from secagg.validation import validate_float, validate_int

_SLACK_POOL_FRACTION = 1 / 2  # of δ; it raises the ε of Gaussians by 4%, and lowers that of runs with little noise


@dataclass(frozen=True)
class LedgerBudget:
    """The maximum ε and δ that an account may spend."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", validate_float(self.epsilon, "the budget's epsilon", 0, math.inf))
        object.__setattr__(self, "delta", validate_delta(self.delta))


@dataclass(frozen=True)
class Account:
    """An immutable snapshot of a ledger.

    Attributes:
        unit: What is protected: "client", "record" or "group".
        budget: The maximum `epsilon` and `delta`.
        rounds: The number of charged rounds.
        loss: At the client level, the sum of μ² over those rounds, in units of 2^-48.
        reservations: At the other levels, the steps that are paid for, each entry with its `run`, `epsilon` and
            `steps_used`.
        server: The most trusted kind of server that any round assumed.
        colluders: The minimum number of colluders that any round tolerated.
        slack_pool: The part of δ that composed reservations share as slack. The first reservation sets it.
        studies: The rounds of each run of each study, in order of their first charge.

    Raises:
        InputError: A field is out of range.
    """

    unit: str
    budget: LedgerBudget
    rounds: int = 0
    loss: int = 0
    reservations: tuple[Reservation, ...] = ()
    server: str = MALICIOUS
    colluders: int = 0
    slack_pool: float = 0.0
    studies: tuple[StudyRun, ...] = ()

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise InputError(f"unit must be one of {', '.join(UNITS)}, not {self.unit!r:.40}")
        validate_int(self.rounds, "rounds")
        validate_int(self.loss, "loss")
        validate_int(self.colluders, "colluders")
        validate_float(self.slack_pool, "slack_pool", 0, 1)
        if self.server not in SERVER_KINDS:
            raise InputError(f"server must be one of {', '.join(SERVER_KINDS)}, not {self.server!r:.40}")

    @property
    def spent(self) -> Guarantee:
        """The guarantee for all charged rounds and reserved steps."""
        return self._compute_spent()

    def compute_study_costs(self) -> dict[str, Guarantee]:
        """Compute what each study has added to the ledger. Steps that it drew from another study cost it nothing.

        Returns:
            By study name, the `spent` of a ledger with that study's rounds and reservations alone.
        """
        losses = dict.fromkeys((entry.name for entry in self.studies), 0)
        for entry in self.studies:
            losses[entry.name] += entry.loss
        reservations: dict[str, list[Reservation]] = {name: [] for name in losses}
        for reservation in self.reservations:
            reservations.setdefault(reservation.study, []).append(reservation)
        # A single reservation needs no composition.
        for items in reservations.values():
            if len(items) == 1:
                items[0] = replace(items[0], pricing=EXACT, loss=0)
        return {name: replace(self, loss=losses[name], reservations=tuple(reservations[name])).spent for name in losses}

    def apply_charge(
        self, cost: Cost, plan: Plan | None, rounds: int = 1, label: StudyLabel = NO_LABEL, time: int | None = None
    ) -> Self:
        """Compute the account after more rounds. This account does not change.

        Args:
            cost: The cost of each round.
            plan: The plan of each round, or None for a trusted server.
            rounds: The number of rounds.
            label: The study and the encoding of the rounds.
            time: The Unix time of the charge, if known.

        Returns:
            An account whose `spent` includes the rounds and is within `budget` (specs/ledger.md §1).

        Raises:
            BudgetExhausted: The rounds exceed `budget`, the run's `steps`, or the limits of a ledger.
            PolicyViolation: `cost` protects another unit, or its `run_id` was charged with other parameters.
        """
        if not isinstance(cost, RoundCost | RunCost):
            raise InputError(f"cost must be the `cost` of a noisy encoding, not {type(cost).__name__}")
        if cost.unit != self.unit:
            raise PolicyViolation(f"the round does not protect the ledger's unit {self.unit!r}")
        if self.rounds + validate_int(rounds, "rounds") > MAX_ROUNDS:
            raise BudgetExhausted(f"a ledger covers at most {MAX_ROUNDS} rounds")
        if isinstance(cost, RoundCost):
            account = replace(self, loss=min(self.loss + rounds * cost.loss, MAX_LOSS))
        else:
            account = self._draw_steps(cost, rounds, label.name)
        account.validate_spending(self.budget)
        colluders = plan.colluders if plan else 0
        return replace(
            account,
            rounds=self.rounds + rounds,
            server=max(self.server, plan.server if plan else TRUSTED, key=SERVER_KINDS.index),
            colluders=min(self.colluders, colluders) if self.rounds else colluders,
            studies=self._record_rounds(cost, rounds, label, time),
        )

    def count_affordable_rounds(self, cost: Cost, max_count: int) -> int:
        """Count the rounds that this account can still pay for.

        Args:
            cost: The cost of each round.
            max_count: The maximum result.

        Returns:
            The largest number of rounds that `apply_charge` accepts.

        Raises:
            PolicyViolation: `cost` protects another unit, or its `run_id` was charged with other parameters.
        """

        def is_refused(rounds: int) -> bool:
            try:
                self.apply_charge(cost, None, rounds)
            except BudgetExhausted:
                return True
            return False

        return bisect_left(range(1, max_count + 1), True, key=is_refused)

    def count_run_steps(self, run_id: str) -> int:
        """Count the steps that one run has used.

        Args:
            run_id: The ID of a run at the record or group level.

        Returns:
            The number of rounds that were charged under `run_id`.
        """
        return sum(entry.steps_used for entry in self._list_run_entries(run_id))

    def validate_spending(self, budget: LedgerBudget) -> None:
        """Check that the charged rounds fit a budget.

        Args:
            budget: The budget to compare with, which may differ from the account's own.

        Raises:
            BudgetExhausted: The spent ε or δ exceeds that of `budget`.
        """
        account = replace(self, budget=budget)
        if not account._is_within_budget():
            spent = account.spent
            raise BudgetExhausted(
                f"the total would be ε = {format_upper_bound(spent.epsilon)}, δ = {format_upper_bound(spent.delta)}, "
                f"which exceeds the budget of ε = {budget.epsilon:g}, δ = {budget.delta:g}"
            )

    def _compute_spent(self) -> Guarantee:
        added = [reservation for reservation in self.reservations if reservation.pricing != COMPOSED]
        epsilon = math.fsum(reservation.epsilon for reservation in added)
        delta = _sum_in_decimal(reservation.run.delta for reservation in added)
        composed = [reservation for reservation in self.reservations if reservation.pricing == COMPOSED]
        if self.unit == CLIENT or composed:
            remaining_delta = _sum_in_decimal([self.budget.delta, -delta, -self.slack_pool])
            if remaining_delta <= 0:
                epsilon = math.inf
            elif composed:
                epsilon += compute_composed_epsilon(composed, remaining_delta)
            else:
                epsilon += convert_loss_to_epsilon(self.loss, remaining_delta)
            delta = max(delta, self.budget.delta)
        return Guarantee(epsilon, delta, self.unit, self.server, self.colluders)

    def _is_within_budget(self) -> bool:
        spent = self.spent
        return spent.epsilon <= self.budget.epsilon and spent.delta <= self.budget.delta

    def _draw_steps(self, run: RunCost, step_count: int, study: str) -> Self:
        """Draw on the reservations that can serve `run`. If they fall short, reserve all that the run still lacks."""
        run_entries = self._list_run_entries(run.run_id)
        if run_entries:
            _validate_run_parameters(run, run_entries[0])
        used_count = sum(entry.steps_used for entry in run_entries)
        if used_count + step_count > run.steps:
            raise BudgetExhausted(f"run {run.run_id!r} reserved {run.steps} steps and has used {used_count}")
        reservations = list(self.reservations)
        indices = [index for index, reservation in enumerate(reservations) if reservation.can_serve(run)]
        # The cheapest steps first, which leaves the others for runs that need them.
        indices.sort(key=lambda index: reservations[index].run.sampling_rate / reservations[index].run.noise_multiplier)
        missing_count = step_count
        for index in indices:
            reservation = reservations[index]
            drawn_count = min(missing_count, reservation.steps_left)
            reservations[index] = replace(reservation, steps_used=reservation.steps_used + drawn_count)
            missing_count -= drawn_count
            if not missing_count:
                return replace(self, reservations=tuple(reservations))
        remainder = replace(run, steps=run.steps - used_count - step_count + missing_count)
        reservation = Reservation(remainder, remainder.epsilon, missing_count, study, run.overflow_probability)
        return replace(self, reservations=tuple(reservations))._add_reservation(reservation, remainder == run)

    def _add_reservation(self, reservation: Reservation, is_whole_run: bool) -> Self:
        if len(self.reservations) >= MAX_RUNS:
            raise BudgetExhausted(f"a ledger covers at most {MAX_RUNS} runs")
        migrated = [item for item in self.reservations if item.pricing == MIGRATED]
        migrated_delta = _sum_in_decimal(item.run.delta for item in migrated)
        # Set before the first release: otherwise the server could select the pool by waiting for a change of δ.
        slack_pool = self.slack_pool or _sum_in_decimal([self.budget.delta, -migrated_delta]) * _SLACK_POOL_FRACTION
        if slack_pool <= 0:
            raise BudgetExhausted(
                f"runs from ledger format 1 have spent δ = {migrated_delta:g}, which leaves nothing of the budget's "
                f"δ = {self.budget.delta:g} for a new reservation"
            )
        account = replace(self, reservations=(*self.reservations, reservation), slack_pool=slack_pool)
        is_first = len(migrated) == len(self.reservations)
        if is_first and is_whole_run and account._is_within_budget():
            return account
        reservations = list(account.reservations)
        for index, item in enumerate(reservations):
            if item.pricing == EXACT:
                slack = allocate_slack(slack_pool, len([other for other in reservations if other.slack]))
                reservations[index] = item.price_in_mu(slack)
        composed = replace(account, reservations=tuple(reservations))
        # If neither fits, the refusal states the exact price.
        return account if is_first and is_whole_run and not composed._is_within_budget() else composed

    def _list_run_entries(self, run_id: str) -> list[StudyRun]:
        return [entry for entry in self.studies if entry.run_id == run_id]

    def _record_rounds(self, cost: Cost, rounds: int, label: StudyLabel, time: int | None) -> tuple[StudyRun, ...]:
        new_entry = StudyRun.create(label, cost, time)
        for index, entry in enumerate(self.studies):
            if entry.run_id == new_entry.run_id and (entry.name, entry.kind) == label:
                return *self.studies[:index], entry.add_rounds(cost, rounds, time), *self.studies[index + 1 :]
        # Twice MAX_RUNS, so that each run of a migrated ledger can resume under a name.
        if len(self.studies) >= 2 * MAX_RUNS:
            raise BudgetExhausted(f"a ledger lists at most {2 * MAX_RUNS} runs of studies")
        return *self.studies, new_entry.add_rounds(cost, rounds, time)


def _validate_run_parameters(run: RunCost, entry: StudyRun) -> None:
    parameters = run.noise_multiplier, run.sampling_rate, run.steps, run.delta
    if parameters != (entry.noise_multiplier, entry.sampling_rate, entry.planned_steps, entry.delta):
        raise PolicyViolation(
            f"run {run.run_id!r} began with noise_multiplier={entry.noise_multiplier}, "
            f"sampling_rate={entry.sampling_rate}, steps={entry.planned_steps} and delta={entry.delta}: "
            "other settings need another run_id"
        )


def _sum_in_decimal(numbers: Iterable[float]) -> float:
    """Sum the decimal representations of `numbers`, so that three times 1e-5 does not exceed 3e-5."""
    return float(sum(Decimal(repr(number)) for number in numbers))
