"""Imports the user's code that a setting names as `module:name`."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from secagg.errors import InputError


def import_reference(reference: str, purpose: str, kind: str) -> Callable[..., object]:
    """Return the callable `module:name`. The working directory is searched last.

    Args:
        reference: The setting's value.
        purpose: What it is for, such as "task", for error messages.
        kind: "function" or "class", for error messages.

    Raises:
        InputError: `reference` is malformed, or names nothing callable.
    """
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InputError(f"the {purpose} must be written module:{kind}, not {reference!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        value: object = getattr(importlib.import_module(module_name), name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"the {purpose} {reference} cannot be imported: {error}") from None
    if not callable(value):
        raise InputError(f"the module {module_name} has no {kind} {name}")
    return value
