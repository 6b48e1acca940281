"""The validators of numbers and format versions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from secagg import InputError, StorageError
from secagg.validation import MAX_FLOAT, validate_float, validate_format_version


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, np.float32(0.5), np.int64(3), Fraction(1, 4), MAX_FLOAT])
def test_validate_float_converts_any_real_type(value):
    number = validate_float(value, "epsilon", 0, MAX_FLOAT)
    assert type(number) is float
    assert number == value


@pytest.mark.parametrize("value", [-1, True, "1", math.nan, math.inf, 10**5000, Fraction(10**400)], ids=range(7))
def test_validate_float_rejects_invalid_value(value):
    with pytest.raises(InputError, match="epsilon must be a finite number of at least 0"):
        validate_float(value, "epsilon", 0, MAX_FLOAT)


@pytest.mark.parametrize("value", [0, 1])
def test_validate_float_rejects_endpoints_if_exclusive(value):
    with pytest.raises(InputError, match="above 0 and below 1"):
        validate_float(value, "delta", 0, 1, exclusive=True)


def test_validate_format_version_reports_both_versions():
    validate_format_version(1, 1, "the file")
    with pytest.raises(StorageError, match=r"^the file has format 2; this release reads 1$"):
        validate_format_version("2", "1", "the file")
    with pytest.raises(InputError, match="has format '1'"):
        validate_format_version("1", 1, "the file", InputError)
