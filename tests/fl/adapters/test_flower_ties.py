"""Tied tensors are sent once and stay identical. Copies keep their own changes. Under DP, neither is guessed."""

from copy import deepcopy
from dataclasses import replace

import pytest

from tests.support.flower_federation import Federation, create_record, create_reply

# isort: split
import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from secagg import InputError, RoundAborted
from secagg.dp import Ledger
from secagg.fl.adapters.flower import SecureMod, SecureServerApp
from secagg.fl.adapters.host import aggregator
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.adapters.host.ties import Ties

DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 0.2, "constants": []}
WEIGHT = np.random.default_rng(0).normal(size=(200, 200))
SHIFT = 0.003  # its norm in one tensor is 0.6
TOLERANCE = 0.0015  # 6 standard deviations of the noise on a tensor's mean


def create_federation(key_directory, train_arrays, has_budget=True):
    def train(message, _):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        return create_reply(message, create_record(**train_arrays(**arrays)), {"num-examples": 1})

    return Federation(key_directory, train, SecureMod(clock=StoppedClock()), epsilon=100.0 if has_budget else None)


def run_round(federation, secure_grid, **arrays):
    [reply] = secure_grid.send_and_receive(federation.create_messages(model=create_record(**arrays)))
    return {name: array.numpy() for name, array in reply.content["arrays"].items()}


def copy_online_network(online, target):
    return {"online": online + SHIFT, "target": online + SHIFT}


def train_online_network(online, target):
    return {"online": online + SHIFT, "target": target - SHIFT}


@pytest.mark.parametrize("statement", ["names", "module", "constants", "indices"])
def test_dp_tied_weights_stay_identical_and_keep_learning(tmp_path, statement, caplog):
    module = torch.nn.ModuleDict({name: torch.nn.Linear(200, 200, bias=False) for name in ("embedding", "head")})
    module["head"].weight = module["embedding"].weight
    site_module = deepcopy(module)
    keys = list(module.state_dict())
    names = ["0", "1"] if statement == "indices" else keys
    shift = 0.0049  # its norm is 0.98 under one name, so a second name would be clipped

    def train_module(**arrays):
        site_module.load_state_dict(dict(zip(keys, map(torch.tensor, arrays.values()), strict=True)))
        site_module["head"].weight.data += shift
        return dict(zip(names, site_module.state_dict().values(), strict=True))

    options = {"names": {"tied": [keys]}, "constants": {"constants": module}}.get(statement, {"tied": module})
    federation = create_federation(tmp_path, train_module)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS | options)
    model = dict.fromkeys(names, WEIGHT.astype(np.float32))
    for _ in range(2):
        model = run_round(federation, secure_grid, **model)
        np.testing.assert_array_equal(*model.values())
    assert (model[names[0]] - WEIGHT).mean() == pytest.approx(2 * shift, abs=0.002)  # 6 standard deviations
    assert "tied" not in caplog.text and "constants" not in caplog.text


def test_dp_hard_copy_gives_each_name_its_own_change(tmp_path, caplog):
    federation = create_federation(tmp_path, copy_online_network)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS)
    model = run_round(federation, secure_grid, online=WEIGHT, target=WEIGHT + 2.1 * SHIFT)
    for array in model.values():
        assert (array - WEIGHT).mean() == pytest.approx(SHIFT, abs=TOLERANCE)
    assert "identical values for [['online', 'target']]" in caplog.text
    assert b"online" not in federation.serialize_replies()


@pytest.mark.parametrize("has_module", [False, True])
def test_dp_initial_copies_diverge(tmp_path, has_module):
    module = torch.nn.ParameterDict({name: torch.tensor(WEIGHT) for name in ("online", "target")})
    federation = create_federation(tmp_path, train_online_network)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS | ({"constants": module} if has_module else {"tied": []}))
    model = run_round(federation, secure_grid, online=WEIGHT, target=WEIGHT)
    assert (model["online"] - WEIGHT).mean() == pytest.approx(SHIFT, abs=TOLERANCE)
    assert (model["target"] - WEIGHT).mean() == pytest.approx(-SHIFT, abs=TOLERANCE)


@pytest.mark.parametrize("array", [WEIGHT[0], np.zeros((2, 2))], ids=["vector", "uniform matrix"])
def test_dp_rejects_identical_tensors_without_tied_before_any_charge(tmp_path, array):
    federation = create_federation(tmp_path, train_online_network)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS)
    for _ in range(2):
        with pytest.raises(InputError, match=r"'online', 'target' have.*SecureGrid.*`tied=model`.*`tied=\[\]`"):
            run_round(federation, secure_grid, online=array, target=array)
    assert Ledger.read(federation.open_store(0)).rounds == 0


def test_error_for_identical_tensors_lists_every_group_and_the_uniform_vectors(tmp_path):
    groups = [[f"layers.{index}.{name}" for index in range(24)] for name in ("query", "key", "bias")]
    arrays = [WEIGHT[0], WEIGHT[1], np.zeros(200)]
    model = {name: array for group, array in zip(groups, arrays, strict=True) for name in group}
    federation = create_federation(tmp_path, dict)
    with pytest.raises(InputError) as error:
        run_round(federation, federation.create_secure_grid(**DP_OPTIONS), **model)
    assert [note.partition(": ")[2] for note in error.value.__notes__] == [repr(groups[:2]), repr(groups[2:])]


def test_dp_rejects_constant_with_an_identical_variable_before_any_charge(tmp_path):
    federation = create_federation(tmp_path, dict)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS | {"constants": ["embedding"]})
    with pytest.raises(InputError, match="'embedding', 'head' have identical values"):
        run_round(federation, secure_grid, embedding=WEIGHT, head=WEIGHT, bias=np.zeros(4))
    assert Ledger.read(federation.open_store(0)).rounds == 0


@pytest.mark.parametrize("tied", [None, [["embedding", "head"]]])
def test_dp_accepts_identical_constants(tmp_path, tied):
    federation = create_federation(tmp_path, dict)
    secure_grid = federation.create_secure_grid(tied=tied, **DP_OPTIONS | {"constants": ["embedding", "head"]})
    model = run_round(federation, secure_grid, embedding=WEIGHT, head=WEIGHT, bias=np.zeros(4))
    np.testing.assert_array_equal([model["embedding"], model["head"]], [WEIGHT] * 2)


def test_dp_numpy_client_keeps_tied_indices_identical(tmp_path):
    class TiedClient(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[2] + SHIFT, parameters[1], parameters[2] + SHIFT], 1, {}

    models = []
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=5,
        min_available_clients=5,
        initial_parameters=ndarrays_to_parameters([WEIGHT, WEIGHT[0], WEIGHT]),
        evaluate_fn=lambda _, model, __: models.append(model),
    )
    federation = create_federation(tmp_path, dict)
    federation.app = ClientApp(lambda context: TiedClient().to_client(), [SecureMod(clock=StoppedClock())])
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=1))
    options = DP_OPTIONS | {"constants": ["1"], "tied": [["0", "2"]]}
    SecureServerApp(lambda _: components, roster=federation.roster_path, **options)(federation, federation.context)
    embedding, constant, head = models[-1]
    np.testing.assert_array_equal(embedding, head)
    np.testing.assert_array_equal(constant, WEIGHT[0])
    assert (head - WEIGHT).mean() == pytest.approx(SHIFT, abs=TOLERANCE)


def test_dp_needs_no_tied_for_uniform_vectors_or_a_later_copy_by_the_strategy(tmp_path):
    federation = create_federation(tmp_path, train_online_network)
    secure_grid = federation.create_secure_grid(**DP_OPTIONS)
    online = run_round(federation, secure_grid, online=np.zeros(4), target=np.zeros(4))["online"]
    model = run_round(federation, secure_grid, online=online, target=online)
    assert not np.array_equal(*model.values())


def test_site_with_budget_logs_broken_tie_and_still_uploads(tmp_path, caplog):
    federation = create_federation(tmp_path, train_online_network)
    secure_grid = federation.create_secure_grid(tied=[["online", "target"]], **DP_OPTIONS)
    model = run_round(federation, secure_grid, online=WEIGHT, target=WEIGHT)
    assert (model["online"] - WEIGHT).mean() == pytest.approx(SHIFT, abs=TOLERANCE)
    assert "lists [('target', 'online')] as tied" in caplog.text
    assert not federation.get_error_reasons() and b"target" not in federation.serialize_replies()


def test_tie_without_dp_is_uploaded_once(tmp_path):
    federation = create_federation(tmp_path, copy_online_network, has_budget=False)
    secure_grid = federation.create_secure_grid(tied=[("online", "target")])
    model = run_round(federation, secure_grid, online=WEIGHT, target=WEIGHT)
    np.testing.assert_allclose(list(model.values()), [WEIGHT + SHIFT] * 2, rtol=0, atol=1e-6)
    assert len(federation.serialize_replies()) < 5 * 1.5 * WEIGHT.nbytes


@pytest.mark.parametrize(
    ("options", "error_type", "expected_text"),
    [
        ({"tied": "a"}, InputError, "tied must be"),
        ({"tied": ["ab", "bc"]}, InputError, "tied must be"),
        ({"tied": [["a"]]}, InputError, "tied must be"),
        ({"tied": [[0, 1]]}, InputError, r"tied must be.*\[\['0', '2'\]\]"),
        ({"tied": [["a", "b"], ["b", "c"]]}, InputError, "lists 'b' more than once"),
        ({"tied": [["a", "x"]]}, InputError, "'x' is none of the tensors 'a', 'b', 'c'"),
        ({"tied": [["a", "c"]]}, InputError, "'a', 'c' are tied, but differ in the model"),
        ({"tied": [["a", "b"]], "constants": ["b"]}, InputError, "must list all of them or none"),
        ({"tied": [["a", "b"]]}, RoundAborted, r"different values for \('b', 'a'\)"),
    ],
)
def test_wrong_ties_are_named(tmp_path, options, error_type, expected_text):
    federation = create_federation(tmp_path, lambda a, b, c: {"a": a + 1, "b": b, "c": c}, has_budget=False)
    with pytest.raises(error_type, match=expected_text):
        run_round(federation, federation.create_secure_grid(**options), a=[1.0], b=[1.0], c=[2.0])


@pytest.mark.parametrize(
    ("aliases", "expected_text"),
    [
        ((("missing", "w"),), "aliases must pair"),
        ((("steps", "missing"),), "aliases must pair"),
        ((("w", "w"),), "aliases must pair"),
        ((("steps", "w"),) * 2, "aliases lists a tensor twice"),
    ],
)
def test_site_rejects_invalid_alias_before_any_charge(tmp_path, monkeypatch, aliases, expected_text):
    monkeypatch.setattr(aggregator, "AggregationSpec", lambda *args: replace(AggregationSpec(*args), aliases=aliases))
    federation = create_federation(tmp_path, dict)
    with pytest.raises(RoundAborted, match=expected_text):
        federation.create_secure_grid(**DP_OPTIONS).send_and_receive(
            federation.create_messages(model=create_record(w=[1.0], steps=1))
        )
    assert Ledger.read(federation.open_store(0)).rounds == 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_module_ties_are_the_same_view_of_the_same_memory(device):
    module = torch.nn.ParameterDict({name: torch.zeros(2, 2, device=device) for name in "ab"})
    module["c"] = module["a"]
    module["transposed"] = module["b"].data.T
    module["view"] = module["b"].data
    expected = (("a", "c"), ("b", "view")) if device == "cpu" else (("a", "c"),)
    assert Ties.parse(module, None, has_dp=False).groups == expected


def test_dp_rejects_module_with_a_trainable_transposed_tie():
    module = torch.nn.ParameterDict({"encoder": torch.zeros(2, 3)})
    module["decoder"] = module["encoder"].data.T
    with pytest.raises(InputError, match="'encoder', 'decoder' share memory"):
        Ties.parse(module, None, has_dp=True)
    assert Ties.parse(module.requires_grad_(False), None, has_dp=True).groups == ()


def test_module_may_have_lazy_and_sparse_tensors():
    module = torch.nn.Sequential(*[torch.nn.LazyLinear(2, bias=False)] * 2, torch.nn.LazyLinear(2))
    module.register_buffer("adjacency", torch.eye(2).to_sparse())
    assert Ties.parse(module, None, has_dp=True).groups == (("0.weight", "1.weight"),)
