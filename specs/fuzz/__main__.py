"""The command line of the fuzzer."""

import argparse
import gc
import resource
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from random import Random
from types import FunctionType

from specs import fuzz
from specs.fuzz.mutation import mutate_document

MEMORY_LIMIT_MB = 400  # above the size of the process after its imports, which torch would dominate
INPUT_TIMEOUT_SECONDS = 20
MAX_INPUT_BYTES = 1 << 16
MAX_TIME_SHARES = 2  # the time that one target may take, in equal shares of the run
RESEED_PROBABILITY = 0.2  # libFuzzer drops a seed that adds no coverage, and its target would get no input
# atheris 3.1 leaks the result of each comparison that it traces, and these modules compare large arrays.
_UNTRACED_MODULES = tuple(f"secagg.dp.accounting.{name}" for name in ("convolution", "losses", "pld"))


def _iterate_secagg_functions() -> Iterator[FunctionType]:
    for instance in gc.get_objects():
        if type(instance) is FunctionType and str(instance.__module__).startswith("secagg"):
            yield instance


def _write_corpus(corpus_directory: Path, targets: list[fuzz.Target]) -> None:
    """Write each seed to a file, prefixed with the index of its target."""
    corpus_directory.mkdir(parents=True, exist_ok=True)
    inputs = [bytes([target_index]) + seed for target_index, target in enumerate(targets) for seed in target.seeds]
    for input_index, data in enumerate(inputs):
        (corpus_directory / f"seed-{input_index}").write_bytes(data)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m specs.fuzz", description=fuzz.__doc__)
    parser.add_argument("decoder", choices=fuzz.DECODERS)
    parser.add_argument("seconds", type=int)
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error(f"seconds must be at least 1, got {arguments.seconds}")
    atheris = import_module("atheris")  # Imported late, so that the targets can be tested without it.

    targets = [create_target() for create_target in fuzz.import_targets(arguments.decoder).values()]
    output_directory = Path("build/fuzz", arguments.decoder)
    corpus_directory = output_directory / "corpus"
    _write_corpus(corpus_directory, targets)
    for function in _iterate_secagg_functions():
        if function.__module__ not in _UNTRACED_MODULES:
            atheris.instrument_func(function)

    # A slow target would otherwise take nearly all of the time.
    remaining_seconds = [MAX_TIME_SHARES * arguments.seconds / len(targets)] * len(targets)

    def dispatch_input(data: bytes) -> None:
        if data and remaining_seconds[target_index := data[0] % len(targets)] > 0:
            start_time = time.monotonic()
            fuzz.run_target(targets[target_index], data[1:])
            remaining_seconds[target_index] -= time.monotonic() - start_time

    def mutate_input(data: bytes, max_bytes: int, seed: int) -> bytes:
        """Keep the byte that selects the target, and mutate a value or the bytes with equal probability."""
        rng = Random(seed)
        if rng.random() < RESEED_PROBABILITY:
            target_index = rng.randrange(len(targets))
            data = bytes([target_index]) + rng.choice(targets[target_index].seeds)
        body = mutate_document(data[1:], rng) if rng.randrange(2) else None
        return (data[:1] + (body or bytes(atheris.Mutate(data[1:], max_bytes))))[:max_bytes]

    options = {
        "max_total_time": arguments.seconds,
        "max_len": MAX_INPUT_BYTES,
        "timeout": INPUT_TIMEOUT_SECONDS,
        "rss_limit_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024 + MEMORY_LIMIT_MB,
        "artifact_prefix": f"{output_directory}/",
        "print_final_stats": 1,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([parser.prog, str(corpus_directory), *flags], dispatch_input, custom_mutator=mutate_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
