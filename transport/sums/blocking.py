"""Derives the blocking form of a coroutine function."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any

from secagg.errors import InputError


def make_blocking[**Arguments, Result](
    function: Callable[Arguments, Coroutine[Any, Any, Result]],
) -> Callable[Arguments, Result]:
    """Return a function that runs `function` on a new event loop, and raises `InputError` inside a running one."""

    @wraps(function, assigned=("__module__", "__doc__"))
    def call_blocking(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise InputError(f"an event loop is running here, as in a notebook: use `await {function.__name__}(...)`")
        return asyncio.run(function(*arguments, **options))

    return call_blocking
