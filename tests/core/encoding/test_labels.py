"""Labelled arrays, and the mean of integers."""

import re

import numpy as np
import optree
import pandas as pd
import pytest

from secagg import InputError, Layout, simulate_round

PAIRS = [("a", "y"), ("a", "n")]


def assert_equal(actual, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("values", "labels", "expected"),
    [
        (pd.Series([9, 1], ["n", "y"]), ["y", "?", "n"], [1, 0, 9]),
        (pd.Series([9, 1, 2], ["n", "y", "n"]), ["y", "n"], [1, 11]),
        (pd.Series([9, 1], pd.CategoricalIndex(["n", "y"])), ["y", "?", "n"], [1, 0, 9]),
        (pd.Series([9, 1], pd.MultiIndex.from_tuples(PAIRS[::-1])), PAIRS, [1, 9]),
        (pd.Series([9, 1, 2], pd.MultiIndex.from_tuples([*PAIRS, PAIRS[0]])), PAIRS, [11, 1]),
        (pd.DataFrame({"n": [9], "y": [1]}), ["y", "n"], [[1, 9]]),
        (pd.DataFrame([[1, 2], [3, 4]], ["n", "y"], ["n", "y"]), ["y", "n"], [[4, 3], [2, 1]]),
    ],
)
def test_expression_in_error_aligns_input(values, labels, expected):
    with pytest.raises(InputError) as error:
        Layout.of(np.zeros(2)).extract_arrays(values)
    expression = re.search("`(.*)`", str(error.value))[1]
    assert eval(expression, {"values": values, "labels": labels, "columns": labels}).tolist() == expected


def test_default_indexes_are_positional():
    assert simulate_round([pd.Series([1, 2])] * 3).sum.tolist() == [3, 6]
    assert_equal(simulate_round([pd.DataFrame([[1, 2]])] * 3).sum, pd.DataFrame([[3, 6]]))
    assert simulate_round([np.array([1, 2]), pd.Series([1, 2]), pd.Series([1, 2])]).sum.tolist() == [3, 6]


def reverse_axes(values):
    return values.iloc[::-1] if values.ndim == 1 else values.iloc[::-1, ::-1]


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(list("yyyn")).value_counts(),
        pd.Series([9, 1], [0, 1]),
        pd.Series([9, 1], pd.CategoricalIndex(["y", "n"])),
        pd.Series([0.5, 2.0], pd.date_range("2024-01-01", periods=2), name="dose"),
        pd.Series([9, 1], pd.interval_range(0, 2)),
        pd.Series([9, 1], pd.MultiIndex.from_tuples(PAIRS)),
        pd.DataFrame({"count": [9, 1], "total": [0.5, 2.0]}, ["y", "n"]),
        pd.DataFrame([[1, 2], [3, 4]], ["y", "n"]),
    ],
)
def test_labels_in_another_order_are_aligned(values):
    assert_equal(simulate_round([values, reverse_axes(values), values]).sum, 3 * values)


def test_columns_with_default_rows_are_aligned_as_whole_tensors():
    frame = pd.DataFrame({"count": [9, 1], "total": [0.5, 200.0]})
    assert Layout.of(frame).names == ["count", "total"]
    assert_equal(simulate_round([frame, frame[["total", "count"]], frame], {"total": 256}).mean, frame)


def test_default_index_is_aligned_with_integer_labels():
    total = simulate_round([pd.Series([9, 1], [1, 0]), pd.Series([1, 9]), pd.Series([1, 9])]).sum
    assert total.to_dict() == {1: 27, 0: 3}


def test_named_levels_in_another_order_are_aligned():
    counts = pd.Series([1, 2, 3, 4], pd.MultiIndex.from_product([list("yn")] * 2, names=["smokes", "drinks"]))
    assert_equal(simulate_round([counts, counts.swaplevel(), counts]).sum, 3 * counts)


@pytest.mark.parametrize(
    "nest", [lambda x: {"a": 1.0, "b": x, "c": 2}, lambda x: [x, x], lambda x: {"a": (x, None, np.ones(2)), "b": x}]
)
def test_nested_pandas_objects_keep_structure_and_labels(nest):
    counts = pd.Series([9, 1], ["y", "n"])
    mean = simulate_round([nest(counts), nest(reverse_axes(counts)), nest(counts)]).mean
    optree.tree_map(assert_equal, mean, nest(counts))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (pd.Series([9], ["y"]), r"'answers/n' is missing.*reindex"),
        (pd.Series([9, 1, 1], ["y", "n", "?"]), r"'answers/\?' is unexpected"),
        (pd.Series([9, 1, 1], ["y", "n", "n"]), r"duplicate label in 'answers'.*groupby"),
        (pd.Series([9, 1]), "'answers/0' is unexpected"),
        (np.array([9, 1]), "'answers' is unexpected"),
        (pd.Series([9, None], ["y", "n"], "Int64"), "'answers/y' is float64"),
        (pd.Series(0, np.arange(70_000)), r"more than 65536 labelled values in 'answers'.*to_numpy"),
    ],
)
def test_labels_that_cannot_be_aligned_are_rejected(other, message):
    with pytest.raises(InputError, match=message):
        simulate_round([{"answers": values} for values in [pd.Series([9, 1], ["y", "n"])] * 2 + [other]])


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [(("dims", "coords"), "transpose"), (("columns", "select"), r"select\(columns\)")],
)
def test_other_labelled_types_are_recognised_by_attributes(attributes, expected_message):
    labelled_type = type("Labelled", (), dict.fromkeys(attributes) | {"__array__": lambda *_, **__: np.zeros(2)})
    with pytest.raises(InputError, match=expected_message):
        Layout.of({"x": labelled_type()})


def test_self_referential_list_is_rejected():
    values = []
    values.append(values)
    with pytest.raises(InputError, match="contains itself"):
        Layout.of(values)


@pytest.mark.parametrize("create_array", [np.array, lambda values: pytest.importorskip("torch").tensor(values)])
def test_float64_mean_of_integers_is_not_rounded(create_array):
    result = simulate_round([create_array(values) for values in ([1, 0], [0, 2], [0, 3])])
    assert result.float64_mean.tolist() == [1 / 3, 5 / 3]
    assert result.mean.tolist() == [0, 2]
