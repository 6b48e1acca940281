"""Runs the fuzz targets without atheris: seeds are accepted, and corrupted seeds raise only `SecAggError`."""

import json
from random import Random

import msgpack
import pytest

from secagg import SecAggError
from specs.fuzz import DECODERS, Target, import_targets, run_target
from specs.fuzz.mutation import mutate_document

TARGET_FACTORIES = {
    f"{decoder}/{name}": factory for decoder in DECODERS for name, factory in import_targets(decoder).items()
}


@pytest.mark.parametrize("name", TARGET_FACTORIES)
def test_target_accepts_seeds_and_raises_typed_errors_on_corruption(name):
    target = TARGET_FACTORIES[name]()
    rng = Random(0)
    for seed in target.seeds:
        target.run(seed)
        with pytest.raises(SecAggError):
            target.run(seed[: len(seed) // 16])
    for seed in rng.choices(target.seeds, k=8):
        offset = rng.randrange(len(seed))
        run_target(target, seed[:offset] + rng.randbytes(1) + seed[offset + 1 :])
        run_target(target, mutate_document(seed, rng) or b"")


def test_run_target_propagates_untyped_error():
    with pytest.raises(IndexError):
        run_target(Target(lambda data: data[0], []), b"")


@pytest.mark.parametrize(
    ("tag", "dump", "load"),
    [(b"", lambda value: json.dumps(value).encode(), json.loads), (b"\x84model", msgpack.packb, msgpack.unpackb)],
)
def test_mutation_changes_type_of_nested_value_and_keeps_document_parsable(tag, dump, load):
    rng = Random(0)
    mutants = [mutate_document(tag + dump([{"count": 7}]), rng) for _ in range(500)]
    assert all(mutant.startswith(tag) for mutant in mutants)
    documents = [load(mutant.removeprefix(tag)) for mutant in mutants]
    assert all(expected in documents for expected in ([], [{}], [{"count": 7}] * 2, [{"count": -1}]))
    assert any(f"{document}".startswith(("[{'count': '", "[{'count': [")) for document in documents)


def test_mutation_skips_other_formats():
    assert mutate_document(b"age,grade\n61,II\n", Random(0)) is None
