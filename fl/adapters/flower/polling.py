"""Sends messages through a Flower grid, and polls for their replies."""

import math
import time
from collections.abc import Iterator, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 1.0
_POLL_FRACTION = 0.1  # of the time waited so far


def exchange_messages(grid: Grid, requests: Sequence[Message], timeout: float | None) -> Iterator[Message]:
    """Yield each recipient's reply as it arrives, until `timeout` seconds have passed or the requests have expired.

    `Grid.send_and_receive` would wait for the whole timeout if a node disconnects, and polls only every 3 seconds.
    """
    if not requests:
        return
    message_ids = grid.push_messages(requests)  # empty, or with empty IDs, if the SuperLink refused messages
    pending_node_ids = {
        message_id: request.metadata.dst_node_id
        for message_id, request in zip(message_ids, requests, strict=False)
        if message_id
    }
    max_seconds = min(math.inf if timeout is None else timeout, max(request.metadata.ttl for request in requests))
    start_time = time.monotonic()
    while pending_node_ids:
        # Both are read before the pull, so a reply that preceded the disconnect or the timeout is not lost.
        elapsed_seconds = time.monotonic() - start_time
        connected_node_ids = set(grid.get_node_ids())
        for reply in grid.pull_messages(list(pending_node_ids)):
            if pending_node_ids.get(reply.metadata.reply_to_message_id) == reply.metadata.src_node_id:
                del pending_node_ids[reply.metadata.reply_to_message_id]
                yield reply
        pending_node_ids = {key: node_id for key, node_id in pending_node_ids.items() if node_id in connected_node_ids}
        if not pending_node_ids or elapsed_seconds >= max_seconds:
            return
        time.sleep(min(_MIN_POLL_SECONDS + _POLL_FRACTION * elapsed_seconds, _MAX_POLL_SECONDS))
