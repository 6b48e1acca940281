"""The wire form of the requests that start a round."""

import pytest

from secagg import FixedPoint, Identity, Layout, Roster, Server, wire
from secagg.fl.rounds.requests import (
    PlaintextRequest,
    PollRequest,
    RunSchedule,
    SecureRoundRequest,
    UploadCountRequest,
    parse_request,
)


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (PlaintextRequest(is_noisy=False), b"\x80plaintext with weights"),
        (PlaintextRequest(is_noisy=True), b"\x80plaintext for central DP"),
        (PollRequest(), b"\x81poll"),
        (
            UploadCountRequest("run", 7, RunSchedule("record", 2.0, 0.5, 9, 0.25)),
            b"\x82upload count" + wire.pack(("run", 7, ("record", 2.0, 0.5, 9, 0.25))),
        ),
    ],
)
def test_request_round_trips_through_fixed_bytes(expected, message):
    assert expected.encode() == message
    assert parse_request(message) == expected


def test_parse_request_leaves_other_messages_to_secure_client():
    roster = Roster.of(map(Identity.generate, "abc"))
    announcement = Server(roster, FixedPoint(Layout.of(0.0), 1), 1).request("a")
    for message in (announcement, b"", b"\x80plaintext", b"\x81poll!"):
        assert parse_request(message) == SecureRoundRequest()
