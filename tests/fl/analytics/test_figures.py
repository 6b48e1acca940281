"""Without noise, each figure equals that of pandas or SciPy on the pooled table."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_breast_cancer

from secagg import InputError
from secagg.fl.analytics import compute_statistics, load_query
from tests.support.tables import QUERY, create_cohort, split_table


def assert_column_matches(figures, values, column):
    clamped = values.dropna().clip(column["min"], column["max"])
    histogram, edges = np.histogram(clamped, column["bins"], (column["min"], column["max"]))
    assert (figures["count"], figures["missing"]) == (len(clamped), values.isna().sum())
    assert (figures["below"], figures["above"]) == ((values < column["min"]).sum(), (values > column["max"]).sum())
    assert figures["histogram"] == histogram.tolist()
    assert [figures["mean"], figures["std"]] == pytest.approx([clamped.mean(), clamped.std()], rel=1e-7, abs=0)
    assert figures["quantiles"] == pytest.approx(
        list(clamped.quantile(figures["probabilities"])), abs=np.diff(edges)[0]
    )


def test_public_table_matches_pandas_overall_and_by_group():
    table = load_breast_cancer(as_frame=True).frame
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.05)
    columns = {
        "mean area": {"min": 200, "max": 2000, "bins": 18},
        "fractal dimension error": {"min": 0, "max": 0.02, "bins": 200},
        "mean texture": {"min": 0, "max": 40, "bins": 400},
    }
    query = {"columns": columns | {"target": {"categories": [0, 1]}}, "by": "target", "correlations": list(columns)}
    figures = compute_statistics(query | {"quantiles": [0, 0.01, 0.5, 0.99, 1]}, split_table(table)).figures
    for part, rows in [
        (figures, table),
        *((figures["groups"][str(key)], table[table.target == key]) for key in (0, 1)),
    ]:
        assert part["rows"] == len(rows)
        for name, column in columns.items():
            assert_column_matches(part["columns"][name], rows[name], column)
    assert figures["columns"]["target"]["histogram"] == table.target.value_counts().sort_index().tolist()
    for pair in figures["correlations"]:
        first, second = (table[name].clip(columns[name]["min"], columns[name]["max"]) for name in pair["columns"])
        assert pair["count"] == (first + second).count()
        assert pair["correlation"] == pytest.approx(first.corr(second), rel=1e-9)


def test_moments_are_precise_for_large_offsets_and_loose_ranges_over_several_chunks():
    noise = np.random.default_rng(1).normal(size=110_000)
    table = pd.DataFrame({"offset": 1e9 + noise / 10, "tiny": 1e-9 + noise * 1e-10, "huge": 1e30 * (noise + 3)})
    bounds = {"offset": 2e9, "tiny": 1e6, "huge": 1e31}
    columns = {name: {"min": -bound, "max": bound, "bins": 7} for name, bound in bounds.items()}
    figures = compute_statistics({"columns": columns}, split_table(table, 3)).figures
    for name, column in columns.items():
        assert_column_matches(figures["columns"][name], table[name], column)


def test_undefined_figures_are_none():
    table = pd.DataFrame({"empty": [np.nan] * 3, "single": [0.3, None, None], "constant": [0.1] * 3})
    query = {"columns": {name: {"min": 0, "max": 7} for name in table}, "correlations": ["single", "constant"]}
    figures = compute_statistics(query, [table, table[:0], table[1:]]).figures
    moments = {name: (column["mean"], column["std"]) for name, column in figures["columns"].items()}
    assert moments == {"empty": (None, None), "single": (0.3, None), "constant": (pytest.approx(0.1), 0)}
    assert figures["columns"]["empty"]["quantiles"] == [None] * 3
    assert figures["correlations"][0]["correlation"] is None


def test_survival_matches_scipy_on_times_rounded_up_to_their_bin():
    table = create_cohort(900).replace({"grade": {"III": "unknown"}})
    table.loc[:9, "died"] = np.nan
    table.loc[10, "days"] = -5
    survival = compute_statistics(QUERY, split_table(table)).figures["survival"]

    def create_sample(rows):
        rows = rows.dropna()
        times = np.ceil(rows.days.clip(1, 3000) / 30) * 30
        return stats.CensoredData.right_censored(times, (rows.died == 0) | (rows.days > 3000))

    samples = {grade: create_sample(table[table.grade == grade]) for grade in ("I", "II")}
    for curve, sample in [
        (survival, create_sample(table)),
        *((survival["groups"][key], samples[key]) for key in samples),
    ]:
        assert curve["curve"] == pytest.approx(stats.ecdf(sample).sf.evaluate(survival["times"]))
        assert curve["at_risk"][0] == len(sample)
    assert (survival["missing"], survival["below"]) == (10, 1)
    expected = stats.logrank(*samples.values())
    assert survival["log_rank"]["degrees_of_freedom"] == 1  # grade III has no rows
    assert survival["log_rank"]["statistic"] == pytest.approx(expected.statistic**2)
    assert survival["log_rank"]["p_value"] == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "needs `columns` or `survival`"),
        ({"columns": {"a": {"max": 1}}}, "query.columns.a: give a public range"),
        ({"columns": {"a": {"min": 1, "max": 1}}}, "must exceed min"),
        ({"columns": {"a": {"min": 0, "max": "inf"}}}, "columns.a.max"),
        ({"columns": {"a": {"categories": ["x", "X"]}}}, "'x' appears twice"),
        ({"columns": {"a": {"categories": ["x"], "bins": 3}}}, "takes no min"),
        (QUERY | {"by": "age"}, "not listed under `columns` with `categories`"),
        (QUERY | {"correlations": ["age", "grade"]}, "with a range"),
        ({"columns": {str(index): {"min": 0, "max": 1, "bins": 2000} for index in range(17)}}, "the maximum is 32768"),
    ],
)
def test_invalid_query_is_rejected(query, message):
    with pytest.raises(InputError, match=message):
        load_query(query)
