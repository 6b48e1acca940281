"""The app of flower_supernodes.py. Training is trivial, so that no work hides the adapter's overhead."""

import json
import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

IS_SECURE = os.environ.get("BENCHMARK_IS_SECURE") == "True"
if IS_SECURE:  # the plain run must not pay for these imports
    from secagg import ThreatModel
    from secagg.fl.adapters.flower import SecureGrid, SecureMod

client_app = ClientApp(mods=[SecureMod()] if IS_SECURE else [])
server_app = ServerApp()


@client_app.train()
def train_model(message, context):
    site_index = context.node_config["partition-id"]
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + np.float32(0.01 * site_index)])
    metrics = MetricRecord({"num-examples": 100 * (site_index + 1)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server_app.main()
def run_server(grid, context):
    config = context.run_config
    while len(list(grid.get_node_ids())) < config["sites"]:
        time.sleep(0.2)
    start_time = time.perf_counter()
    strategy = FedAvg(fraction_evaluate=0.0)
    if IS_SECURE:
        grid = SecureGrid(grid, context, strategy, config["roster"], threat=ThreatModel(dropouts=0))
    result = strategy.start(grid, ArrayRecord([np.zeros(config["values"], np.float32)]), config["rounds"])
    report = {"seconds": time.perf_counter() - start_time, "mean": float(result.arrays["0"].numpy().mean())}
    Path(config["roster"]).with_name("report.json").write_text(json.dumps(report))
