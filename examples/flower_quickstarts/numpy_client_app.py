"""Least squares with a `NumPyClient` and a `server_fn`, as Flower apps were written before the Message API."""

import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from secagg.fl.adapters.flower import SecureMod, SecureServerApp  # secagg, was: from flwr.serverapp import ServerApp

NODE_COUNT = 5
results = {}


class RegressionClient(NumPyClient):
    def __init__(self, partition_id):
        self.features = np.random.default_rng(partition_id).normal(size=(30 + 20 * partition_id, 4))
        self.targets = self.features @ [3, -1, 0, 0.5]

    def fit(self, parameters, config):
        [weights] = parameters
        gradient = self.features.T @ (self.features @ weights - self.targets) / len(self.targets)
        return [weights - 0.3 * gradient], len(self.targets), {"note": "not sent"}

    def evaluate(self, parameters, config):
        errors = self.features @ parameters[0] - self.targets
        return float(np.mean(errors**2)), len(errors), {"mae": float(np.abs(errors).mean())}


def create_client(context):
    return RegressionClient(context.node_config["partition-id"]).to_client()


def average_metrics(replies):
    results["mae"] = np.average([metrics["mae"] for _, metrics in replies], weights=[count for count, _ in replies])
    return {"mae": results["mae"]}


def create_server(context):
    strategy = FedAvg(
        min_available_clients=NODE_COUNT,
        min_fit_clients=NODE_COUNT,
        initial_parameters=ndarrays_to_parameters([np.zeros(4)]),
        evaluate_fn=lambda server_round, parameters, config: results.update(weights=parameters[0]),
        evaluate_metrics_aggregation_fn=average_metrics,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=3))


options = {"simulation": True, "evaluate_metrics": {"mae": 1000}}  # secagg
client_app = ClientApp(create_client, [SecureMod()])  # secagg, was: client_app = ClientApp(create_client)
server_app = SecureServerApp(create_server, **options)  # secagg, was: server_app = ServerApp(server_fn=create_server)
