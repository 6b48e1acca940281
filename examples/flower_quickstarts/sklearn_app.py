"""Logistic regression on 5 of 50 nodes in each round, in the shape of Flower's scikit-learn quickstart."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import scale

from secagg import Policy, ThreatModel  # secagg
from secagg.fl.adapters.flower import SecureGrid, SecureMod  # secagg

NODE_COUNT = 50
client_app = ClientApp(mods=[SecureMod(Policy(colluders=1, honest=3))])  # secagg, was: client_app = ClientApp()
server_app = ServerApp()
results = {}


@client_app.train()
def train(message, context):
    features, labels = load_breast_cancer(return_X_y=True)
    rows = slice(context.node_config["partition-id"], None, NODE_COUNT)
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, shuffle=False)
    model.coef_, model.intercept_ = message.content["arrays"].to_numpy_ndarrays()
    model.partial_fit(scale(features)[rows], labels[rows], classes=[0, 1])
    arrays = ArrayRecord([model.coef_, model.intercept_])
    metrics = MetricRecord({"num-examples": len(labels[rows])})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    strategy = FedAvg(fraction_train=0.1, fraction_evaluate=0.0, min_train_nodes=5, min_available_nodes=NODE_COUNT)
    grid = SecureGrid(grid, context, strategy, simulation=True, threat=ThreatModel(colluders=1))  # secagg
    result = strategy.start(grid, ArrayRecord([np.zeros((1, 30)), np.zeros(1)]), num_rounds=3)
    results.update({name: array.numpy() for name, array in result.arrays.items()})
