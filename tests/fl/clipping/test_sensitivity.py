"""One unit moves the integers by at most the radius, and each countermeasure is needed for that."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.studies.sensitivity import MODELS, Attack, measure_change, search_max_change
from secagg.dp.mechanisms import record_level
from secagg.dp.mechanisms.clipped_sums import MAX_CLIPPING_MARGIN
from secagg.fl.clipping import grid_sum, terms

PLAIN = Attack(1, 0, 0, 0, -10, 0, 0, 0)


@pytest.mark.parametrize("model_name", MODELS)
def test_search_reaches_but_does_not_exceed_radius(model_name):
    assert 1 - MAX_CLIPPING_MARGIN < search_max_change(model_name, 16) <= 1


def use_float32_factors(monkeypatch):
    def store_factors(term, left, right):
        term._left, term._right = left.clone(), right.clone()

    monkeypatch.setattr(terms.OuterProductTerm, "__init__", store_factors)
    monkeypatch.setattr(
        terms.OuterProductTerm,
        "write_sum",
        lambda term, scales, out: out.copy_(torch.einsum("b,bti,btj->ij", scales.float(), *term.tensors).flatten()),
    )


def keep_non_finite_rows(monkeypatch):
    monkeypatch.setattr(terms.Term, "zero_rows", lambda *_: None)


def remove_margin(monkeypatch):
    monkeypatch.setattr(grid_sum, "compute_row_radius", lambda radius, *_: radius)


@pytest.mark.parametrize(
    ("inject_fault", "model_name", "attack"),
    [
        (use_float32_factors, "linear", replace(PLAIN, input_exponent=55, gradient_exponent=-80, clip_exponent=-29)),
        (use_float32_factors, "linear on a sequence", replace(PLAIN, residual_exponent=-22, clip_exponent=-29)),
        (keep_non_finite_rows, "linear", replace(PLAIN, special_value=math.nan)),
        (remove_margin, "linear", replace(PLAIN, seed=0)),
    ],
    ids=["underflow", "cancellation", "NaN", "rounding"],
)
def test_attack_exceeds_radius_only_with_injected_fault(inject_fault, model_name, attack, monkeypatch):
    def measure_max_change():
        return max(measure_change(model_name, replace(attack, seed=attack.seed + 2 * n), "cpu", 64) for n in range(6))

    assert measure_max_change() <= 1
    inject_fault(monkeypatch)
    assert measure_max_change() > 1


@pytest.mark.parametrize(
    ("row_count", "dtype"), [(grid_sum.MAX_CPU_ROWS, torch.float32), (grid_sum.MAX_GPU_ROWS, torch.float64)]
)
def test_margin_on_coarsest_grid_is_within_stated_maximum(row_count, dtype):
    assert grid_sum.compute_row_radius(128_000, 1000**2, row_count, dtype) > 128_000 * (1 - MAX_CLIPPING_MARGIN)


def test_reduced_matmul_precision_selects_float64(monkeypatch):
    assert grid_sum.select_sum_dtype(torch.device("cpu")) == torch.float32
    assert grid_sum.select_sum_dtype(torch.device("cuda")) == torch.float64
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision="bf16"))
    assert grid_sum.select_sum_dtype(torch.device("cpu")) == torch.float64


def test_failing_row_does_not_change_the_rounding_of_the_others():
    rows = torch.randn(16, 1000, generator=torch.Generator().manual_seed(0))

    def compute_sum(failing_index, is_sampled):
        def compute_terms(indices):
            if failing_index in indices:
                raise ValueError
            return [terms.DenseTerm(rows[indices])]

        total = np.zeros(1000, np.int32)
        clipped_sum = grid_sum.GridSum(compute_terms, [1000], 1.0, 1 << 16, total, torch.device("cpu"))
        record_level._add_call(clipped_sum, np.arange(16), is_sampled)
        return total

    expected = compute_sum(-1, np.arange(16) != 5)
    assert expected.any() and np.array_equal(compute_sum(5, np.ones(16, bool)), expected)


def test_sum_beyond_lane_wraps_around():
    total = np.zeros(1, np.int32)
    compute_terms = lambda indices: [terms.DenseTerm(torch.full((len(indices), 1), 0.5))]  # noqa: E731
    clipped_sum = grid_sum.GridSum(compute_terms, [1], 1.0, 1 << 30, total, torch.device("cpu"))
    clipped_sum.add_rows(np.arange(5), np.ones(5, bool))
    assert total[0] == 5 * 2**29 - 2**32
