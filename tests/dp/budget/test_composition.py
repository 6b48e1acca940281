"""Runs compose in one ledger at one δ, and unused steps carry over (specs/ledger.md)."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg import BudgetExhausted, MemoryStore, StorageError, dp, wire
from secagg.dp.accounting.envelope import compute_envelope_mu
from secagg.dp.budget.costs import LOSS_UNIT, MAX_LOSS, RunCost, compute_combined_epsilon
from secagg.dp.budget.reservations import MAX_RUNS, allocate_slack
from secagg.dp.budget.studies import StudyLabel
from tests.support.docs import run_page

DELTA = 1e-5


def create_account(epsilon=3.0, delta=DELTA, unit="record"):
    return dp.Ledger(MemoryStore(), unit=unit, epsilon=epsilon, delta=delta).account


def calibrate_run(run_id, epsilon, sampling_rate, steps):
    noise_multiplier = dp.noise_for(epsilon=epsilon, delta=DELTA, steps=steps, sampling_rate=sampling_rate)
    return RunCost(run_id, noise_multiplier, sampling_rate, steps, DELTA)


def import_reference_library():
    return pytest.importorskip("dp_accounting.pld.privacy_loss_distribution")


def compute_reference_pld(noise_multiplier, sampling_rate, steps, interval=2e-4):
    """Return dp-accounting's optimistic distribution, whose ε and δ are lower bounds."""
    return (
        import_reference_library()
        .from_gaussian_mechanism(
            noise_multiplier,
            sampling_prob=sampling_rate,
            pessimistic_estimate=False,
            use_connect_dots=False,
            value_discretization_interval=interval,
        )
        .self_compose(steps)
    )


def open_format_1_ledger(reservations, epsilon=3.0, delta=DELTA):
    store = MemoryStore()
    rounds = sum(steps_used for *_, steps_used in reservations)
    store.values["ledger"] = wire.pack((1, ("record", (epsilon, delta), rounds, 0, reservations, "malicious", 1)))
    return dp.Ledger(store, unit="record", epsilon=epsilon, delta=delta)


@pytest.mark.parametrize(("sampling_rate", "steps"), [(0.2, 110), (0.01, 1000), (0.01, 100), (1e-4, 10_000), (1.0, 5)])
def test_two_studies_of_epsilon_1_compose_tightly(sampling_rate, steps):
    first = calibrate_run("first", 1, sampling_rate, steps)
    account = create_account().apply_charge(first, None, steps)
    assert (account.spent.epsilon, account.spent.delta) == (first.epsilon, DELTA)
    spent = account.apply_charge(replace(first, run_id="second"), None).spent
    schedule = {"noise_multiplier": first.noise_multiplier, "sampling_rate": sampling_rate, "steps": 2 * steps}
    assert dp.epsilon(**schedule, delta=DELTA) <= spent.epsilon <= 1.55
    assert spent.delta == DELTA


def test_two_studies_with_heavy_tails_cost_less_than_their_sum():
    first = calibrate_run("first", 1, 1e-4, 10)
    account = create_account().apply_charge(first, None, 10).apply_charge(replace(first, run_id="second"), None)
    assert replace(first, steps=20).epsilon <= account.spent.epsilon < 2


def test_budget_of_3_pays_for_three_studies_of_epsilon_1():
    run = calibrate_run("first", 1, 0.2, 110)
    account = create_account()
    for run_id in "abc":
        account = account.apply_charge(replace(run, run_id=run_id), None, 110)
    assert replace(run, steps=330).epsilon <= account.spent.epsilon < 2


@settings(max_examples=6, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.floats(0.8, 6), st.sampled_from([0.005, 0.05, 0.3, 1.0]), st.integers(1, 30), st.floats(0, 1)),
        min_size=2,
        max_size=4,
    )
)
def test_ledger_is_never_below_reference_lower_estimate(runs):
    """Each run stops after a fraction of its steps, so later runs draw on the rest."""
    account = create_account(math.inf)
    reference = import_reference_library().identity(2e-3, pessimistic_estimate=False)
    for index, (noise_multiplier, sampling_rate, steps, fraction) in enumerate(runs):
        used_count = max(1, round(fraction * steps))
        run = RunCost(str(index), noise_multiplier, sampling_rate, steps, DELTA)
        account = account.apply_charge(run, None, used_count)
        reference = reference.compose(compute_reference_pld(noise_multiplier, sampling_rate, used_count, 2e-3))
        assert account.spent.epsilon >= reference.get_epsilon_for_delta(DELTA)


@pytest.mark.parametrize("event", [(0.7, 0.004, 100), (3.0, 0.3, 20), (1.0, 0.5, 1), (0.9, 0.1, 300)])
def test_envelope_bounds_whole_curve_and_is_tight(event):
    slack = 1e-7
    mu = compute_envelope_mu(dp.GaussianEvent(*event), slack)
    epsilons = np.linspace(0, dp.gdp_epsilon(mu, slack / 1000), 150)
    deltas = compute_reference_pld(*event).get_delta_for_epsilon(epsilons)

    def is_bound(mu):
        return (deltas <= [slack + (1 - slack) * dp.gdp_delta(mu, epsilon) for epsilon in epsilons]).all()

    assert is_bound(mu)
    assert not is_bound(0.98 * mu)


def test_envelope_pays_for_distance_from_ideal_run():
    event = dp.GaussianEvent(0.8, 0.01, 100)
    assert compute_envelope_mu(event, 1e-7, 1e-9) > compute_envelope_mu(event, 1e-7)
    assert compute_envelope_mu(event, 1e-7, 1e-7) == math.inf


def test_slack_stays_within_pool_and_is_not_traded_for_mu():
    assert math.fsum(allocate_slack(1.0, index) for index in range(MAX_RUNS)) < 1
    account = create_account(math.inf)
    for run_id, sampling_rate in ("a", 1.0), ("b", 0.1), ("c", 0.1):
        account = account.apply_charge(RunCost(run_id, 4, sampling_rate, 5, DELTA), None, 5)
        assert account.slack_pool == DELTA / 2
    assert 0 < sum(reservation.slack for reservation in account.reservations) < account.slack_pool
    mu = math.sqrt(sum(reservation.loss for reservation in account.reservations) * LOSS_UNIT)
    assert account.spent.epsilon == pytest.approx(dp.gdp_epsilon(mu, DELTA - account.slack_pool), rel=1e-6)


def test_first_reservation_composes_by_its_pld_and_releases_only_its_own_slack():
    account = create_account(math.inf)
    for run_id in "abc":
        account = account.apply_charge(RunCost(run_id, 0.8, 0.01, 20, DELTA), None, 20)
    first, *others = account.reservations
    mu = math.sqrt(sum(reservation.loss for reservation in others) * LOSS_UNIT)
    reference = compute_reference_pld(0.8, 0.01, 20).compose(compute_reference_pld(1 / mu, 1.0, 1))
    lower_bound = reference.get_epsilon_for_delta(DELTA - account.slack_pool + first.slack)
    assert lower_bound <= account.spent.epsilon <= 1.005 * lower_bound


def test_combined_epsilon_is_infinite_unless_delta_covers_padding_and_loss_is_finite():
    event = dp.GaussianEvent(1.0, 0.01, 100)
    assert compute_combined_epsilon(event, 1e-9, 0, DELTA) < 1
    assert compute_combined_epsilon(event, 1e-9, round(1 / LOSS_UNIT), DELTA) == math.inf
    assert compute_combined_epsilon(event, 1e-20, MAX_LOSS, DELTA) == math.inf


def test_slack_pool_does_not_depend_on_whether_second_run_precedes_change_of_delta():
    accounts = []
    for delta_at_second_run in DELTA, 10 * DELTA:
        store = MemoryStore()
        for run_id, delta in ("first", DELTA), ("second", delta_at_second_run):
            dp.Ledger(store, unit="record", epsilon=3, delta=delta).charge(RunCost(run_id, 4, 0.1, 1, DELTA), None)
        accounts.append(dp.Ledger(store, unit="record", epsilon=3, delta=10 * DELTA).account)
    assert [account.slack_pool for account in accounts] == [DELTA / 2, DELTA / 2]
    assert accounts[0].spent == accounts[1].spent


def test_run_that_takes_whole_budget_closes_ledger_until_budget_is_raised():
    run = calibrate_run("first", 3, 0.004, 1000)
    ledger = dp.Ledger(MemoryStore(), unit="record", epsilon=3, delta=DELTA)
    ledger.charge(run, None)
    statistic = RunCost("statistic", 1e4, 1.0, 1, DELTA)
    with pytest.raises(BudgetExhausted):
        ledger.charge(statistic, None)
    ledger = dp.Ledger(ledger.store, unit="record", epsilon=4, delta=DELTA)
    ledger.charge(statistic, None)
    assert 3 < ledger.spent.epsilon < 3.15


def test_statistics_cost_exactly_their_mu():
    account = create_account(unit="group")
    for index in range(4):
        account = account.apply_charge(RunCost(str(index), 10, 1.0, 1, DELTA, "group"), None)
    assert account.spent.epsilon == pytest.approx(dp.gdp_epsilon(0.2, DELTA / 2), rel=1e-6)


def test_unused_steps_serve_another_run_at_no_cost():
    first = calibrate_run("first", 3, 0.05, 200)
    account = create_account().apply_charge(first, None, 3, StudyLabel("pilot"))
    second = replace(first, run_id="second")
    assert account.count_affordable_rounds(second, 200) == 197
    quieter = RunCost("third", 2 * first.noise_multiplier, 0.01, 7, DELTA)
    final = account.apply_charge(second, None, 190, StudyLabel("main")).apply_charge(quieter, None, 7)
    assert final.spent == account.spent
    assert final.compute_study_costs()["pilot"].epsilon == first.epsilon
    assert final.compute_study_costs()["main"].epsilon == 0
    with pytest.raises(BudgetExhausted, match="exceeds the budget"):
        final.apply_charge(second, None)


@pytest.mark.parametrize("changes", [{"noise_multiplier": 1.999}, {"sampling_rate": 0.101}])
def test_step_that_reveals_more_cannot_draw_on_reservation(changes):
    first = RunCost("first", 2, 0.1, 10, DELTA)
    account = create_account().apply_charge(first, None).apply_charge(replace(first, run_id="other", **changes), None)
    assert [reservation.steps_used for reservation in account.reservations] == [1, 1]


def test_step_with_less_padding_cannot_draw_on_reservation():
    first = RunCost("first", 2, 0.1, 10, 1e-13)
    second = replace(first, run_id="second", delta=DELTA)
    assert second.overflow_probability > 2 * first.overflow_probability
    assert len(create_account().apply_charge(first, None).apply_charge(second, None).reservations) == 2


def test_run_reserves_only_steps_that_it_lacks():
    first = RunCost("first", 2, 0.1, 10, DELTA)
    second = replace(first, run_id="second")
    account = one_by_one = create_account().apply_charge(first, None, 3)
    for _ in range(8):
        one_by_one = one_by_one.apply_charge(second, None)
    assert one_by_one == account.apply_charge(second, None, 8)
    assert [(item.run.steps, item.steps_used) for item in one_by_one.reservations] == [(10, 10), (3, 1)]


def test_migrated_prices_stay_and_new_runs_compose_in_remainder():
    ledger = open_format_1_ledger(((("old", 2.0, 0.1, 4, 4e-6), 1.25, 4),))
    for run_id in "ab":
        ledger.charge(RunCost(run_id, 10, 1.0, 1, 1e-6), None)
    expected = 1.25 + dp.gdp_epsilon(math.sqrt(0.02), 3e-6)
    assert (ledger.spent.epsilon, ledger.spent.delta) == (pytest.approx(expected, rel=1e-6), DELTA)


def test_migrated_ledger_without_delta_left_serves_only_reserved_steps():
    ledger = open_format_1_ledger(((("old", 2.0, 0.1, 4, DELTA), 0.6, 3),))
    run = RunCost("new", 2.0, 0.1, 4, DELTA)
    ledger.charge(run, None)
    assert ledger.spent.epsilon == 0.6
    with pytest.raises(BudgetExhausted, match="format 1 have spent δ = 1e-05"):
        ledger.charge(run, None)
    dp.Ledger(ledger.store, unit="record", epsilon=3, delta=2e-5).charge(run, None)


def test_format_1_ledger_with_invalid_reservation_is_damaged():
    with pytest.raises(StorageError, match="damaged"):
        open_format_1_ledger(((("old", 2.0, 0.1, 4, DELTA), -1.0, 3),))


def test_ledger_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page("docs/ledger.md")["ledger"].account.rounds == 220
