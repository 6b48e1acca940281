"""Runs secure rounds between the ranks of a gloo group. Rank 0 is the server, and also a client."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from secagg import (
    Client,
    FixedPoint,
    Identity,
    Phase,
    Policy,
    Roster,
    Server,
    Session,
    Store,
    ThreatModel,
    Update,
    plan,
    wire,
)
from secagg.crypto.primitives import sha256
from secagg.encoding.tensors import Array
from secagg.errors import InputError, ProtocolViolation
from secagg.fl.adapters.gloo_channel import GlooChannel, RankLost
from secagg.pages import keep_freed_pages
from secagg.planning.plans import get_default_colluders
from secagg.protocol.driver import drive_round
from secagg.protocol.journal import Journal
from secagg.protocol.messages import Buffer
from secagg.validation import validate_int

_MAX_HANDSHAKE_BYTES = 512
# By roster digest. Another rank may use one store for several models, although this process uses one for each.
_last_round_numbers: dict[bytes, int] = {}


@dataclass(frozen=True)
class _Handshake:
    """Each rank's first message in the first round, and in a round after an aborted one."""

    name: str  # needs no authentication: the rank's session key must be signed under this name
    last_round_number: int


class GlooAggregator:
    """Runs the rounds on one rank. Every round includes all ranks, and each rank returns the mean or raises."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        identity: Identity,
        roster: Roster,
        store: Store,
        encoding: FixedPoint,
        colluders: int | None,
    ) -> None:
        rank_count = len(roster)
        if "cpu:gloo" not in dist.get_backend_config(group):
            raise InputError(f'the process group has backend "{dist.get_backend(group)}"; expected "gloo"')
        if group.size() != rank_count:
            raise InputError(f"the group has {group.size()} ranks, but the roster has {rank_count} names")
        # The minimum is 1: every rank receives the sum and knows its own input, so it is already a colluder.
        colluders = get_default_colluders(rank_count) if colluders is None else validate_int(colluders, "colluders", 1)
        if rank_count < colluders + 2:
            raise InputError(f"{colluders + 2} ranks are needed for colluders={colluders}; the group has {rank_count}")
        self._threat = ThreatModel(colluders, dropouts=0)
        round_plan = plan(rank_count, self._threat)
        codec = encoding.codec(round_plan)
        self.error_bound = codec.get_error_bound(rank_count, rank_count)
        self._policy = Policy.from_plan(round_plan, max_values=codec.length, bound=encoding.bound, weight_range=(1, 1))
        self._identity = identity
        self._roster = roster
        self._store = store
        self._encoding = encoding
        self._client_session = Session()
        self._server_session = Session()
        self._create_client()  # rejects an identity that is not on the roster, before the first step
        self._journal = Journal(store, roster, identity.name)
        self._mean_dtype = np.dtype("<f8" if "float64" in encoding.layout.dtypes else "<f4")
        self._mean_byte_count = encoding.layout.float_count * self._mean_dtype.itemsize
        keep_freed_pages(4 * self._mean_byte_count)  # each step frees its upload and the total
        self._is_server = group.rank() == 0
        self._flat_mean = np.empty(encoding.layout.float_count if self._is_server else 0, self._mean_dtype)
        peer_ranks = range(1, rank_count) if self._is_server else [0]
        self._channels = [GlooChannel(group, rank) for rank in peer_ranks]
        self._channels_by_name: dict[str, GlooChannel] = {}
        self._max_reply_bytes = _MAX_HANDSHAKE_BYTES
        self._needs_handshake = True

    def compute_mean(self, update: Update) -> Array:
        """Run one round, and return the flat mean of all ranks' floating-point inputs. The next call overwrites it."""
        self._max_reply_bytes = _MAX_HANDSHAKE_BYTES
        needs_handshake, self._needs_handshake = self._needs_handshake, True
        for channel in self._channels:
            channel.start_round(is_sender=self._is_server != needs_handshake)
        try:
            run_round = self._run_as_server if self._is_server else self._run_as_client
            mean = run_round(self._create_client(), needs_handshake, update)
        except Exception as error:
            for channel in self._channels:
                channel.abort_round(error, self._max_reply_bytes)
            raise
        self._needs_handshake = False
        if len(mean) != self._mean_byte_count:
            raise ProtocolViolation(f"rank 0 sent a mean of {len(mean)} bytes; expected {self._mean_byte_count}")
        return np.frombuffer(mean, self._mean_dtype)

    def _create_client(self) -> Client:
        return Client(self._identity, self._roster, self._store, self._policy, session=self._client_session)

    def _run_as_client(self, client: Client, needs_handshake: bool, update: Update) -> memoryview:
        [channel] = self._channels
        if needs_handshake:
            channel.send(wire.pack(_Handshake(self._identity.name, self._journal.get_last_round())))
        while client.phase is not Phase.DONE:
            request = channel.receive(wire.MAX_RECORD_BYTES)
            channel.send(_handle_request(client, request, update))
        return channel.receive(self._mean_byte_count)

    def _receive_handshakes(self) -> int:
        """Map each name to its channel, and return the highest round number in the other ranks' journals."""
        handshakes = [wire.unpack(_Handshake, channel.receive(_MAX_HANDSHAKE_BYTES)) for channel in self._channels]
        names = [handshake.name for handshake in handshakes]
        self._channels_by_name = dict(zip(names, self._channels, strict=True))
        if missing_names := set(self._roster.names) - {self._identity.name, *names}:
            raise InputError(f"no rank has the identity {min(missing_names)!r}: each rank requires a distinct one")
        return max(handshake.last_round_number for handshake in handshakes)

    def _run_as_server(self, client: Client, needs_handshake: bool, update: Update) -> memoryview:
        last_peer_round = self._receive_handshakes() if needs_handshake else _last_round_numbers[self._roster.digest]
        round_number = max(last_peer_round, self._journal.get_last_round()) + 1
        local_name = self._identity.name
        channels = self._channels_by_name

        def exchange_phase(server: Server) -> Iterator[tuple[str, Buffer]]:
            self._max_reply_bytes = server.reply_limit
            remote_names = [name for name in server.waiting if name != local_name]
            for name in remote_names:  # send before the local request, so that all ranks compute concurrently
                channels[name].send(server.request(name))
            if local_name in server.waiting:
                yield local_name, _handle_request(client, server.request(local_name), update)
            for name in remote_names:
                yield name, channels[name].receive(self._max_reply_bytes)

        server = Server(
            self._roster,
            self._encoding,
            round_number,
            threat=self._threat,
            context=update.context,
            session=self._server_session,
        )
        _last_round_numbers[self._roster.digest] = max(round_number, _last_round_numbers.get(self._roster.digest, 0))
        aggregate = drive_round(server, exchange_phase)
        aggregate.write_flat_mean(self._flat_mean)
        mean = self._flat_mean.data.cast("B")
        for channel in self._channels:
            with suppress(RankLost):  # the other ranks still finish this step, and the next step raises the error
                channel.send(mean)
        return mean


def _handle_request(client: Client, request: Buffer, update: Update) -> bytes:
    try:
        return client.receive(request, update)
    except ProtocolViolation as error:
        # The client's own error cannot state that the context is the model.
        if client.round and client.round.announcement.context_digest != sha256(update.context):
            raise ProtocolViolation(
                "this rank's model differs from rank 0's: all must start from the same parameters and apply the same "
                "means"
            ) from error
        raise
