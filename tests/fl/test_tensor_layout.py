"""A model's snapshots and in-place reads equal what the safetensors library writes and reads."""

import copy
import hashlib

import pytest
import safetensors.torch
import torch
from torch import nn

from secagg import InputError
from secagg.fl.client.model_sync import SiteModel
from secagg.fl.config.sections import LocalTraining
from secagg.fl.model_serialization import serialize_tensors
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.fl.shared_model import SharedModel
from secagg.fl.tensor_layout import TensorLayout

DTYPES = (torch.bool, torch.int8, torch.bfloat16, torch.float16, torch.int32, torch.float64, torch.complex64)


def create_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {str(dtype): (torch.randn(3, generator=generator) * 9).to(dtype) for dtype in DTYPES}
    matrix = torch.randn(3, 5, generator=generator)
    return tensors | {"empty": matrix[:0], "scalar": matrix[1, 1], "transposed": matrix.T, "strided": matrix[:1, 2]}


def test_layout_reads_and_writes_library_bytes():
    layout = TensorLayout(create_tensors(0))
    tensors = create_tensors(1)
    data = layout.pack_tensors(tensors, serialize_tensors(create_tensors(0)))
    assert data == serialize_tensors(tensors)
    torch.testing.assert_close(layout.view_tensors(data), safetensors.torch.load(data), rtol=0, atol=0)


def test_layout_does_not_view_other_header_length_or_alignment():
    tensors = {"a": torch.ones(2), "b": torch.zeros(2)}
    layout = TensorLayout(tensors)
    data = serialize_tensors(tensors)
    for other in (data.replace(b'"a"', b'"c"'), data[:-4], data + bytes(4), memoryview(b" " + data)[1:]):
        assert layout.view_tensors(other) is None


@pytest.mark.parametrize("study", ["", "a", "abc"])
def test_site_reads_model_of_context_in_place(study):
    model = SharedModel(nn.Linear(3, 3))
    context = Context.create(RoundConfig(round=1, training=LocalTraining(), study=study), model).pack()
    model.parse(model.serialize())
    first, second = (model.parse(Context.unpack(context).model)["weight"] for _ in range(2))
    assert first.data_ptr() == second.data_ptr() and torch.equal(first, model.module.weight)


def test_snapshot_is_reused_until_model_changes():
    model = SharedModel(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)))
    changes = [
        lambda: model.module[0].bias.data.add_(1),
        lambda: model.set_statistic_names(["1.bias"]),
        lambda: model.module.double(),
    ]
    for apply_change in changes:
        previous = model.get_snapshot()
        assert model.get_snapshot() is previous
        apply_change()
        snapshot = model.get_snapshot()
        assert snapshot.data == model.serialize() != previous.data
        assert snapshot.digest == hashlib.sha256(snapshot.data).hexdigest()


def create_model_with_cache(statistic_names=()):
    module = nn.Linear(3, 3)
    module.register_buffer("cache", torch.zeros(4))
    return SharedModel(copy.deepcopy(module), statistic_names), SiteModel(module, statistic_names)


@pytest.mark.parametrize("cache", [torch.zeros(4), torch.ones(9), None], ids=["unchanged", "resized", "removed"])
def test_refusal_of_constants_does_not_depend_on_training(cache):
    """A buffer that grows with a batch would reveal the record count to a coordinator that tries each shape."""
    coordinator_model, site_model = create_model_with_cache()
    site_model.module.cache = cache
    site_model.module.register_buffer("added", torch.ones(1))
    for guess in ({"cache": torch.zeros(9)}, {"added": torch.ones(1)}):
        with pytest.raises(InputError, match="do not fit"):
            site_model.load_constants(serialize_tensors(guess))
    site_model.load_constants(coordinator_model.serialize_constants())
    site_model.load(coordinator_model.serialize())


def test_next_round_restores_resized_statistic():
    coordinator_model, site_model = create_model_with_cache(["cache"])
    site_model.module.cache = torch.ones(9)
    with pytest.raises(InputError, match="resized the tensor 'cache'"):
        site_model.validate_shapes(site_model.state)
    site_model.load(coordinator_model.serialize())
    assert site_model.module.cache.tolist() == [0] * 4
