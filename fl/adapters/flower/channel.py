"""Carries the requests of a secure round between the server and the nodes of a Flower grid."""

from collections.abc import Callable, Iterator, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from secagg.crypto.primitives import SIGNATURE_BYTES, Primitives
from secagg.errors import InputError
from secagg.fl.adapters.flower.envelope import (
    IDENTIFY_STEP,
    RECORD_KEY,
    encode_node_binding,
    encode_round_context,
    pack_envelope,
    unpack_envelope,
)
from secagg.fl.adapters.flower.polling import exchange_messages
from secagg.fl.adapters.host.driver import NO_REPLY, RoundDriver
from secagg.fl.adapters.host.interface import Envelope
from secagg.protocol.messages import Phase


class NodeDirectory:
    """Maps Flower's random node IDs to site names, by requesting a name and a signature once from each node."""

    def __init__(self, grid: Grid, context: Context, driver: RoundDriver) -> None:
        self._grid = grid
        self._context = context
        self._driver = driver
        self._site_names: dict[int, str] = {}  # by node ID

    def open_channel(
        self, messages: list[Message], timeout: float | None, get_extra_fields: Callable[[int], Mapping[str, bytes]]
    ) -> GridChannel:
        """Return the channel to the recipients of `messages` that are sites, or raise `InputError` if they differ."""
        messages_by_node = {message.metadata.dst_node_id: message for message in messages}
        # A strategy's messages usually share one content object, which is then hashed once.
        distinct_messages = {
            (id(message.content), message.metadata.message_type, message.metadata.group_id): message
            for message in messages
        }
        contexts = {encode_round_context(message, self._context) for message in distinct_messages.values()}
        if len(contexts) > 1 or len(messages_by_node) < len(messages):
            raise InputError("a secure round sends each node one message, with the same type, model and config")
        requests = [
            _create_request(message, Envelope(get_extra_fields(node_id), step=IDENTIFY_STEP.encode()))
            for node_id, message in messages_by_node.items()
            if node_id not in self._site_names
        ]
        self._identify_nodes(requests, timeout)
        # A restarted SuperNode has a new node ID, which replaces the earlier one here.
        messages_by_site = {
            name: messages_by_node[node_id] for node_id, name in self._site_names.items() if node_id in messages_by_node
        }
        return GridChannel(self._grid, messages_by_site, contexts.pop(), timeout)

    def _identify_nodes(self, requests: list[Message], timeout: float | None) -> None:
        replies = dict(_exchange_envelopes(self._grid, requests, timeout))
        for node_id in (request.metadata.dst_node_id for request in requests):
            reply = replies.get(node_id)
            if not isinstance(reply, Envelope):
                reason = NO_REPLY if reply is None else f"{reply!r:.1000}"
                self._driver.record_failure(f"node {node_id}", IDENTIFY_STEP, reason)
                continue
            name = reply.get("name", b"").decode(errors="replace")
            if self._is_valid_node_binding(node_id, name, reply.get("signature", b"")):
                self._site_names[node_id] = name
                self._driver.session.forget(name)  # a new node has no state
            else:
                reason = f"its signature does not match a roster key for {name!r:.80}"
                self._driver.record_failure(f"node {node_id}", IDENTIFY_STEP, reason)

    def _is_valid_node_binding(self, node_id: int, name: str, signature: bytes) -> bool:
        roster = self._driver.roster
        if name not in roster or len(signature) != SIGNATURE_BYTES:
            return False
        return Primitives().verify(roster.public_key(name), encode_node_binding(self._context, node_id), signature)


class GridChannel:
    """The `Channel` of one round. `messages_by_site` are the strategy's messages, and `app_inputs` their encoding."""

    def __init__(
        self, grid: Grid, messages_by_site: Mapping[str, Message], app_inputs: bytes, timeout: float | None
    ) -> None:
        self.messages_by_site = messages_by_site
        self._grid = grid
        self._app_inputs = app_inputs
        self._timeout = timeout

    def encode_context(self, packed_spec: bytes) -> bytes:
        return self._app_inputs + packed_spec

    def send_requests(self, step: str, requests: Mapping[str, Envelope]) -> Iterator[tuple[str, Envelope | str]]:
        site_names = {self.messages_by_site[name].metadata.dst_node_id: name for name in requests}
        messages = [_create_request(self.messages_by_site[name], request) for name, request in requests.items()]
        for node_id, reply in _exchange_envelopes(self._grid, messages, self._timeout):
            yield site_names[node_id], reply


def _exchange_envelopes(
    grid: Grid, requests: list[Message], timeout: float | None
) -> Iterator[tuple[int, Envelope | str]]:
    """Yield the node ID of each recipient that replied, with its fields or the reason for its error."""
    for reply in exchange_messages(grid, requests, timeout):
        node_id = reply.metadata.src_node_id
        yield node_id, (reply.error.reason or "") if reply.has_error() else unpack_envelope(reply.content)


def _create_request(strategy_message: Message, fields: Envelope) -> Message:
    """Return a request with the type of `strategy_message`, so Flower routes it to the same function and mods."""
    records = dict(strategy_message.content) if fields["step"] == Phase.UPLOAD.encode() else {}
    content = RecordDict(records | {RECORD_KEY: pack_envelope(**fields)})
    metadata = strategy_message.metadata
    return Message(content, metadata.dst_node_id, metadata.message_type, ttl=metadata.ttl, group_id=metadata.group_id)
