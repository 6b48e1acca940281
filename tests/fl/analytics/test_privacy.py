"""The sensitivity of a query, its intervals, and what a coordinator observes of a site."""

import asyncio
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg import (
    BudgetExhausted,
    Identity,
    InputError,
    MemoryStore,
    PolicyViolation,
    Roster,
    RoundAborted,
    ThreatModel,
)
from secagg.dp import Clock, Ledger, calibrate
from secagg.dp.mechanisms.statistic import SCALE
from secagg.fl import SitePolicy
from secagg.fl.analytics import (
    QueryPrivacy,
    TableSettings,
    collect_statistics_async,
    compute_statistics,
    contribute_table_async,
    coordinator,
    load_query,
)
from secagg.fl.analytics.encodings import create_encoding
from secagg.fl.analytics.estimates import NoiseModel
from secagg.fl.analytics.figures import compute_figures
from secagg.fl.analytics.sums import compute_bounded_sums
from secagg.fl.analytics.table import Table
from secagg.planning.plans import plan
from secagg.transport import PhaseEnded, Refused
from tests.support.tables import QUERY, create_cohort, split_table

FULL_QUERY = load_query(QUERY | {"by": "grade", "correlations": ["age", "tumour_size"]})
COLUMNS = FULL_QUERY.column_types
TABLE_SETTINGS = {"columns": COLUMNS, "event_coding": "0/1"}
BUDGET = {"unit": "record", "epsilon": 1.5, "max_records": 100}
NUMBERS = st.one_of(st.floats(), st.floats(0, 150), st.sampled_from([0, 55, 110, 150, 3000]))
ROWS = st.tuples(NUMBERS, NUMBERS, st.sampled_from(["I", "III", "x", ""]), NUMBERS, st.sampled_from([0, 1, np.nan]))


def compute_steps(rows, patients, max_group_size=None):
    frame = pd.DataFrame(rows, columns=list(COLUMNS)).assign(patient=patients)
    with Table(frame, TableSettings(**TABLE_SETTINGS, group="patient" if max_group_size else None)) as table:
        return compute_bounded_sums(FULL_QUERY, table, 40, max_group_size).astype(object)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=8), st.lists(ROWS, min_size=1, max_size=6), st.sampled_from([None, 1, 3]))
def test_one_unit_changes_the_sums_by_at_most_the_sensitivity(rows, unit_rows, max_group_size):
    unit_rows = unit_rows if max_group_size else unit_rows[:1]
    patients = list(range(len(rows)))
    neighbour = compute_steps(unit_rows + rows, [-1] * len(unit_rows) + patients, max_group_size)
    change = neighbour - compute_steps(rows, patients, max_group_size)
    clip = create_encoding(FULL_QUERY, QueryPrivacy(1, max_group_size=max_group_size)).clip
    assert 0 < change @ change <= (clip * SCALE) ** 2


def test_a_group_of_extreme_rows_reaches_the_sensitivity():
    steps = compute_steps([(110, 0, "I", 5, 1)] * 5, ["a", "A", " a", "a", "a"], max_group_size=3)
    assert steps @ steps == FULL_QUERY.squared_sensitivity * (3 * SCALE) ** 2


def test_bound_that_would_cause_subnormal_arithmetic_is_rejected():
    with pytest.raises(InputError, match="a bound must be 0, or at least"):
        load_query({"columns": {"age": {"min": -1e-310, "max": 1}}})


def test_largest_block_counts_its_last_cell_and_no_padding():
    columns = {"age": {"min": 0, "max": 1, "bins": 2000}, "grade": {"categories": list("abcdefghijklmno")}}
    query = load_query({"columns": columns, "by": "grade"})
    with Table(pd.DataFrame({"age": [np.nan], "grade": "z"}), TableSettings(columns=query.column_types)) as table:
        steps = compute_bounded_sums(query, table, 5)
    assert np.flatnonzero(steps).tolist() == [15, 16 + 16 * 2003 - 1, query.value_count - 2]


def test_noise_of_a_real_round_matches_its_intervals_and_a_trusted_curator():
    query = {"columns": {"age": {"min": 1000, "max": 2000, "bins": 2000}}, "quantiles": []}
    column = compute_statistics(query, split_table(create_cohort(50)), QueryPrivacy(1)).figures["columns"]["age"]
    noise, bounds = np.array(column["histogram"][1:-1]), np.array(column["intervals"]["histogram"][1:-1])
    deviation = np.diff(bounds).mean() / 2 / 1.96
    assert noise.std() == pytest.approx(deviation, rel=0.1)
    assert 1.1 < deviation / (2 * calibrate(epsilon=1, delta=1e-5, sampling_rate=1, steps=1)) < 1.15


def test_intervals_of_derived_figures_cover_and_the_log_rank_test_keeps_its_level():
    survival = QUERY["survival"] | {"bins": 4}
    query = load_query(QUERY | {"survival": survival, "correlations": ["age", "tumour_size"], "quantiles": [0.5]})
    cohort = create_cohort(2000)
    with Table(
        pd.concat([cohort.assign(grade=grade) for grade in ("I", "II", "III")]), TableSettings(columns=COLUMNS)
    ) as table:
        sums = compute_bounded_sums(query, table, table.row_count) / SCALE
    deviation = create_encoding(query, QueryPrivacy(1)).get_noise_deviation(plan(5, ThreatModel(dropouts=0)), 5)

    def list_figures(figures):
        age = figures["columns"]["age"]
        pairs = [(age, "mean"), (age, "std"), (age, "quantiles"), (figures["correlations"][0], "correlation")]
        return [*pairs, (figures["survival"], "curve")]

    truths = [np.ravel(part[key])[-1] for part, key in list_figures(compute_figures(query, sums, NoiseModel(1e-9)))]
    rng = np.random.default_rng(0)
    coverage, p_values = [], []
    for _ in range(100):
        figures = compute_figures(query, sums + rng.normal(0, deviation, len(sums)), NoiseModel(deviation))
        bounds = np.array([np.ravel(part["intervals"][key])[-2:] for part, key in list_figures(figures)])
        coverage.append((bounds[:, 0] <= truths) & (truths <= bounds[:, 1]))
        p_values.append(figures["survival"]["log_rank"]["p_value"])
    assert np.mean(coverage, axis=0).min() > 0.85 and np.mean(coverage) < 0.99
    assert np.mean(np.array(p_values) < 0.05) < 0.08  # the groups are equal


def test_survival_intervals_cover_where_noise_exceeds_the_rows_at_risk():
    query = load_query({"survival": {"time": "days", "event": "died", "max": 100, "bins": 100}})
    frame = pd.DataFrame({"days": np.arange(300) / 2, "died": np.arange(300) % 2})
    with Table(frame, TableSettings(columns=query.column_types)) as table:
        sums = compute_bounded_sums(query, table, 300) / SCALE
    expected = compute_figures(query, sums, NoiseModel(0))["survival"]["curve"][-1]
    noisy_sums = sums + np.random.default_rng(0).normal(0, 14, (20, len(sums)))
    intervals = [compute_figures(query, row, NoiseModel(14, 200))["survival"]["intervals"] for row in noisy_sums]
    assert all(item["curve"][-1][0] <= expected <= item["curve"][-1][1] for item in intervals)


class FrozenClock(Clock):
    """Only a wait advances it."""

    time = 0.0

    def get_time(self):
        return self.time

    def wait_until(self, deadline, cancellation=None, job=None):
        self.time = deadline


class Sites:
    """Three sites with stores that last over several queries."""

    def __init__(self, privacy):
        self.identities = [Identity.generate(name) for name in "abc"]
        self.stores = {name: MemoryStore() for name in "abcd"}
        self.tables = dict(
            zip("abcd", split_table(create_cohort(120).assign(patient=np.arange(120) // 8), 4), strict=True)
        )
        self.settings = {name: TABLE_SETTINGS | {"group": "patient"} for name in "abcd"}
        self.policy = SitePolicy(privacy=privacy)
        self.clock = FrozenClock()
        self.events = []

    async def run_query(self, privacy, query=QUERY, again=False):
        """Return the result or error of the coordinator, and that of site a."""
        roster = Roster.of(self.identities)
        url = asyncio.Future()
        options = {"on_listening": url.set_result, "on_event": self.events.append, "wait": 60}
        result = asyncio.create_task(collect_statistics_async(query, roster, privacy, **options))
        await url
        contributions = [
            contribute_table_async(
                url.result(),
                identity,
                roster,
                *(items[identity.name] for items in (self.tables, self.stores, self.settings)),
                self.policy,
                again=again,
                clock=self.clock if identity.name == "a" else FrozenClock(),
            )
            for identity in self.identities
        ]
        return (await asyncio.gather(result, *contributions, return_exceptions=True))[:2]


@pytest.mark.parametrize("max_group_size", [None, 2])
async def test_a_query_is_one_charge_and_the_budget_ends_queries(max_group_size):
    sites = Sites({"unit": "group", "epsilon": 1.2, "max_groups": 20} if max_group_size else BUDGET | {"epsilon": 1.2})
    privacy = QueryPrivacy(1, max_group_size=max_group_size, study="cohort")
    statistics, _ = await sites.run_query(privacy)
    account = Ledger.read(sites.stores["a"])
    assert (account.rounds, account.compute_study_costs()) == (1, {"cohort": statistics.privacy})
    assert 0.999 < statistics.privacy.epsilon <= 1
    assert list(map(type, await sites.run_query(privacy))) == [RoundAborted, BudgetExhausted]


@pytest.mark.parametrize("fault", ["no noise", "other unit", "low clip", "other layout", "column", "type"])
async def test_a_refusal_precedes_every_charge(fault, monkeypatch):
    sites = Sites(BUDGET)
    changes = {"low clip": {"clip": 2.999}, "other layout": {"layout": create_encoding(FULL_QUERY, None).layout}}
    monkeypatch.setattr(
        coordinator,
        "create_encoding",
        lambda *arguments: replace(create_encoding(*arguments), **changes.get(fault, {})),
    )
    offers = {"column": {"age": "number"}, "type": COLUMNS | {"age": "category"}}
    sites.settings["a"]["columns"] = offers.get(fault, COLUMNS)
    privacy = {"no noise": None, "other unit": QueryPrivacy(1, max_group_size=1)}.get(fault, QueryPrivacy(1))
    assert list(map(type, await sites.run_query(privacy))) == [RoundAborted, PolicyViolation]
    assert [Ledger.read(sites.stores[name]).rounds for name in "abc"] == [0, 0, 0]


async def test_coordinator_observes_the_same_on_neighbouring_tables(monkeypatch):
    reads = []
    select_rows = Table.select_rows
    monkeypatch.setattr(Table, "select_rows", lambda table, *span: reads.append(span) or select_rows(table, *span))
    cohort = create_cohort(30).assign(patient=1)
    outlier = pd.DataFrame([[np.inf, 1e-320, "new category", -1, np.nan, 2]], columns=cohort.columns)
    observations = []
    for table in (cohort[:0], cohort, pd.concat([cohort, outlier])):
        sites = Sites(BUDGET)
        sites.tables["a"] = table
        statistics, _ = await sites.run_query(QueryPrivacy(1))
        assert not any(isinstance(event, Refused) for event in sites.events)
        sizes = [(event.phase, event.bytes_in) for event in sites.events if isinstance(event, PhaseEnded)]
        observations.append((statistics.included, sizes, sites.clock.time, reads.copy()))
        reads.clear()
    assert observations[0] == observations[1] == observations[2]
    assert observations[0][2] > 0.5


@pytest.mark.parametrize(
    ("privacy", "table", "message"),
    [
        ("none", create_cohort(3).assign(age="old"), "column 'age' has 'old'"),
        (BUDGET, create_cohort(101), "has 101 records"),
        (BUDGET, create_cohort(3).astype(str), "a site with a budget must state how numbers are written"),
        ({"unit": "record", "epsilon": 1}, create_cohort(3), "max_records"),
        ({"unit": "group", "epsilon": 1}, create_cohort(3), "needs table.group"),
        ({"unit": "client", "epsilon": 1}, create_cohort(3), "needs a budget with `unit: record`"),
    ],
)
async def test_site_fails_before_it_connects(privacy, table, message, monkeypatch):
    monkeypatch.setattr("secagg.fl.analytics.site.upload_once", lambda *_: pytest.fail("the site connected"))
    identity = Identity.generate("a")
    with pytest.raises(InputError, match=message):
        arguments = (table, MemoryStore(), TABLE_SETTINGS, SitePolicy(privacy=privacy))
        await contribute_table_async("unused", identity, Roster.of([identity]), *arguments)


async def test_without_a_budget_other_sites_or_rows_need_consent():
    sites = Sites("none")
    run_query = partial(sites.run_query, None, {"columns": {"age": {"min": 0, "max": 99}}})
    assert (await sites.run_query(None))[0].figures["rows"] == 90
    sites.tables["a"] = sites.tables["a"][::-1]
    assert (await run_query())[0].figures["rows"] == 90
    sites.identities.append(Identity.generate("d"))
    abort, error = await run_query()
    assert isinstance(abort, RoundAborted) and not abort.is_released and "with other sites" in str(error)
    assert (await run_query(again=True))[0].figures["rows"] == 120
    changed_table = sites.tables["a"].assign(age=lambda table: table.age + 1)
    identity = sites.identities[0]
    with pytest.raises(InputError, match="other values in column 'age'"):
        arguments = (changed_table, sites.stores["a"], sites.settings["a"], sites.policy)
        await contribute_table_async("unused", identity, Roster.of(sites.identities), *arguments)
