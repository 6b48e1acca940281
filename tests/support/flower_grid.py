"""A Flower grid in one process, for timing and for tests. Every message goes through Flower's own serialisation."""

import os
import runpy
from collections.abc import Iterable, Iterator
from pathlib import Path

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from flwr.app import Context, Message, RecordDict
from flwr.common.serde import context_from_proto, context_to_proto
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
SERVER_NODE_ID = 1
FIRST_NODE_ID = 2
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "flower"
create_sites = runpy.run_path(str(EXAMPLE_DIRECTORY / "run_locally.py"))["create_sites"]


def serialize_messages(messages: list[Message]) -> dict[str, bytes]:
    """Return the objects that a SuperLink receives, by hash, with the steps of `HttpGrid.push_messages`."""
    objects = {}
    with no_object_id_recompute():
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            objects |= get_all_nested_objects(message)
        return {key: flower_object.deflate() for key, flower_object in objects.items()}


def transfer_messages(messages: list[Message]) -> Iterator[Message]:
    """Yield each message after serialization and deserialization, as its recipient reads it."""
    objects = serialize_messages(messages)
    for message in messages:
        received = inflate_object_from_contents(message.metadata.message_id, objects, keep_object_contents=True)
        received.metadata.__dict__["_message_id"] = message.metadata.message_id
        yield received


def transfer_reply(reply: Message) -> Message:
    reply.metadata.__dict__["_message_id"] = reply.object_id  # the first step of a ClientApp's `push_message`
    return next(transfer_messages([reply]))


def copy_context(context: Context) -> Context:
    """Return `context` after serialization and deserialization, as a SuperNode passes it to the next message."""
    return context_from_proto(context_to_proto(context))


class LocalGrid:
    """Like a SuperNode, it keeps only a node's serialised context between messages.

    If the app returns None, its node is disconnected until `get_node_ids` has been called once.
    """

    def __init__(self, app, node_configs: list[dict], run_config: dict | None = None) -> None:
        TaskIdentity.run_id = RUN_ID
        TaskIdentity.node_id = SERVER_NODE_ID
        TaskIdentity.task_id = 1
        self.app = app
        self.run = Run.create_empty(RUN_ID)
        self.context = Context(RUN_ID, SERVER_NODE_ID, {}, RecordDict(), run_config or {})
        self.nodes = {
            node_id: Context(RUN_ID, node_id, config, RecordDict(), run_config or {})
            for node_id, config in enumerate(node_configs, FIRST_NODE_ID)
        }
        self._unread_replies: dict[str, Message] = {}
        self._disconnected_node_ids: set[int] = set()

    def get_node_ids(self) -> list[int]:
        node_ids = [node_id for node_id in self.nodes if node_id not in self._disconnected_node_ids]
        self._disconnected_node_ids.clear()
        return node_ids

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        for message in transfer_messages(messages):
            node_id = message.metadata.dst_node_id
            if reply := self.app(message, self.nodes[node_id]):
                self._unread_replies[message.metadata.message_id] = transfer_reply(reply)
            else:
                self._disconnected_node_ids.add(node_id)
            self.nodes[node_id] = copy_context(self.nodes[node_id])
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, reply_to_message_ids: Iterable[str]) -> list[Message]:
        return [self._unread_replies.pop(key) for key in reply_to_message_ids if key in self._unread_replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
