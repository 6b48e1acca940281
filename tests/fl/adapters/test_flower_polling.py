from types import SimpleNamespace

import pytest

from tests.support.flower_grid import FIRST_NODE_ID, LocalGrid

# isort: split
from flwr.app import Message, RecordDict

from secagg.fl.adapters.flower import polling


@pytest.fixture
def delays(monkeypatch):
    """The seconds of each sleep, on a virtual clock."""
    seconds = []
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: sum(seconds), sleep=seconds.append))
    return seconds


def create_grid():
    """Return a grid of three nodes, the first of which does not reply."""

    def call_app(message, context):
        return None if context.node_id == FIRST_NODE_ID else Message(RecordDict(), reply_to=message)

    return LocalGrid(call_app, [{}] * 3)


def list_reply_sources(grid, timeout):
    requests = [Message(RecordDict(), node_id, "query", ttl=100) for node_id in grid.nodes]
    return [reply.metadata.src_node_id - FIRST_NODE_ID for reply in polling.exchange_messages(grid, requests, timeout)]


def test_disconnected_node_is_not_awaited(delays):
    assert list_reply_sources(create_grid(), None) == [1, 2]
    assert delays == []


@pytest.mark.parametrize(("timeout", "expected_seconds"), [(30, 30), (None, 100)])
def test_connected_node_is_awaited_until_timeout_or_expiry(delays, timeout, expected_seconds):
    grid = create_grid()
    grid.get_node_ids = lambda: list(grid.nodes)
    assert list_reply_sources(grid, timeout) == [1, 2]
    assert expected_seconds <= sum(delays) <= expected_seconds + 1


def test_node_cannot_reply_to_the_request_of_another(delays):
    def reply_as_last_node(message, context):
        message.metadata.dst_node_id = FIRST_NODE_ID + 2
        return Message(RecordDict(), reply_to=message)

    assert list_reply_sources(LocalGrid(reply_as_last_node, [{}] * 3), 1) == [2]
