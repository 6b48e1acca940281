"""Coverage-guided fuzzing of the decoders with atheris: `python -m specs.fuzz DECODER SECONDS`.

A run fails on any exception other than `SecAggError`, when it exceeds the memory limit, or when an input times out.
The corpus and any failing input are kept in build/fuzz/DECODER. A decoder is a module with several `TARGETS`, and the
first byte of an input selects one.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

from secagg import InputError, MemoryStore, SecAggError

DECODERS = ("records", "machines", "network", "files", "training", "statistics", "adapters")
FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "tests/released/format_1"
_TEMP_DIRECTORY = TemporaryDirectory()


class Target(NamedTuple):
    """A function to fuzz, and valid inputs that seed its corpus."""

    run: Callable[[bytes], object]
    seeds: list[bytes]


def import_targets(decoder: str) -> dict[str, Callable[[], Target]]:
    """Return the factory of each target of `decoder`, by name."""
    return dict(import_module(f"{__name__}.{decoder}").TARGETS)


def run_target(target: Target, data: bytes) -> None:
    """Run `target` on `data`, and suppress only `SecAggError`."""
    with suppress(SecAggError):
        target.run(data)


def create_temp_directory() -> Path:
    """Return a new directory that is removed when the interpreter exits."""
    return Path(mkdtemp(dir=_TEMP_DIRECTORY.name))


def create_file_target(
    file_name: str, read_file: Callable[[Path], object], seed: bytes | Callable[[Path], object]
) -> Target:
    """Fuzz `read_file`. `seed` is the content of a valid file, or a function that writes one."""
    path = create_temp_directory() / file_name
    if callable(seed):
        seed(path)
        seed = path.read_bytes()

    def read_input(data: bytes) -> object:
        path.write_bytes(data)
        return read_file(path)

    return Target(read_input, [seed])


def create_store_target(read_store: Callable[[MemoryStore], object], contents: Iterable[Mapping[str, bytes]]) -> Target:
    """Fuzz the reader of one stored record. Each of `contents` maps that record's key to a valid value."""
    keys, seeds = zip(*(item for content in contents for item in content.items()), strict=True)
    (key,) = set(keys)

    def read_input(data: bytes) -> object:
        store = MemoryStore()
        store.values[key] = data
        return read_store(store)

    return Target(read_input, list(seeds))


def load_json(data: bytes) -> Any:
    """Parse the input of a target whose decoder takes an object, or raise `InputError`."""
    try:
        return json.loads(data)
    except ValueError, RecursionError:
        raise InputError("the input is not JSON") from None
