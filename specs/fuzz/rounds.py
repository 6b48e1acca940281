"""Snapshots of one honest round of each kind, and the targets for encodings and sums, which several groups share."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from secagg import (
    Aggregate,
    Client,
    Encoding,
    Layout,
    MemoryStore,
    Phase,
    Policy,
    SecAggError,
    ThreatModel,
    Update,
    wire,
)
from secagg.crypto.masks import add_vector
from secagg.protocol.rounds import Round
from secagg.testing import LyingServer, Scenario
from specs.fuzz import Target

LAYOUT = Layout.of({"w": np.zeros((2, 2), np.float32), "h": np.zeros(1, np.float16), "n": np.int64(0)})
SCENARIO = Scenario(tuple("abcd"), ThreatModel(1, 1), LAYOUT, weights={"a": 3}, dropouts={"d": "upload"})
ONE_MESSAGE_SCENARIO = replace(SCENARIO, threat=ThreatModel(1, 0), dropouts={})
CLIENT_NAME = "b"  # The client whose messages are fuzzed.


@dataclass
class PhaseSnapshot:
    """The server and the fuzzed client at the start of one phase of an honest round, and that phase's messages."""

    server: LyingServer
    saved_state: bytes
    store: MemoryStore
    request: bytes
    replies: dict[str, bytes]

    def restore_client(self, saved_state: bytes | None = None) -> Client:
        scenario = self.server.scenario
        client = Client(scenario.identities[CLIENT_NAME], scenario.roster, deepcopy(self.store), scenario.policy)
        return client.restore(saved_state or self.saved_state)


def get_snapshots(scenario: Scenario = SCENARIO) -> dict[Phase, PhaseSnapshot]:
    return _record_snapshots(scenario.plan.is_one_message)


@cache
def _record_snapshots(is_one_message: bool) -> dict[Phase, PhaseSnapshot]:
    scenario = ONE_MESSAGE_SCENARIO if is_one_message else SCENARIO
    server = LyingServer(scenario)
    stores = {name: MemoryStore() for name in scenario.cohort}
    clients: dict[str, Any] = {name: scenario.client(name, store) for name, store in stores.items()}
    snapshots = {}
    while server.phase is not Phase.DONE:
        snapshot = PhaseSnapshot(
            server=copy_server(server),
            saved_state=clients[CLIENT_NAME].save(),
            store=deepcopy(stores[CLIENT_NAME]),
            request=server.request(CLIENT_NAME),
            replies={},
        )
        for name in server.waiting:
            if not scenario.silent(name, server.phase):
                snapshot.replies[name] = clients[name].receive(server.request(name), scenario.updates[name])
                server.receive(name, snapshot.replies[name])
        snapshots[server.phase] = snapshot
        server.advance()
    return snapshots


def copy_server(server: LyingServer) -> LyingServer:
    return deepcopy(server, {id(shared): shared for shared in (server.round, server.scenario)})


def encode_vector(encoding: Encoding, update: Update) -> bytes:
    """Return one client's unmasked vector."""
    codec = encoding.codec(SCENARIO.plan)
    vector = np.zeros(codec.length, f"<u{codec.bits // 8}")
    codec.encode(update, vector, bytes)
    return vector.tobytes()


def create_sum_target(encoding: Encoding, update: Update, use_aggregate: Callable[[Aggregate], object]) -> Target:
    """The input is the sum of all vectors, which one client can set to any value. The seed adds equal updates."""
    codec = encoding.codec(SCENARIO.plan)
    seed = np.zeros(codec.length, f"<u{codec.bits // 8}")
    for _ in SCENARIO.cohort:
        add_vector(seed, np.frombuffer(encode_vector(encoding, update), seed.dtype), codec.words)

    def decode_sum(data: bytes) -> object:
        wire.validate_item_count(data, seed.itemsize, codec.length, "lanes")
        return use_aggregate(codec.decode(np.frombuffer(data, seed.dtype).copy(), list(SCENARIO.cohort)))

    return Target(decode_sum, [seed.tobytes()])


def create_encoding_target(encoding: Encoding, use_round: Callable[[Round], object]) -> Target:
    """Embed the input in an announcement with matching `bits` and `length`, which mutation would rarely produce."""
    secure_round = get_snapshots()[Phase.ADVERTISE].server.round
    policy = Policy(encodings=(type(encoding),))

    def admit_encoding(data: bytes) -> None:
        announcement = replace(secure_round.announcement, encoding_kind=encoding.kind, encoding=data)
        with suppress(SecAggError):
            codec = wire.unpack(type(encoding), data).codec(secure_round.plan)
            announcement = replace(announcement, bits=codec.bits, length=codec.length)
        use_round(policy.admit(announcement, SCENARIO.roster))

    return Target(admit_encoding, [wire.pack(encoding)])
