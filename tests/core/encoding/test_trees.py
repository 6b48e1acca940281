"""Nested inputs, and arrays from JAX."""

import os
import subprocess
import sys
from collections import OrderedDict
from importlib.util import find_spec
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import optree
import pandas as pd
import pytest

import secagg
from secagg import InputError, Layout, simulate_round
from tests.support.rounds import Cohort


class Moments(NamedTuple):
    first: object
    second: object


def nest_in_dicts(value, depth):
    for _ in range(depth):
        value = {"a": value}
    return value


STRUCTURES = {
    "nested dicts": (lambda x: {"z": {"b": x(2), "a": x(3)}, "y": {}}, ["z/a", "z/b"]),
    "weight list": (lambda x: [x((2, 3)), x(3)], ["0", "1"]),
    "layer tuples": (lambda x: [(x((2, 2)), x(2)), (), (x(2), x(2))], ["0/0", "0/1", "2/0", "2/1"]),
    "tuple keys": (
        lambda x: {("dense", "kernel"): x(2), ("dense", 0): x(2), 7: x(1)},
        ["7", "dense/0", "dense/kernel"],
    ),
    "named tuple": (lambda x: Moments(x(2), x(2)), ["first", "second"]),
    "list of named tuples": (lambda x: [Moments(x(2), x(2))], ["0/first", "0/second"]),
    "optimizer state": (lambda x: (Moments(OrderedDict(w=x(2)), None), None), ["0/first/w"]),
    "maximum depth": (lambda x: nest_in_dicts(x(1), 32), ["/".join("a" * 32)]),
}


def fill_bfloat16_tensor(shape, value):
    return pytest.importorskip("torch").from_numpy(np.full(shape, value)).bfloat16()


@pytest.mark.parametrize("full", [np.full, fill_bfloat16_tensor])
@pytest.mark.parametrize(("build", "names"), STRUCTURES.values(), ids=STRUCTURES)
def test_mean_has_the_structure_and_types_of_the_inputs(build, names, full):
    inputs = [build(lambda shape, value=value: full(shape, value)) for value in (1.0, 2.0, 6.0)]
    assert sorted(Layout.of(inputs[0]).names) == names
    assert repr(simulate_round(inputs).mean) == repr(build(lambda shape: full(shape, 3.0)))


def check_jax_parameters():
    import jax.numpy as jnp

    def build(value):
        kernel = jnp.full((2, 3), value, jnp.bfloat16)
        return {
            "params": {"kernel": kernel, "host": np.asarray(kernel), "bias": jnp.full(3, value, "f4")},
            "step": jnp.int32(4),
        }

    result = simulate_round([build(value) for value in (1.0, 2.0, 6.0)])
    assert repr(result.mean) == repr(build(3.0))
    assert result.sum["params"]["kernel"].dtype == np.float64


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_parameters_come_back_as_jax_arrays():
    """JAX runs in its own process, because its threads could deadlock the tests that fork."""
    code = "from tests.core.encoding.test_trees import check_jax_parameters; check_jax_parameters()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


def test_server_restores_structure_and_clients_align_by_name():
    cohort = Cohort(3)
    cohort.encoding = secagg.FixedPoint(Layout.of({"layer": {"w": 0.0, "b": 0.0}}))
    cohort.updates = {
        "a": secagg.Update({"layer": {"w": 1.0, "b": 2.0}}),
        "b": secagg.Update(MappingProxyType({"layer": MappingProxyType({"b": 2.0, "w": 1.0})})),
        "c": secagg.Update({"layer/b": 2.0, "layer/w": 1.0}),
    }
    assert cohort.start().finish().sum == {"layer": {"w": 3, "b": 6}}


def test_regular_lists_are_arrays():
    assert Layout.of([np.ones(2), np.ones(2)]).tensors[0].shape == (2, 2)
    assert Layout.of({"a": [np.ones(2), np.ones(2)]}).names == ["a"]
    values = {"a": {"matrix": [[1, 2], [3, 4]], "series": pd.Series([1.0, 2.0])}}
    total = optree.tree_map(lambda array: array.tolist(), simulate_round([values] * 3).sum)
    assert total == {"a": {"matrix": [[3, 6], [9, 12]], "series": [3, 6]}}


def test_bound_applies_to_a_subtree():
    values = {"params": {"w": 0.5, "scale": 30.0}, "statistics": {"variance": 1e6}}
    bounds = {"params": 1, "params/scale": 32, "statistics": 2**20}
    result = simulate_round([values] * 3, bounds)
    assert result.mean == values
    assert result.error_bounds["params/w"] < result.error_bounds["params/scale"] < 1e-6


def build_cyclic_dict():
    values = {}
    values["a"] = values
    return values


def build_shared_tree(container):
    values = {"a": 1.0}
    for _ in range(30):
        values = container(values)
    return values


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nest_in_dicts(1.0, 33), "more than 32 levels"),
        (lambda: nest_in_dicts(1.0, 5000), "more than 32 levels"),
        (build_cyclic_dict, "contains itself"),
        (lambda: build_shared_tree(lambda child: {"a": child, "b": child}), "more than 262144 containers"),
        (lambda: {"a/b": 1.0, "a": {"b": 1.0}}, "two arrays of the input have the path 'a/b'"),
        (lambda: {"a": {0.5: 1.0}}, "keys must be strings"),
        (lambda: {"a": {"b": "text"}}, "tensor 'a/b' has dtype"),
        (lambda: {"a": {"b": pd.Series([1, 2], ["x", "x"])}}, "a duplicate label in 'a/b'"),
    ],
)
def test_invalid_nesting_is_rejected(build, message):
    with pytest.raises(InputError, match=message):
        Layout.of(build())


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"a": x}, lambda x: [(0.0, 0.0), x]])
def test_named_tuple_is_not_added_to_an_array_by_position(nest):
    with pytest.raises(InputError, match="holds a named tuple"):
        simulate_round([nest((1.0, 2.0))] * 2 + [nest(Moments(1.0, 2.0))])


def test_error_names_the_path_of_a_missing_tensor():
    with pytest.raises(InputError, match="tensor 'b' is missing"):
        simulate_round([{"a": [np.ones(1)] * 2, "b": 1.0}] * 2 + [{"a": [np.ones(1)] * 2}])
    with pytest.raises(InputError, match="tensor 'a/c' is missing"):
        simulate_round([{"a": {"b": 1.0, "c": 1.0}}] * 2 + [{"a": {"b": 1.0}}])
