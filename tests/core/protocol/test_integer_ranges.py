"""An integer that a session key's fixed-width fields cannot hold causes a typed error."""

import msgpack
import pytest

from secagg import MemoryStore, ProtocolViolation, Session, StorageError, ThreatModel
from secagg.protocol.snapshots import append_checksum
from secagg.testing import LyingServer, Scenario
from tests.support.rounds import replace_fields


def test_client_rejects_negative_number_of_one_message_round():
    scenario = Scenario(tuple("abc"), ThreatModel(1, 0))
    request = replace_fields(LyingServer(scenario).request("a"), round_number=-2)
    with pytest.raises(ProtocolViolation, match="round_number must be an integer from 0"):
        scenario.client("a", MemoryStore()).receive(request, None)


@pytest.mark.parametrize(("drawn_round", "age"), [(-1, 9), (1, -1)])
def test_session_rejects_saved_key_with_field_out_of_range(drawn_round, age):
    entry = ["a", bytes(32), [bytes(32), drawn_round, age, bytes(64)], 0.0]
    with pytest.raises(StorageError, match=f"drawn_round={drawn_round} and age={age}"):
        Session().restore(append_checksum(msgpack.packb([1, "", [], [], [], [entry]])))
