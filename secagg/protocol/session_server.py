"""The server's states in a one-message round (specs/protocol.md §11)."""

from typing import ClassVar

from secagg.crypto.primitives import KEY_BYTES
from secagg.encoding.base import Aggregate
from secagg.errors import ProtocolViolation, RoundAborted
from secagg.protocol import messages
from secagg.protocol.messages import Phase
from secagg.protocol.server_states import RunningTotal, ServerContext
from secagg.protocol.session import RENEWAL_SECONDS, DirectoryEntry, Session, SignedKey


def create_first_state(context: ServerContext, session: Session) -> CollectingSessionKeys | CollectingSessionUploads:
    """Return the advertise phase for the clients whose keys `session` lacks or, if there are none, the upload phase."""
    secure_round = context.round
    now = session.clock()
    entries = {
        client_index: entry
        for client_index, name in enumerate(secure_round.names)
        if (entry := session.directory.get(name))
        and entry.roster_digest == secure_round.roster.digest
        and entry.signed_key.is_current(secure_round.number)
        and abs(now - entry.received_time) < RENEWAL_SECONDS
    }
    if len(entries) == secure_round.plan.clients:
        return CollectingSessionUploads(context, entries)
    return CollectingSessionKeys(context, session, entries)


class CollectingSessionKeys:
    phase: ClassVar[Phase] = Phase.ADVERTISE
    reply_types = (messages.SessionKey,)

    def __init__(self, context: ServerContext, session: Session, entries: dict[int, DirectoryEntry]) -> None:
        self.context = context
        self.recipients = context.create_index_set(set(range(context.round.plan.clients)) - entries.keys())
        self._session = session
        self._entries = entries
        self._probe_secret = context.primitives.entropy(KEY_BYTES)

    def build_request(self, client_index: int) -> bytes:
        return self.context.round.message

    def accept(self, client_index: int, reply: messages.SessionKey, _: memoryview) -> None:
        secure_round = self.context.round
        key = SignedKey.parse(reply.signed_key)
        key.validate(secure_round, client_index, self.context.primitives)
        if key.drawn_round != secure_round.number:
            raise ProtocolViolation(f"the session key was drawn in round {key.drawn_round}, not {secure_round.number}")
        # One low-order key would make every neighbour fail.
        self.context.primitives.agree(self._probe_secret, [key.public_key])
        entry = DirectoryEntry(secure_round.roster.digest, key, float(self._session.clock()))
        self._entries[client_index] = entry
        self._session.directory[secure_round.names[client_index]] = entry

    def close(self, replied: set[int]) -> CollectingSessionUploads:
        self.context.require_admissible(self._entries, self.phase)
        return CollectingSessionUploads(self.context, self._entries)


class CollectingSessionUploads:
    phase: ClassVar[Phase] = Phase.UPLOAD
    reply_types = (messages.SessionUpload, messages.KeyMissing)

    def __init__(self, context: ServerContext, entries: dict[int, DirectoryEntry]) -> None:
        self.context = context
        self.recipients = context.create_index_set(entries)
        self._entries = entries
        self._total = RunningTotal(context.round)

    def build_request(self, client_index: int) -> bytes:
        secure_round = self.context.round
        keys = self._get_neighbour_keys(client_index)
        delivered_keys = self._entries[client_index].delivered_keys
        new_keys = {
            owner: key for owner, key in keys.items() if delivered_keys.get(secure_round.names[owner]) is not key
        }
        request = messages.SessionRequest(
            secure_round.message,
            self._compute_keys_digest(client_index, keys),
            self.context.create_index_set(new_keys).bitmap,
            b"".join(map(bytes, new_keys.values())),
        )
        return messages.encode(request)

    def accept(
        self, client_index: int, reply: messages.SessionUpload | messages.KeyMissing, vector: memoryview
    ) -> None:
        if isinstance(reply, messages.KeyMissing):
            self.context.keyless.add(client_index)
            return
        keys = self._get_neighbour_keys(client_index)
        if reply.keys_digest != self._compute_keys_digest(client_index, keys):
            raise ProtocolViolation("the upload is masked with other session keys than those of its request")
        self._total.validate_vector(vector)
        self._total.add_vector(vector)
        names = self.context.round.names
        self._entries[client_index].delivered_keys |= {names[owner]: key for owner, key in keys.items()}

    def close(self, replied: set[int]) -> Aggregate:
        secure_round = self.context.round
        client_count = secure_round.plan.clients
        if self.context.keyless and len(replied) == client_count:
            upload_count = client_count - len(self.context.keyless)
            raise RoundAborted(self.phase, upload_count, client_count, "a session key must be renewed")
        self.context.require_admissible(replied - self.context.keyless, self.phase)
        try:
            return secure_round.codec.decode(self._total.lanes, list(secure_round.names))
        except ProtocolViolation as error:
            raise RoundAborted(self.phase, client_count, client_count, str(error)) from None

    def _get_neighbour_keys(self, client_index: int) -> dict[int, SignedKey]:
        neighbours = self.context.round.graph.get_neighbours(client_index)
        return {neighbour: self._entries[neighbour].signed_key for neighbour in neighbours}

    def _compute_keys_digest(self, client_index: int, neighbour_keys: dict[int, SignedKey]) -> bytes:
        keys = neighbour_keys | {client_index: self._entries[client_index].signed_key}
        return self.context.round.compute_keys_digest({owner: key.public_key for owner, key in keys.items()})
