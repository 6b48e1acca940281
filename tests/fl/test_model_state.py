"""Models of any structure give the result of plain FedAvg, or an error that names the tensor."""

import asyncio
import copy
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from secagg import InputError, wire
from secagg.fl import SitePolicy, Task, simulate
from secagg.fl.client.model_sync import SiteModel
from secagg.fl.model_serialization import serialize_model
from secagg.fl.model_state import find_unnamed_variances
from secagg.fl.rounds.requests import ModelReply, ModelRequest
from secagg.fl.shared_model import SharedModel
from secagg.transport import Refused
from tests.support.clocks import SkippingClock
from tests.support.plain_fedavg import (
    assert_same_state,
    create_parties,
    make_config,
    make_datasets,
    run_parties,
    train_plain_fedavg,
)

CLIENT_DP = "security.differential_privacy={enabled: true, noise_multiplier: 8}"
CLIENT_BUDGET = SitePolicy(privacy={"unit": "client", "epsilon": 9, "step_seconds": 60})


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(3)


class Stack(nn.Module):
    """Applies `layers` in the order of their names, and declares them in `order`."""

    def __init__(self, layers, order=None):
        super().__init__()
        self.layer_count = len(layers)
        for index in order or range(len(layers)):
            self.add_module(f"layer{index}", layers[index])

    def forward(self, inputs):
        for index in range(self.layer_count):
            inputs = self.get_submodule(f"layer{index}")(inputs)
        return inputs


class Gate(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, inputs):
        return (inputs[:, None] + self.mask).softmax(-1).sum(1)


class MovingCentre(nn.Module):
    """Changes its buffers from its `first_call`-th training call."""

    def __init__(self, first_call=1):
        super().__init__()
        self.calls_left = first_call
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, inputs):
        self.calls_left -= 1
        if self.training and self.calls_left <= 0:
            self.centre = 0.5 * self.centre + 0.5 * inputs.detach().mean(0)
            self.updates += 1
        return inputs - self.centre


class ComplexLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3, dtype=torch.complex64))

    def forward(self, inputs):
        return (inputs.to(torch.complex64) @ self.weight).abs()


class ExtraState(nn.Linear):
    def __init__(self, state):
        super().__init__(3, 3)
        self.extra = state

    def get_extra_state(self):
        return copy.deepcopy(self.extra)

    def set_extra_state(self, state):
        self.extra = state


def create_causal_mask():
    return torch.full((3, 3), -torch.inf).triu(1)


def train_sites(model, site_models, datasets, *overrides, **options):
    """Return the summary, the outcome of each site, and the errors of their refusals."""
    site_tasks = [Task(site_model, data) for site_model, data in zip(site_models, datasets, strict=True)]
    events = []
    summary, outcomes = run_parties(
        *create_parties(make_config(*overrides), Task(model), site_tasks, **options), events.append
    )
    return summary, outcomes, [str(event.error) for event in events if isinstance(event, Refused)]


def check_plain_result(model, datasets):
    expected = train_plain_fedavg(model, datasets)
    summary = simulate(make_config(), Task(model, datasets))
    assert_same_state(model, expected)
    assert not any(record.aborted or record.missing for record in summary.history)


LAYER_FACTORIES = {
    "linear": lambda: nn.Linear(3, 3),
    "frozen": lambda: nn.Linear(3, 3).requires_grad_(False),
    "half frozen": lambda: (layer := nn.Linear(3, 3), layer.weight.requires_grad_(False))[0],
    "batch norm": lambda: nn.BatchNorm1d(3),
    "frozen batch norm": lambda: nn.BatchNorm1d(3).requires_grad_(False).eval(),
    "mask": lambda: Gate(create_causal_mask()),
    "moving centre": MovingCentre,
    "complex": ComplexLinear,
    "extra state": lambda: ExtraState(torch.randn(2)),
}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*LAYER_FACTORIES, "tied"]), min_size=1, max_size=5), st.randoms())
def test_generated_modules_match_plain_fedavg(kinds, rng):
    def create_model(seed):
        torch.manual_seed(seed)
        layers = [nn.Linear(3, 3)]
        layers += [layers[0] if kind == "tied" else LAYER_FACTORIES[kind]() for kind in kinds]
        return Stack(layers, rng.sample(range(len(layers)), len(layers)))

    datasets = make_datasets(3)
    model = create_model(0)
    site_models = [create_model(seed) for seed in (0, 1, 2, 3)]
    expected = train_plain_fedavg(model, datasets)
    _, outcomes, refusals = train_sites(model, site_models, datasets)
    assert not refusals and not any(outcomes)
    for trained_model in (model, *site_models):
        assert_same_state(trained_model, expected, 1e-4)


def test_layers_in_another_order_give_plain_result():
    layers = [nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)]
    model = Stack(layers)
    datasets = make_datasets(3)
    expected = train_plain_fedavg(model, datasets)
    orders = ([0, 1, 2], [2, 1, 0], [0, 1, 2], [1, 2, 0])
    train_sites(model, [Stack(copy.deepcopy(layers), order) for order in orders], datasets)
    assert_same_state(model, expected)


@pytest.mark.parametrize("layer", [ComplexLinear, MovingCentre, lambda: Gate(create_causal_mask())])
def test_unusual_state_gives_plain_result(layer):
    check_plain_result(nn.Sequential(nn.Linear(3, 3), layer()), make_datasets(3))


def test_spectral_norm_vectors_are_averaged():
    check_plain_result(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3), n_power_iterations=1), make_datasets(3))


@pytest.mark.parametrize("setting", [CLIENT_DP, "compression.bits=8"])
@pytest.mark.parametrize("mask", [torch.ones(3, 3).tril(), create_causal_mask()])
def test_constants_are_not_noised_or_quantized(setting, mask):
    model = nn.Sequential(nn.Linear(3, 3), Gate(mask), nn.BatchNorm1d(3).requires_grad_(False).eval())
    initial_state = copy.deepcopy(model.state_dict())
    simulate(make_config(setting), Task(model, make_datasets(3)))
    changed_names = [name for name, tensor in model.state_dict().items() if not tensor.equal(initial_state[name])]
    assert changed_names == ["0.weight", "0.bias"]
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize("scale", [1e-3, 300, 1e6])
@pytest.mark.parametrize("overrides", [(), ("compression.bits=8",)])
def test_running_statistics_of_any_size_pass(scale, overrides):
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=1), nn.Linear(3, 3))
    datasets = make_datasets(3, scale=scale)
    expected = train_plain_fedavg(model, datasets)
    simulate(make_config(*overrides), Task(model, datasets))
    torch.testing.assert_close(model[0].running_var, expected[0].running_var, rtol=1e-5, atol=1e-9)


def test_bound_error_names_model_tensor():
    model = nn.Sequential(OrderedDict(encoder=nn.Linear(3, 3, bias=False), act=nn.Identity()))
    with pytest.raises(InputError, match=r"'encoder\.weight' exceeds the bound 8"):
        simulate(make_config(), Task(model, make_datasets(3, scale=1e5)))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.LazyLinear(3), "'0.weight' is not initialized"),
        (lambda: ExtraState({"version": 1}), "'0._extra_state' is a dict"),
        (lambda: nn.Linear(3, 3, device="meta"), "'0.weight' is on the meta device"),
        (lambda: Gate(torch.eye(3).to_sparse()), "'0.mask' is sparse"),
    ],
)
def test_unsupported_state_error_names_tensor(layer, message):
    with pytest.raises(InputError, match=message):
        simulate(make_config(), Task(nn.Sequential(layer(), nn.Linear(3, 3)), make_datasets(3)))


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: nn.Linear(3, 3).requires_grad_(False), "'0.bias' is trainable at one party"),
        (lambda: nn.Linear(3, 3, bias=False), "'0.bias' is not in this model"),
        (lambda: nn.Bilinear(3, 1, 3), r"'0.weight' has the shape [3, 3]; expected [3, 3, 1]"),
    ],
)
def test_site_with_another_model_refuses_by_name(create_layer, message):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    datasets = make_datasets(3, sizes=(4, 5, 6, 7, 8))
    expected = train_plain_fedavg(model, datasets[1:])
    site_models = [nn.Sequential(create_layer(), nn.Linear(3, 3)), *(copy.deepcopy(model) for _ in range(4))]
    _, outcomes, refusals = train_sites(model, site_models, datasets)
    assert_same_state(model, expected)
    assert any(message in refusal for refusal in refusals) and message in str(outcomes[0])


def test_frozen_weights_are_sent_once_and_only_where_they_differ():
    def create_model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 100_000).requires_grad_(False), nn.AdaptiveAvgPool1d(3), nn.Linear(3, 3))

    model = create_model(0)
    datasets = make_datasets(3)
    expected = train_plain_fedavg(model, datasets)
    site_models = [create_model(seed) for seed in (0, 0, 1, 0)]
    site_models[0][0].bias[7] += 1
    summary, _, _ = train_sites(model, site_models, datasets)
    frozen_bytes = 4 * (400_000 + 100_000)  # the weight and bias for one site, and the bias for another
    assert frozen_bytes < summary.history[0].bytes_out < 1.02 * frozen_bytes
    assert summary.history[1].bytes_out < 0.02 * frozen_bytes
    assert_same_state(site_models[2], expected)


def test_buffer_that_first_changes_in_a_round_is_sent_by_the_retry():
    model = nn.Sequential(MovingCentre(first_call=3), nn.Linear(3, 3))
    datasets = make_datasets(3)
    site_models = [copy.deepcopy(model) for _ in datasets]
    model[0].calls_left = 1
    expected = train_plain_fedavg(model, datasets)
    _, _, refusals = train_sites(model, site_models, datasets)
    assert "training changed '0." in refusals[0]
    assert_same_state(model, expected)


def test_site_with_budget_requires_declared_statistics():
    def create_task(data=None, **options):
        return Task(nn.Sequential(MovingCentre(), nn.Linear(3, 3)), data, **options)

    datasets = make_datasets(3)
    with pytest.raises(InputError, match=r"statistics=\['0.centre', '0.updates'\]"):
        create_parties(make_config(CLIENT_DP), create_task(), list(map(create_task, datasets)), CLIENT_BUDGET)
    task = create_task()
    site_tasks = [create_task(data, statistics=["0.centre", "0.updates"]) for data in datasets]
    run_parties(*create_parties(make_config(CLIENT_DP), task, site_tasks, CLIENT_BUDGET, clock=SkippingClock()))
    assert task.model[0].centre.abs().min() > 0


def query_digests(model, statistic_names):
    constant_names = tuple(sorted(model.untrained_names.difference(statistic_names)))
    client = model.create_query_client(ModelRequest(tuple(statistic_names), constant_names, False), False)
    return dict(zip(constant_names, wire.unpack(ModelReply, client.receive(b"", None)).tensor_digests, strict=True))


@pytest.mark.parametrize("shift", [0, 1])
def test_site_reveals_no_digest_of_tensor_that_may_depend_on_its_records(shift):
    """The mask is computed from the records. A later query declares the trained running mean a constant."""
    module = nn.Sequential(nn.BatchNorm1d(3), Gate(torch.full((3, 3), float(shift))), nn.Linear(3, 30_000))
    module[2].requires_grad_(False)
    coordinator_model = SharedModel(copy.deepcopy(module))
    site_model = SiteModel(module)
    statistic_names = site_model.statistic_names
    assert [name for name, digest in query_digests(site_model, statistic_names).items() if digest] == ["2.weight"]
    with pytest.raises(InputError, match=r"has not sent the constant '1\.mask'"):  # although its guess is right
        site_model.load(coordinator_model.serialize())

    site_model.load_constants(coordinator_model.serialize_constants())
    site_model.load(coordinator_model.serialize())
    module[0](torch.randn(5, 3) + shift)
    assert [name for name, digest in query_digests(site_model, ()).items() if not digest] == list(statistic_names)
    coordinator_model.set_statistic_names(())
    with pytest.raises(InputError, match=r"has not sent the constant '0\.num_batches_tracked'"):
        site_model.load(coordinator_model.serialize())


def test_constant_is_private_again_after_a_round_that_trained_it():
    """The coordinator sends the buffer, declares it a statistic for one round, and then guesses its new value."""
    module = nn.Sequential(MovingCentre(), nn.Linear(3, 3))
    site_model = SiteModel(module)
    site_model.load_constants(SharedModel(copy.deepcopy(module)).serialize_constants())
    assert all(query_digests(site_model, ()).values())
    query_digests(site_model, ["0.centre"])
    module(torch.ones(2, 3))
    assert query_digests(site_model, ())["0.centre"] == b""
    with pytest.raises(InputError, match=r"has not sent the constant '0\.centre'"):
        site_model.load(SharedModel(copy.deepcopy(module)).serialize())


def test_load_restores_constant_buffers():
    model = SharedModel(nn.Sequential(MovingCentre(), nn.Linear(3, 3)))
    variables = model.serialize()
    model.module(torch.ones(2, 3))
    model.load(variables)
    assert not model.module[0].centre.any()


def test_variables_do_not_load_onto_other_constants():
    first, second = (SharedModel(nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))) for _ in "ab")
    with pytest.raises(InputError, match="other frozen weights"):
        second.load(first.serialize())


def test_initial_weights_replace_those_of_the_task(tmp_path):
    pretrained, model = (Stack([layer, nn.Tanh(), layer]) for layer in (nn.Linear(3, 3), nn.Linear(3, 3)))
    safetensors.torch.save_model(pretrained, tmp_path / "start.safetensors")
    datasets = make_datasets(3)
    simulate(make_config(f"initial_weights={tmp_path}/start.safetensors"), Task(model, datasets))
    assert_same_state(model, train_plain_fedavg(pretrained, datasets))


def test_initial_weights_may_omit_constants_with_equal_digest(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))
    datasets = make_datasets(3)
    latest = train_plain_fedavg(model, datasets)
    latest[0].load_state_dict(model[0].state_dict())
    (tmp_path / "latest.safetensors").write_bytes(SharedModel(latest).serialize())
    config = make_config(f"initial_weights={tmp_path}/latest.safetensors")
    with pytest.raises(InputError, match="other frozen weights"):
        simulate(config, Task(nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)), datasets))
    simulate(config, Task(model, datasets))
    assert_same_state(model, train_plain_fedavg(latest, datasets))


def test_initial_weights_reject_pickle_and_other_shapes(tmp_path):
    path = tmp_path / "start.pt"
    task = Task(nn.Linear(3, 3), make_datasets(3))
    torch.save(task.model.state_dict(), path)
    with pytest.raises(InputError, match="cannot be read as a safetensors file"):
        simulate(make_config(f"initial_weights={path}"), task)
    path.write_bytes(serialize_model(nn.Linear(4, 3)))
    with pytest.raises(InputError, match="size mismatch for weight"):
        simulate(make_config(f"initial_weights={path}"), task)


def test_simulate_runs_inside_event_loop():
    async def run_cell():
        check_plain_result(nn.Linear(3, 3), make_datasets(3))

    asyncio.run(run_cell())


@pytest.mark.parametrize(
    ("names", "last_array", "expected"),
    [
        ("0123", np.array([0.0, 2.0]), {"3"}),
        ("0123", np.array([-1.0, 2.0]), set()),
        ("0123", np.zeros(2), set()),
        ("0123", np.ones((2, 2)), set()),
        ("012", np.ones(2), set()),
        ("abcd", np.ones(2), set()),
    ],
)
def test_unnamed_variance_is_last_nonnegative_vector_of_four(names, last_array, expected):
    arrays = dict.fromkeys(names, np.ones_like(last_array)) | {names[-1]: last_array}
    assert find_unnamed_variances(arrays) == expected
