"""Linear regression with `jax.grad`, in the shape of Flower's JAX quickstart."""

import jax
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from secagg.fl.adapters.flower import SecureGrid, SecureMod  # secagg

NODE_COUNT = 3
client_app = ClientApp(mods=[SecureMod()])  # secagg, was: client_app = ClientApp()
server_app = ServerApp()
results = {}


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradients(parameters, features, targets):
    return ((features @ parameters["w"] + parameters["b"] - targets) ** 2).mean()


@client_app.train()
def train(message, context):
    features = np.random.default_rng(context.node_config["partition-id"]).normal(size=(80, 3))
    targets = features @ [1.5, -2, 0.25] + 0.5
    parameters = dict(zip("bw", message.content["arrays"].to_numpy_ndarrays(), strict=True))
    for _ in range(5):
        loss, gradients = compute_loss_and_gradients(parameters, features, targets)
        parameters = jax.tree.map(lambda value, gradient: value - 0.05 * gradient, parameters, gradients)
    arrays = ArrayRecord([np.asarray(leaf) for leaf in jax.tree.leaves(parameters)])
    metrics = MetricRecord({"train_loss": float(loss), "num-examples": len(targets)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=0.0, min_available_nodes=NODE_COUNT, min_train_nodes=NODE_COUNT)
    grid = SecureGrid(grid, context, strategy, simulation=True, train_metrics={"train_loss": 1000})  # secagg
    result = strategy.start(grid, ArrayRecord([np.zeros((), "float32"), np.zeros(3, "float32")]), num_rounds=3)
    results.update({name: array.numpy() for name, array in result.arrays.items()})
    results.update(result.train_metrics_clientapp[3])
