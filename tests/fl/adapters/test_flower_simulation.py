import pytest

from tests.support import flower_quickstarts
from tests.support.flower_federation import Federation, create_client_app, create_initial_model, train_model
from tests.support.flower_grid import LocalGrid

# isort: split
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents
from flwr.serverapp.strategy import FedAvg

from secagg import InputError, PlanError, RoundAborted
from secagg.fl.adapters.flower import SecureGrid, SecureMod, SecureServerApp, simulation


@pytest.fixture
def simulate_runtime(monkeypatch):
    monkeypatch.setattr(simulation, "is_simulation_runtime", lambda: True)


def create_grid(app, node_count=5):
    return LocalGrid(app, [{"partition-id": index, "num-partitions": node_count} for index in range(node_count)])


def run_training(grid, round_count=1, **options):
    strategy = FedAvg(fraction_evaluate=0.0)
    secure_grid = SecureGrid(grid, grid.context, strategy, **options)
    strategy.start(secure_grid, create_initial_model(), round_count)
    return secure_grid


@pytest.mark.parametrize("name", flower_quickstarts.APP_NAMES)
def test_quickstart_matches_its_plain_run(simulate_runtime, name):
    def select_client_app(name, is_secure):
        grid.app = flower_quickstarts.load_app(name, is_secure)["client_app"]

    grid = create_grid(None, flower_quickstarts.load_app(name, True)["NODE_COUNT"])
    _, difference, bound = flower_quickstarts.compare_runs(name, grid, grid.context, select_client_app)
    assert difference <= bound < 1e-4


def test_sampled_quickstart_matches_in_the_real_runtime(tmp_path):
    _, difference, bound = flower_quickstarts.run_in_simulation_runtime(["sklearn"], tmp_path)["sklearn"]
    assert difference <= bound < 1e-4


@pytest.mark.parametrize("has_key_files", [True, False])
def test_deployed_node_rejects_throwaway_keys(tmp_path, has_key_files):
    app_calls = []
    federation = Federation(tmp_path, lambda *call: app_calls.append(call))
    for context in federation.nodes.values():
        context.run_config["simulation"] = True
        context.node_config = (context.node_config if has_key_files else {}) | {"partition-id": 0, "num-partitions": 5}
    with pytest.raises(PlanError, match="remove `simulation=True`"):
        federation.run_training_round(simulation=True)
    assert not app_calls and not any(context.state for context in federation.nodes.values())


def test_simulated_node_keeps_its_key_files(tmp_path, simulate_runtime):
    federation = Federation(tmp_path)
    assert len(federation.run_training_round().included) == 5
    with pytest.raises(PlanError, match="remove `simulation=True`"):
        federation.run_training_round(simulation=True)


def test_simulated_node_without_keys_names_the_option(tmp_path, simulate_runtime):
    roster_path = Federation(tmp_path).roster_path
    with pytest.raises(PlanError, match="pass `simulation=True`"):
        run_training(create_grid(create_client_app(train_model, SecureMod())), roster=roster_path)


def test_dp_simulation_reports_epsilon_and_applies_a_stated_budget(simulate_runtime):
    options = {"simulation": True, "clip": 1, "noise_multiplier": 1}
    secure_grid = run_training(create_grid(create_client_app(train_model, SecureMod())), 2, **options)
    assert [spent.epsilon for spent in secure_grid.spent.values()] == [pytest.approx(6.57, abs=0.02)] * 5
    mod = SecureMod(settings=lambda _: {"secagg-epsilon": 5, "secagg-delta": 1e-5})
    with pytest.raises(RoundAborted, match="BudgetExhausted"):
        run_training(create_grid(create_client_app(train_model, mod)), 2, **options)


def test_dp_simulation_without_budget_accepts_little_noise(simulate_runtime):
    grid = create_grid(create_client_app(train_model, SecureMod()))
    secure_grid = run_training(grid, 2, simulation=True, clip=1, noise_multiplier=0.01)
    assert [spent.epsilon for spent in secure_grid.spent.values()] == [float("inf")] * 5


def test_nodes_that_register_late_get_keys(simulate_runtime):
    grid = create_grid(create_client_app(train_model, SecureMod()))
    late_nodes = dict(grid.nodes.popitem() for _ in range(2))
    secure_grid = run_training(grid, simulation=True)
    grid.nodes |= late_nodes
    FedAvg(fraction_evaluate=0.0).start(secure_grid, create_initial_model(), 1)
    assert len(secure_grid.included) == 5


def test_numpy_client_server_needs_initial_parameters(simulate_runtime):
    grid = create_grid(ClientApp(lambda context: NumPyClient().to_client(), [SecureMod()]))
    with pytest.raises(InputError, match="pass `initial_parameters`"):
        SecureServerApp(lambda context: ServerAppComponents(), simulation=True)(grid, grid.context)
