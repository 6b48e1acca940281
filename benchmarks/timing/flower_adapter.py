"""Rounds of FedAvg inside Flower: our adapter against Flower's SecAgg+, with one dropout at the upload.

Both times include Flower's serialisation of every message, and of a node's context after it. Our first round identifies
the nodes and uploads 8 bytes a value. Each site opens its key, roster and store for every message, as on a SuperNode.
One-message rounds tolerate no dropout, so all sites upload in them.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import compute_max_error, generate_updates, print_table
from benchmarks.timing import flower_secagg
from tests.support.flower_grid import LocalGrid, copy_context, create_sites, transfer_messages, transfer_reply

# isort: split
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from secagg import ThreatModel
from secagg.dp import SqliteStore
from secagg.fl.adapters.flower import SecureGrid, SecureMod
from secagg.fl.adapters.host import roster_cache

# clients, values, and Flower's shares and threshold
CASES = [(10, 10**6, 10, 7), (5, 11_700_000, 5, 4), (30, 250_007, 30, 17), (10, 10**4, 10, 7)]
SETTINGS = {
    "defaults": {},
    "one message": {"threat": ThreatModel(dropouts=0)},
    "plain FedAvg": {"is_secure": False},
}


def time_secagg(client_count: int, value_count: int, is_secure: bool = True, **options) -> dict[str, float]:
    inputs = generate_updates(client_count, value_count)
    dropout_count = 0 if "threat" in options else 1
    app = ClientApp(mods=[SecureMod()] if is_secure else [])

    @app.train()
    def return_input(message, context):
        arrays = ArrayRecord([inputs[context.node_config["partition-id"]]])
        metrics = MetricRecord({"num-examples": flower_secagg.MAX_WEIGHT})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def call_node(message, context):
        roster_cache.unpack_roster.cache_clear()  # a SuperNode starts a process for each message
        is_dropout = context.node_config["partition-id"] < dropout_count and "arrays" in message.content
        return None if is_dropout else app(message, context)

    with tempfile.TemporaryDirectory() as key_directory:
        grid = LocalGrid(call_node, create_sites(Path(key_directory), site_count=client_count))
        for context in grid.nodes.values():
            SqliteStore(context.node_config["secagg-store"])  # created once per site, like its key, so not timed
        strategy = FedAvg(fraction_evaluate=0.0)
        model = ArrayRecord([np.zeros(value_count, np.float32)])
        start_time = time.process_time()
        if is_secure:
            grid = SecureGrid(grid, grid.context, strategy, Path(key_directory, "roster.yaml"), **options)
        round_seconds = []
        for _ in range(3):  # each from the same model, so that every round has an update of the same size
            result = strategy.start(grid, model, num_rounds=1)
            round_seconds.append(time.process_time() - start_time)
            start_time = time.process_time()
    max_error = compute_max_error(result.arrays["0"].numpy(), inputs[dropout_count:])
    return {"first_s": round_seconds[0], "later_s": min(round_seconds[1:]), "max_error": max_error}


class SerializingGrid(flower_secagg.DirectGrid):
    """Serializes messages and contexts as `LocalGrid` does, in the same order."""

    def send_and_receive(self, messages: list[Message], timeout: float | None = None) -> list[Message]:
        return super().send_and_receive(transfer_messages(messages))

    def _deliver_message(self, message: Message) -> Message:
        node_id = message.metadata.dst_node_id
        reply = transfer_reply(secaggplus_mod(message, self.contexts[node_id], self._create_fit_reply))
        self.contexts[node_id] = copy_context(self.contexts[node_id])
        return reply


def time_secaggplus(client_count: int, value_count: int, share_count: int, threshold: int) -> dict[str, float]:
    return flower_secagg.time_round(
        client_count, value_count, share_count, threshold, dropout_count=1, grid_type=SerializingGrid
    )


def select_fastest_times(time_round, *arguments: int, **options) -> dict[str, float]:
    runs = [time_round(*arguments, **options) for _ in range(3)]
    return {key: min(run[key] for run in runs) for key in runs[0]}


def generate_rows(cases: list[tuple[int, ...]]):
    for client_count, value_count, share_count, threshold in cases:
        flower_result = select_fastest_times(time_secaggplus, client_count, value_count, share_count, threshold)
        flower_seconds = flower_result["total_s"]
        for label, options in SETTINGS.items():
            result = select_fastest_times(time_secagg, client_count, value_count, **options)
            times = [f"{result[key]:.3g} ({flower_seconds / result[key]:.1f}×)" for key in ("first_s", "later_s")]
            errors = f"{flower_result['max_error']:.2g} / {result['max_error']:.2g}"
            yield (f"{client_count} × {value_count:,}", label, flower_seconds, *times, errors)


def main(cases: list[tuple[int, ...]] = CASES) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    columns = ["sites × values", "our settings", "SecAgg+, CPU s", "our first round", "our later rounds", "error"]
    print_table(columns, generate_rows(cases))


if __name__ == "__main__":
    main(CASES[:1] if "--first-case" in sys.argv else CASES)
