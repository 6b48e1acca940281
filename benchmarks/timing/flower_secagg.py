"""One round of Flower's own SecAgg+ workflow and client mod, in one process with no network."""

import copy
import logging
import os
import time
import uuid

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext, ServerConfig
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.common import compute_max_error, generate_updates

UPLOAD_STAGE = 2
FIRST_NODE_ID = 2
MAX_ERROR = 1e-4
MAX_WEIGHT = 1000  # Flower's default `max_weight`, at which its quantisation is most precise


class DirectGrid:
    """Passes each message directly to the client mod. The first `dropout_count` nodes drop out at the upload."""

    def __init__(self, inputs: list[np.ndarray], dropout_count: int) -> None:
        self.inputs = dict(enumerate(inputs, FIRST_NODE_ID))
        self.contexts = {node_id: Context(1, node_id, {}, RecordDict(), {}) for node_id in self.inputs}
        self.first_surviving_node_id = FIRST_NODE_ID + dropout_count
        self.stage = 0
        self.upload_bytes = 0
        self.client_seconds = 0.0

    def send_and_receive(self, messages: list[Message], timeout: float | None = None) -> list[Message]:
        min_node_id = self.first_surviving_node_id if self.stage >= UPLOAD_STAGE else FIRST_NODE_ID
        start_time = time.process_time()
        replies = [
            self._deliver_message(message) for message in messages if message.metadata.dst_node_id >= min_node_id
        ]
        self.client_seconds += time.process_time() - start_time
        if self.stage == UPLOAD_STAGE:
            self.upload_bytes = replies[0].content.config_records["secaggplus_configs"].count_bytes()
        self.stage += 1
        return replies

    def _deliver_message(self, message: Message) -> Message:
        message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
        # The mod consumes its config, which the workflow shares between messages.
        records = message.content.items()
        message.content = RecordDict(
            {name: copy.deepcopy(record) if isinstance(record, ConfigRecord) else record for name, record in records}
        )
        return secaggplus_mod(message, self.contexts[message.metadata.dst_node_id], self._create_fit_reply)

    def _create_fit_reply(self, message: Message, context: Context) -> Message:
        parameters = ndarrays_to_parameters([self.inputs[context.node_id]])
        result = FitRes(Status(Code.OK, ""), parameters, MAX_WEIGHT, {})
        return Message(compat.fitres_to_recorddict(result, False), reply_to=message)


def time_round(
    client_count: int,
    value_count: int,
    share_count: int,
    threshold: int,
    dropout_count: int,
    grid_type: type[DirectGrid] = DirectGrid,
) -> dict[str, float]:
    """Run one round and return its measurements. Times are CPU seconds; `client_s` is for one client."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    inputs = generate_updates(client_count, value_count)
    grid = grid_type(inputs, dropout_count)
    strategy = FedAvg(min_fit_clients=client_count, min_available_clients=client_count)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    for node_id in grid.inputs:
        context.client_manager.register(GridClientProxy(node_id, grid, 1))
    context.state.config_records[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    model = ndarrays_to_parameters([np.zeros(value_count, np.float32)])
    context.state.array_records[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(model, True)

    start_time = time.process_time()
    SecAggPlusWorkflow(share_count, threshold)(grid, context)
    seconds = time.process_time() - start_time

    record = context.state.array_records[MAIN_PARAMS_RECORD]
    [mean] = parameters_to_ndarrays(compat.arrayrecord_to_parameters(record, True))
    max_error = compute_max_error(mean, inputs[dropout_count:])
    if max_error > MAX_ERROR:  # a workflow that halts only logs the cause, and leaves the model unchanged
        raise SystemExit(f"Flower's mean differs from the mean of the inputs by {max_error:.3g}")
    return {
        "total_s": seconds,
        "client_s": grid.client_seconds / client_count,
        "upload_bytes_per_value": grid.upload_bytes / value_count,
        "max_error": max_error,
    }
