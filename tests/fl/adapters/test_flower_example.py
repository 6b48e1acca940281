import pytest

from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.protocol.messages import PHASES
from tests.support import flower_example_checker
from tests.support.flower_grid import EXAMPLE_DIRECTORY, LocalGrid, create_sites


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    monkeypatch.setattr("secagg.fl.adapters.flower.mod.Clock", StoppedClock)

    def run_rounds(round_count, epsilon=None):
        config = {"rounds": round_count, "fraction-evaluate": 1.0, "noise-multiplier": 1.0 if epsilon else 0.0}
        config["roster"] = str(tmp_path / "roster.yaml")
        grid = LocalGrid(
            suppress_connection_errors(flower_example_checker.client_app), create_sites(tmp_path, epsilon), config
        )
        flower_example_checker.server_app(grid, grid.context)
        return flower_example_checker.check_report(tmp_path, round_count, epsilon)

    return run_rounds


def suppress_connection_errors(app):
    def call_app(message, context):
        try:
            return app(message, context)
        except ConnectionError:
            return None

    return call_app


def test_example_matches_plain_fedavg_with_dropout_at_each_phase(run_example):
    report = run_example(len(PHASES))
    assert len(report) == 2 * len(PHASES)  # evaluation too
    first_bound, *narrow_bounds = [entry["error_bound"] for entry in report if entry["training"]]
    assert first_bound < 1e-8 and max(narrow_bounds) < 8 * 2**-22


def test_example_reports_epsilon_per_site_with_dp(run_example):
    epsilons = run_example(2, epsilon=8.0)[-1]["epsilons"]
    assert epsilons["site-0"] == pytest.approx(4.377, abs=0.001)  # one Gaussian of σ = 1, at δ = 1e-5
