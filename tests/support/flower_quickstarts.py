"""Runs each quickstart app with and without its marked lines, and compares the results.

In Flower's simulation runtime, on 127.0.0.1: python -m tests.support.flower_quickstarts [APP ...]
"""

import os
import random
import re
import sys
import time
from functools import cache
from pathlib import Path
from unittest import mock

from tests.support.flower_grid import EXAMPLE_DIRECTORY
from tests.support.ray_token import RAY_AUTH_TOKEN

# isort: split
import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.fl.adapters.host.aggregator import SecureAggregator

APP_DIRECTORY = EXAMPLE_DIRECTORY.with_name("flower_quickstarts")
APP_NAMES = ("pytorch", "sklearn", "jax", "pandas", "numpy_client")
MAX_CHANGED_LINES = 6
_MARKED_LINE = re.compile(r"^( *).*  # secagg(?:, was: (.*))?$", re.MULTILINE)


def read_source(name):
    return (APP_DIRECTORY / f"{name}_app.py").read_text(encoding="utf-8")


@cache
def load_app(name, is_secure):
    source = read_source(name)
    if not is_secure:
        source = _MARKED_LINE.sub(r"\1\2", source)
        assert "secagg" not in source and "Secure" not in source
    namespace = {"__name__": f"{name}_app"}
    exec(compile(source, f"{name}_app.py", "exec"), namespace)
    return namespace


def compare_runs(name, grid, context, select_client_app):
    """Assert that the two results agree. Return the changed line count, their difference and its bound."""
    error_bounds = []
    average_models = SecureAggregator.average_models

    def record_error_bound(aggregator, *arguments):
        result = average_models(aggregator, *arguments)
        error_bounds.append(aggregator.error_bound)
        return result

    results = []
    for is_secure in (False, True):
        app = load_app(name, is_secure)
        select_client_app(name, is_secure)
        node_ids = sorted(grid.get_node_ids())[: app["NODE_COUNT"]]
        app["results"].clear()
        random.seed(0)  # so that the strategy samples the same nodes
        with (
            mock.patch.object(grid, "get_node_ids", node_ids.copy),
            mock.patch.object(SecureAggregator, "average_models", record_error_bound),
        ):
            app["server_app"](grid, context)
        results.append(dict(app["results"]))
    expected, actual = results
    assert expected and actual.keys() == expected.keys()
    # Plain FedAvg rounds a float32 model once for each of its five nodes, in every round. 1e-9 is a metric's bound.
    is_float32 = any(np.asarray(value).dtype == np.float32 for value in expected.values())
    rounding = 5 * len(error_bounds) * np.finfo(np.float32 if is_float32 else float).eps
    differences = {key: np.abs(actual[key] - expected[key]).max() for key in expected}
    bounds = {key: sum(error_bounds) + 1e-9 + rounding * max(1, np.abs(expected[key]).max()) for key in expected}
    worst_key = max(expected, key=lambda key: differences[key] / bounds[key])
    assert differences[worst_key] <= bounds[worst_key], (worst_key, differences, bounds)
    changed_line_count = len(_MARKED_LINE.findall(read_source(name)))
    assert changed_line_count + 1 <= MAX_CHANGED_LINES  # an app in two files imports the adapter twice
    return changed_line_count, differences[worst_key], bounds[worst_key]


def run_in_simulation_runtime(names, output_directory):
    """Return `compare_runs` of each app. All runs share one runtime, so they have the same nodes."""
    from flwr.simulation import run_simulation

    from secagg.fl.adapters.ray import local_ray

    selection_path = Path(output_directory, "selected-app")
    node_count = max(load_app(name, True)["NODE_COUNT"] for name in names)
    client_app, server_app = ClientApp(), ServerApp()
    reports = {}

    @client_app.train()
    @client_app.evaluate()
    @client_app.query()
    def call_selected_app(message, context):
        from tests.support.flower_quickstarts import load_app

        name, is_secure = selection_path.read_text().split()
        return load_app(name, is_secure == "True")["client_app"](message, context)

    def select_client_app(name, is_secure):
        selection_path.write_text(f"{name} {is_secure}")

    @server_app.main()
    def compare_all(grid, context):
        while len(list(grid.get_node_ids())) < node_count:
            time.sleep(0.1)
        for name in names:
            reports[name] = compare_runs(name, grid, context, select_client_app)

    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "FLWR_HOME": str(output_directory),
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_AUTH_TOKEN": RAY_AUTH_TOKEN,
    }
    # Flower uses a Ray that is already running, and this one is restricted to loopback.
    with mock.patch.dict(os.environ, environment), local_ray(1):
        run_simulation(server_app, client_app, node_count, backend_config={"client_resources": {"num_cpus": 1}})
    return reports


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as directory_name:
        for app_name, report in run_in_simulation_runtime(sys.argv[1:] or APP_NAMES, directory_name).items():
            print("{}: {} changed lines, difference {:.2g}, bound {:.2g}".format(app_name, *report))
