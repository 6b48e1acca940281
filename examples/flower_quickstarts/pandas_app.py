"""A histogram and a mean over all nodes' tables, with no strategy, in the shape of Flower's pandas quickstart."""

import time

import numpy as np
import pandas as pd
from flwr.app import Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.fl.adapters.flower import SecureGrid, SecureMod  # secagg

NODE_COUNT = 5
client_app = ClientApp(mods=[SecureMod()])  # secagg, was: client_app = ClientApp()
server_app = ServerApp()
results = {}


@client_app.query()
def query(message, context):
    partition_id = context.node_config["partition-id"]
    table = pd.DataFrame({"age": np.random.default_rng(partition_id).uniform(0, 100, 40 + 7 * partition_id)})
    counts = pd.cut(table["age"], range(0, 101, 10)).value_counts(sort=False)
    metrics = MetricRecord({"histogram": counts.tolist(), "total": float(table["age"].sum()), "count": len(table)})
    return Message(RecordDict({"query_results": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    bounds = {"histogram": [1e6] * 10, "total": 1e6, "count": 1e6}  # secagg
    grid = SecureGrid(grid, context, simulation=True, query_metrics={"query_results": bounds})  # secagg
    while len(node_ids := list(grid.get_node_ids())) < NODE_COUNT:
        time.sleep(1)
    replies = grid.send_and_receive([Message(RecordDict(), node_id, MessageType.QUERY) for node_id in node_ids])
    records = [reply.content["query_results"] for reply in replies if reply.has_content()]
    results["histogram"] = np.sum([record["histogram"] for record in records], axis=0)
    results["mean"] = sum(record["total"] for record in records) / sum(record["count"] for record in records)
