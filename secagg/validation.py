"""Validation of arguments and of stored format versions."""

import math
import reprlib
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from secagg.errors import InputError, StorageError

MAX_FLOAT = sys.float_info.max  # as a `maximum`, accepts every finite number


def validate_type(value: object, name: str, expected_type: Any, description: str) -> None:
    """Raise `InputError` unless `value` is an instance of `expected_type`, which `description` names in the message."""
    if not isinstance(value, expected_type):
        raise InputError(f"{name} must be {description}, not {type(value).__name__}")


def validate_int(value: object, name: str, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    """Return `value` as an `int`. NumPy integers are accepted; booleans and floats are not.

    Raises:
        InputError: `value` is not an integer from `minimum` to `maximum`. The message starts with `name`.
    """
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum}, not {reprlib.repr(value)}")
    return int(value)


def validate_float(
    value: object, name: str, minimum: float = 1e-30, maximum: float = 1e30, *, exclusive: bool = False
) -> float:
    """Return `value` as a `float`. Any real type is accepted; booleans and NaN are not.

    Raises:
        InputError: `value` is not a number from `minimum` to `maximum`, or equals either while `exclusive` is true.
            The message starts with `name`.
    """
    number = _convert_to_builtin(value)
    if minimum < number < maximum or (not exclusive and number in (minimum, maximum)):
        return float(number)
    if exclusive:
        expected = f"a number above {minimum:g} and below {maximum:g}"
    elif maximum == MAX_FLOAT:
        expected = f"a finite number of at least {minimum:g}"
    else:
        expected = f"a number from {minimum:g} to {maximum:g}"
    raise InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def validate_format_version(
    found: object, expected: object, description: str, error_type: Callable[[str], Exception] = StorageError
) -> None:
    """Raise `error_type(message)` if the stored version `found` differs from `expected`.

    The message is "`description` has format `found`; this release reads `expected`".
    """
    if found != expected:
        # A format that stores its version as a string is reported without quotes.
        is_digit_string = isinstance(expected, str) and isinstance(found, str) and found.isdecimal()
        version = f"{found!s:.20}" if is_digit_string else reprlib.repr(found)
        raise error_type(f"{description} has format {version}; this release reads {expected}")


def _convert_to_builtin(value: object) -> float:
    """Return a Python number, whose comparisons are exact and cannot overflow, or NaN if `value` is not real."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    try:
        return int(value) if isinstance(value, Integral) else float(value)
    except OverflowError:
        return math.nan
