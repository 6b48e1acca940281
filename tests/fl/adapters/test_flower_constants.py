"""Frozen weights and buffers: under DP, none is noised or loses its change unless the server has stated its role."""

import pytest

from tests.support.flower_federation import Federation, create_record, create_reply

# isort: split
import numpy as np
import torch
from flwr.app import ArrayRecord

from secagg import InputError, RoundAborted
from secagg.dp import Ledger
from secagg.fl.adapters.flower import SecureMod
from secagg.fl.adapters.host.simulation import StoppedClock

DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 0.2}


def create_module(*buffer_names):
    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"backbone": torch.nn.Linear(100, 100), "norm": torch.nn.BatchNorm1d(4)})
    for index, name in enumerate(buffer_names):
        module.register_buffer(name, torch.ones(4, 4).tril(index))
    return module


def create_federation(key_directory, changed_name, has_budget=True):
    def train(message, _):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        arrays[changed_name] += 0.25
        return create_reply(message, create_record(**arrays), {"num-examples": 1})

    return Federation(key_directory, train, SecureMod(clock=StoppedClock()), epsilon=100.0 if has_budget else None)


def compute_changes(federation, model, **options):
    [reply] = federation.create_secure_grid(**options).send_and_receive(federation.create_messages(model=model))
    return {name: array.numpy() - model[name].numpy() for name, array in reply.content["arrays"].items()}


def test_dp_without_constants_is_rejected_before_any_charge(tmp_path):
    module = create_module("average")  # it is alive, but only the ClientApp freezes its backbone
    federation = create_federation(tmp_path, "average")
    with pytest.raises(InputError, match=r"'average', 'backbone\.weight'.*`constants=\[\]`"):
        compute_changes(federation, ArrayRecord(module.state_dict()), **DP_OPTIONS)
    assert Ledger.read(federation.open_store(0)).rounds == 0


@pytest.mark.parametrize("buffer_name", ["average", "norm.running_mean"])
def test_dp_rejects_module_with_buffer_of_unknown_role(tmp_path, buffer_name):
    module = create_module("average") if buffer_name == "average" else create_module()
    module["backbone"].requires_grad_(False)
    module["norm"].train(buffer_name == "average")  # the ClientApp's `train()` may undo eval mode
    with pytest.raises(InputError, match=rf"buffers '{buffer_name}'.*frozen parameters 'backbone\.weight'"):
        Federation(tmp_path).create_secure_grid(constants=module, **DP_OPTIONS)


def test_dp_keeps_listed_constants_and_the_change_of_another_buffer(tmp_path):
    model = ArrayRecord(create_module("average", "mask").state_dict())
    federation = create_federation(tmp_path, "average")
    changes = compute_changes(federation, model, constants=["backbone.*", "mask"], **DP_OPTIONS)
    assert not any(changes[name].any() for name in ("backbone.weight", "backbone.bias", "mask"))
    assert changes["average"].mean() == pytest.approx(0.25, abs=0.09)  # 7 deviations of the noise


@pytest.mark.parametrize("has_indices", [False, True])
def test_dp_reads_frozen_and_tied_parameters_from_module(tmp_path, has_indices):
    module = create_module()
    module["tied"] = module["backbone"].requires_grad_(False)
    state = module.state_dict()
    model = ArrayRecord([tensor.numpy() for tensor in state.values()] if has_indices else state)
    federation = create_federation(tmp_path, "2" if has_indices else "norm.weight")
    changes = compute_changes(federation, model, constants=module, **DP_OPTIONS)
    noised_keys = [key for key, change in zip(state, changes.values(), strict=True) if change.any()]
    assert noised_keys == ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"]


def test_module_without_dp_omits_frozen_parameters_and_averages_buffers(tmp_path):
    module = create_module("average")
    module["backbone"].requires_grad_(False)
    federation = create_federation(tmp_path, "average", has_budget=False)
    changes = compute_changes(federation, ArrayRecord(module.state_dict()), constants=module)
    np.testing.assert_allclose(changes["average"], 0.25, atol=1e-6)
    assert len(federation.serialize_replies()) < 5 * 4 * module["backbone"].weight.numel()


def test_site_with_budget_logs_wrong_constants_and_still_uploads(tmp_path, caplog):
    federation = create_federation(tmp_path, "w")
    compute_changes(federation, create_record(frozen=[1.0], w=[0.5]), constants=["w"], **DP_OPTIONS)
    assert "lists ['w'] as constants" in caplog.text and "did not change ['frozen']" in caplog.text
    assert not federation.get_error_reasons() and b"frozen" not in federation.serialize_replies()


@pytest.mark.parametrize(
    ("constants", "error_type", "expected_text"),
    [
        (["x*"], InputError, r"'x\*', which matches none of the tensors 'v', 'w'"),
        (["*"], InputError, "every floating-point tensor"),
        (["w"], RoundAborted, "the app changed tensor 'w'"),
    ],
)
def test_wrong_constants_without_dp_are_named(tmp_path, constants, error_type, expected_text):
    federation = create_federation(tmp_path, "w", has_budget=False)
    with pytest.raises(error_type, match=expected_text):
        compute_changes(federation, create_record(v=[1.0], w=[0.5]), constants=constants)


@pytest.mark.parametrize("is_affine", [True, False])
def test_dp_rejects_module_with_statistics_in_a_frozen_part(tmp_path, is_affine):
    module = create_module()  # in train mode, whereas a ClientApp often calls `backbone.eval()`
    module["backbone"] = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4, affine=is_affine))
    module["backbone"].requires_grad_(False)
    with pytest.raises(InputError, match=r"buffers 'backbone\.1\.running_mean', 'backbone\.1\.running_var':"):
        Federation(tmp_path).create_secure_grid(constants=module, **DP_OPTIONS)
