import math
from dataclasses import replace

import pytest

from secagg import (
    BudgetExhausted,
    FixedPoint,
    InputError,
    MemoryStore,
    Phase,
    Policy,
    PolicyViolation,
    Server,
    StorageError,
    ThreatModel,
    dp,
    plan,
    wire,
)
from secagg.dp import ClientLevel, Guarantee, Ledger, PrivatePolicy, RecordLevel, SqliteStore, noise_for
from secagg.dp.budget.costs import MAX_ROUNDS, NOISE_DISTANCE, RoundCost, RunCost
from secagg.dp.budget.reservations import MAX_RUNS, MIGRATED, Reservation
from secagg.dp.budget.studies import StudyLabel
from tests.support.private_rounds import FOUR_FLOAT_LAYOUT, PLAN, PrivateCohort, create_record_encoding


def open_ledger(unit="client", epsilon=3.0, delta=1e-5, store=None):
    return Ledger(store or MemoryStore(), unit=unit, epsilon=epsilon, delta=delta)


@pytest.mark.parametrize(("epsilon", "steps"), [(1e-3, 7), (0.05, 1), (3, 50), (3, 333), (50, 10)])
@pytest.mark.parametrize("rate", [None, 0.02, 1.0])
def test_calibrated_run_fits_budget_and_guarantee_matches_ledger(epsilon, steps, rate):
    noise = noise_for(epsilon=epsilon, delta=1e-5, steps=steps, sampling_rate=rate or 1)
    encoding = (
        create_record_encoding(noise_multiplier=noise, sampling_rate=rate, steps=steps)
        if rate
        else ClientLevel(FOUR_FLOAT_LAYOUT, 1, noise)
    )
    ledger = open_ledger(encoding.unit, epsilon)
    for round_count in range(1, steps + 1):
        ledger.charge(encoding.cost, PLAN)
        assert ledger.spent == encoding.guarantee(PLAN, rounds=round_count, delta=1e-5)
    assert 0.99 * epsilon < ledger.spent.epsilon <= epsilon
    previous_account = ledger.account
    with pytest.raises(BudgetExhausted):
        ledger.charge(encoding.cost, PLAN)
    assert ledger.account == previous_account


def test_rounds_compose_as_gaussians_and_reserve_delta_for_sampler():
    ledger = open_ledger(epsilon=80)
    assert ledger.spent.epsilon == 0
    for noise in 0.2, 1.0, 4.0:
        ledger.charge(RoundCost(noise), PLAN)
    mu = math.hypot(5, 1, 0.25)
    epsilon = ledger.spent.epsilon
    assert dp.gdp_epsilon(mu, 1e-5) < epsilon < dp.gdp_epsilon(mu, 1e-5) + 1e-5
    assert dp.gdp_delta(mu, epsilon) + (1 + math.exp(epsilon)) * NOISE_DISTANCE <= 1e-5


@pytest.mark.parametrize("noise", [0.05, 1e-6])
def test_epsilon_beyond_sampler_accuracy_is_infinite(noise):
    with pytest.raises(BudgetExhausted, match="∞"):
        open_ledger(epsilon=1e20).charge(RoundCost(noise), PLAN)
    unlimited_ledger = open_ledger(epsilon=math.inf)
    unlimited_ledger.charge(RoundCost(noise), PLAN)
    assert unlimited_ledger.spent.epsilon == math.inf


def test_run_resumes_but_keeps_its_parameters_and_step_limit():
    store = MemoryStore()
    first, second = (RunCost(name, 2, 0.01, 2, 1e-5) for name in "ab")
    for run in first, second, first:
        open_ledger("record", store=store).charge(run, PLAN)
    account = Ledger.read(store)
    assert [account.count_run_steps(name) for name in "ab"] == [2, 1]
    with pytest.raises(BudgetExhausted, match="reserved 2 steps"):
        account.apply_charge(first, PLAN)
    with pytest.raises(PolicyViolation, match="another run_id"):
        account.apply_charge(RunCost("b", 0.5, 0.01, 2, 1e-5), PLAN)


def test_reopening_changes_budget_but_not_unit_or_spending():
    original_ledger = open_ledger(epsilon=5)
    original_ledger.charge(RoundCost(1), PLAN)
    store = original_ledger.store
    spent = original_ledger.spent
    with pytest.raises(InputError, match="protects each client"):
        open_ledger("record", store=store)
    assert open_ledger(epsilon=5, delta=1e-9, store=store).spent.epsilon > 6
    lower_budget_ledger = open_ledger(epsilon=1, store=store)
    assert lower_budget_ledger.spent == spent
    for ledger in lower_budget_ledger, original_ledger:
        with pytest.raises(BudgetExhausted):
            ledger.charge(RoundCost(100), PLAN)
    higher_budget_ledger = open_ledger(epsilon=20, store=store)
    with pytest.raises(BudgetExhausted, match="budget of ε = 5"):
        original_ledger.charge(RoundCost(1), PLAN)
    higher_budget_ledger.charge(RoundCost(1), PLAN)
    assert Ledger.read(store).rounds == 2


def test_ledger_rejects_damaged_newer_or_missing_record():
    ledger = open_ledger()
    for stored, message in (b"junk", "damaged"), (wire.pack((3, b"")), "format 3"):
        ledger.store.values["ledger"] = stored
        with pytest.raises(StorageError, match=message):
            open_ledger(store=ledger.store)
    ledger.store.values.clear()
    with pytest.raises(StorageError, match="missing"):
        ledger.charge(RoundCost(10), PLAN)
    assert Ledger.read(ledger.store) is None


@pytest.mark.parametrize(
    "options", [{"unit": "user"}, {"epsilon": math.nan}, {"epsilon": -1}, {"delta": 0}, {"delta": "1"}]
)
def test_invalid_budget_argument_is_named_in_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        open_ledger(**options)


def test_guarantee_reports_weakest_threat_model_and_rounds_up():
    ledger = open_ledger()
    for threat in ThreatModel(3), ThreatModel(2, server="curious"), ThreatModel(4):
        ledger.charge(RoundCost(10), plan(20, threat))
    assert ledger.spent.trust == "the server is trusted to follow the protocol, and 2 clients may collude with it"
    assert str(Guarantee(1.23401, 1e-5, "record", "malicious", 1)) == (
        "ε = 1.235, δ = 1e-05 for each record; the server is not trusted, and 1 client may collude with it"
    )


def test_site_epsilons_persist_across_restart(tmp_path):
    cohort = PrivateCohort(ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, 4.0))
    cohort.stores |= {name: SqliteStore(tmp_path / name) for name in "ab"}
    for round_number in range(1, 11):
        cohort.start(round_number, cohort="abcde" if round_number <= 3 else "bcde").finish()
    for name, rounds in ("a", 3), ("b", 10):
        spent = Ledger.read(SqliteStore(tmp_path / name, read_only=True)).spent
        assert spent.epsilon == pytest.approx(dp.epsilon(noise_multiplier=4, steps=rounds, delta=1e-5), rel=1e-6)


def test_upload_is_charged_and_exhausted_client_rejects_announcement():
    cohort = PrivateCohort(epsilon=5).start().run_to(Phase.UPLOAD)
    assert cohort.open_ledger("a").account.rounds == 0
    cohort.create_reply("a")  # the round does not complete, but is still charged
    assert cohort.open_ledger("a").account.rounds == 1
    with pytest.raises(BudgetExhausted):
        cohort.start(2).create_reply("a")


def test_upload_fails_if_budget_was_spent_after_announcement():
    cohort = PrivateCohort(epsilon=5).start().run_to(Phase.UPLOAD)
    cohort.open_ledger("a").charge(RoundCost(1), PLAN)
    with pytest.raises(BudgetExhausted):
        cohort.create_reply("a")
    assert cohort.clients["a"].phase is Phase.FAILED


def test_restored_client_is_charged_once_and_finishes_last_round():
    cohort = PrivateCohort(epsilon=5).start()
    while cohort.server.phase is not Phase.DONE:
        cohort.clients = {
            name: cohort.create_client(name).restore(client.save()) for name, client in cohort.clients.items()
        }
        cohort.finish_phase()
    assert cohort.open_ledger("a").account.rounds == 1


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        (FixedPoint(FOUR_FLOAT_LAYOUT), "fixed-point"),
        (create_record_encoding(), "record-level"),
        (ClientLevel(FOUR_FLOAT_LAYOUT, 1, 1.9), "least_noise_multiplier is 2"),
    ],
)
def test_policy_rejects_noiseless_encoding_other_unit_and_low_noise(encoding, message):
    cohort = PrivateCohort(least_noise_multiplier=2)
    with pytest.raises(PolicyViolation, match=message):
        cohort.create_client("a").receive(Server(cohort.roster, encoding, 1).request("a"))


@pytest.mark.parametrize("options", [{"encodings": (FixedPoint,)}, {"encodings": (RecordLevel,)}, {"colluders": 0}])
def test_private_policy_rejects_unsafe_options(options):
    with pytest.raises(InputError):
        PrivatePolicy(ledger=open_ledger(), **options)


def test_ledger_rejects_cost_of_other_unit():
    for unit, cost in (
        ("record", RoundCost(10)),
        ("client", create_record_encoding().cost),
        ("group", create_record_encoding().cost),
    ):
        with pytest.raises(PolicyViolation, match="ledger's unit"):
            open_ledger(unit).charge(cost, PLAN)


def test_ledger_rejects_path_as_store_and_encoding_as_cost():
    for read_ledger in Ledger.read, lambda store: open_ledger(store=store):
        with pytest.raises(InputError, match="SqliteStore"):
            read_ledger("state.db")
    with pytest.raises(InputError, match="not RecordLevel"):
        open_ledger("record").charge(create_record_encoding(), PLAN)


def test_policy_rejects_charge_for_noiseless_round():
    cohort = PrivateCohort()
    with pytest.raises(PolicyViolation, match="no noise"):
        PrivatePolicy(ledger=open_ledger()).charge(Server(cohort.roster, FixedPoint(FOUR_FLOAT_LAYOUT), 1).round)


def test_infinite_budget_limits_round_and_run_counts():
    account = open_ledger(epsilon=math.inf).account.apply_charge(RoundCost(1e6), PLAN, MAX_ROUNDS)
    with pytest.raises(BudgetExhausted, match="rounds"):
        account.apply_charge(RoundCost(1e6), PLAN)
    *runs, extra_run = (RunCost(str(index), 10, 1, 2, 1e-9) for index in range(MAX_RUNS + 1))
    full_account = replace(
        open_ledger("record", math.inf).account,
        reservations=tuple(Reservation(run, 1.0, 2, pricing=MIGRATED) for run in runs),
    )
    with pytest.raises(BudgetExhausted, match="runs"):
        full_account.apply_charge(extra_run, PLAN)
    account = open_ledger(epsilon=math.inf).account.apply_charge(RoundCost(1e6), PLAN)
    entries = tuple(replace(account.studies[0], name=str(index)) for index in range(2 * MAX_RUNS))
    account = replace(account, studies=entries).apply_charge(RoundCost(1e6), PLAN, 1, StudyLabel("7"))
    with pytest.raises(BudgetExhausted, match="runs of studies"):
        account.apply_charge(RoundCost(1e6), PLAN, 1, StudyLabel("one more"))


@pytest.mark.parametrize("invalid_fields", [{"loss": -1}, {"server": "kind"}])
def test_ledger_rejects_stored_account_with_invalid_fields(invalid_fields):
    ledger = Ledger(MemoryStore(), unit="client", epsilon=1, delta=1e-5)
    account = ledger.account
    vars(account).update(invalid_fields)
    ledger.store.values["ledger"] = wire.pack((2, account, (), (), b""))
    with pytest.raises(StorageError, match=f"damaged.*{next(iter(invalid_fields))}"):
        Ledger.read(ledger.store)


def test_ledger_bytes_match_format_2():
    run = RunCost("run", 2.0, 0.25, 7, 1e-6, "group")
    ledger = Ledger(MemoryStore(), unit="group", epsilon=9.0, delta=1e-5, clock=lambda: 1000.5)
    ledger.charge(run, plan(20, ThreatModel(3)), StudyLabel("study", "kind"))
    reservation = (("run", 2.0, 0.25, 7, 1e-6, "group"), run.epsilon, 1, "study", 2.0**-64, "exact", 0, 0.0)
    study = ("study", "kind", "run", 2.0, 0.25, 7, 1e-6, 1, 0, 1000, 1000)
    expected = (2, ("group", (9.0, 1e-5), 1, 0, (reservation,), "malicious", 3, 5e-6, (study,)), (0,), (0,), b"")
    assert ledger.store.read("ledger") == wire.pack(expected)


def test_policy_records_study_of_each_round():
    cohort = PrivateCohort()
    ledger = open_ledger(epsilon=50)
    policy = PrivatePolicy(ledger=ledger, study="default")
    rounds = [Server(cohort.roster, ClientLevel(FOUR_FLOAT_LAYOUT, 1, z), z).round for z in (2, 4, 3)]
    policy.set_study(rounds[0], "named")
    for secure_round in rounds:
        policy.charge(secure_round)
    studies = [(entry.name, entry.kind, entry.noise_multiplier, entry.steps_used) for entry in ledger.account.studies]
    assert studies == [("named", "client-level-dp", 2, 1), ("default", "client-level-dp", 3, 2)]
    assert ledger.account.compute_study_costs()["named"].epsilon == pytest.approx(dp.gdp_epsilon(0.5, 1e-5))
    for name in "a\nb", "\x1b[2J", "\u202e", "x" * 129:
        with pytest.raises(InputError, match="printable"):
            policy.set_study(rounds[0], name)


def test_from_policy_copies_limits_but_not_encodings():
    ledger = open_ledger()
    limits = {"server": "curious", "colluders": 2, "honest": 3, "max_values": 100}
    policy = PrivatePolicy.from_policy(Policy(**limits), ledger, least_noise_multiplier=2)
    assert policy == PrivatePolicy(**limits, ledger=ledger, least_noise_multiplier=2, encodings=(ClientLevel,))
