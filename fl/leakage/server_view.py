"""What a server observes of the sites' updates, captured from real in-memory rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from secagg.dp import ClientLevel, Guarantee, noise_for
from secagg.encoding.base import Encoding, Update
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.tensors import Array, Layout
from secagg.protocol import messages
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.policy import Policy
from secagg.protocol.server import Server
from secagg.protocol.store import MemoryStore
from secagg.simulation import run_in_memory

DELTA = 1e-5


class ServerView(NamedTuple):
    masked_uploads: list[Array]  # each site's upload, decoded as if it were not masked
    secure_mean: Array
    private_mean: Array
    privacy: Guarantee  # of `private_mean`


def capture_server_view(updates: Sequence[Array], epsilon: float) -> ServerView:
    """Run one secure round without DP, and one DP round that spends all of `epsilon`."""
    layout = Layout.of(updates[0])
    # The attacker's best case: no norm is below `clip`, which would lower the signal-to-noise ratio.
    clip = float(np.clip(min(np.linalg.norm(update) for update in updates), 1e-9, 1e9))
    noisy_encoding = ClientLevel(layout, clip, noise_for(epsilon=epsilon, delta=DELTA, steps=1))
    bound = max(float(np.abs(update).max()) for update in updates)
    _, masked_uploads, secure_mean = _run_round(FixedPoint(layout, bound), updates)
    server, _, private_mean = _run_round(noisy_encoding, updates)
    privacy = noisy_encoding.guarantee(server.round.plan, rounds=1, delta=DELTA)
    return ServerView(masked_uploads, secure_mean, private_mean, privacy)


def _run_round(encoding: Encoding, updates: Sequence[Array]) -> tuple[Server, list[Array], Array]:
    """Return the server, the masked uploads in the order of `updates`, and the mean."""
    identities = [Identity.generate(f"site-{index}") for index in range(len(updates))]
    roster = Roster.of(identities)
    server = Server(roster, encoding, 1)
    codec = server.round.codec
    policy = Policy(encodings=(type(encoding),), max_values=codec.length)
    uploads: dict[str, Array] = {}

    def record_upload(client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        if phase is Phase.UPLOAD:
            vector = messages.decode(reply)[1]
            uploads[client.identity.name] = np.frombuffer(vector, f"<i{codec.bits // 8}", len(updates[0]))

    clients = {
        identity.name: Client(identity, roster, MemoryStore(), policy, on_reply=record_upload)
        for identity in identities
    }
    aggregate = run_in_memory(server, dict(clients), dict(zip(clients, map(Update, updates), strict=True)))
    return server, [uploads[name] for name in clients], aggregate.mean
