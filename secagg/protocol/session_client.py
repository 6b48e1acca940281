"""The client's side of a one-message round (specs/protocol.md §11).

The keys are in the session, so the two states are empty. Each request is first resolved into a step, which needs no
input. The step then computes the reply, and changes the session once the journal has recorded the phase.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from secagg.crypto.masks import Mask
from secagg.crypto.primitives import KEY_BYTES
from secagg.encoding.base import Update
from secagg.errors import ProtocolViolation
from secagg.protocol import messages
from secagg.protocol.client_states import ClientContext, Done, Failed
from secagg.protocol.messages import Phase
from secagg.protocol.session import MAX_KEY_SECONDS, SIGNED_KEY_BYTES, OwnKey, PeerKey, Session, SignedKey
from secagg.wire import split_fixed_size


@dataclass(frozen=True)
class AwaitingSessionRequest:
    phase: ClassVar[Phase] = Phase.UPLOAD


@dataclass(frozen=True)
class MissingKeys:
    """The session lacks a key that the request needs, so the host computes no input. Both a state and a step."""

    phase: ClassVar[Phase] = Phase.ADVERTISE

    def handle_request(
        self, context: ClientContext, request: messages.SessionRequest, _: object
    ) -> tuple[Failed, bytes]:
        return Failed(), messages.encode(messages.KeyMissing(context.round.id))


@dataclass(frozen=True, repr=False)
class KeyStep:
    phase: ClassVar[Phase] = Phase.ADVERTISE
    own_key: OwnKey

    def handle_request(
        self, context: ClientContext, request: messages.Announcement, _: object
    ) -> tuple[AwaitingSessionRequest, bytes]:
        reply = messages.SessionKey(context.round.id, bytes(self.own_key.signed_key))
        return AwaitingSessionRequest(), messages.encode(reply)


@dataclass(frozen=True, repr=False)
class UploadStep:
    phase: ClassVar[Phase] = Phase.UPLOAD
    keys_digest: bytes
    own_key: OwnKey
    peer_keys: dict[int, PeerKey]  # by client index

    def handle_request(
        self, context: ClientContext, request: messages.SessionRequest, update: Update | None
    ) -> tuple[Done, bytes]:
        """Mask the input. Precondition: the caller sends one such reply per round number."""
        valid_update = context.validate_update(update)
        secure_round = context.round
        primitives = context.primitives
        local = (context.client_index, self.own_key.signed_key.public_key)
        masks = []
        for neighbour, peer_key in self.peer_keys.items():
            info = secure_round.build_session_mask_info(local, (neighbour, peer_key.signed_key.public_key))
            masks.append(Mask(primitives.derive(peer_key.shared_secret, info), added=context.client_index < neighbour))
        upload = messages.SessionUpload(secure_round.id, self.keys_digest)
        return Done(), context.encode_upload(upload, valid_update, masks)


def draw_key(context: ClientContext, session: Session, age: int) -> KeyStep:
    """Generate a session key that serves `age` round numbers from this round's, and sign it."""
    primitives = context.primitives
    roster_digest = context.round.roster.digest
    secret = primitives.entropy(KEY_BYTES)
    key = SignedKey(primitives.public_key(secret), context.round.number, age, b"")
    signature = primitives.sign(context.identity.secret, key.build_statement(roster_digest, context.identity.name))
    return KeyStep(OwnKey(roster_digest, replace(key, signature=signature), secret, float(session.clock())))


def resolve_keys(
    context: ClientContext, session: Session, request: messages.SessionRequest
) -> UploadStep | MissingKeys:
    """Store the neighbours' keys in `request`, and look up all the keys that the upload needs.

    Postcondition: each key of an `UploadStep` was signed by its owner and is current, whenever it was stored.
    """
    secure_round = context.round
    neighbours = secure_round.graph.get_neighbours(context.client_index)
    own_key, peers = session.keyring.keys or (None, {})
    if own_key is None or not _is_own_key_usable(own_key, context, session):
        _validate_new_keys(context, request, neighbours, {})
        return MissingKeys()
    if new_keys := _validate_new_keys(context, request, neighbours, peers):
        secrets = context.primitives.agree(own_key.secret, [key.public_key for key in new_keys.values()])
        peers |= {name: PeerKey(key, secret) for (name, key), secret in zip(new_keys.items(), secrets, strict=True)}

    peer_keys = {}
    for neighbour in neighbours:
        peer_key = peers.get(secure_round.names[neighbour])
        if peer_key is None or not peer_key.signed_key.is_current(secure_round.number):
            return MissingKeys()
        peer_keys[neighbour] = peer_key
    public_keys = {neighbour: peer_key.signed_key.public_key for neighbour, peer_key in peer_keys.items()}
    keys_digest = secure_round.compute_keys_digest(public_keys | {context.client_index: own_key.signed_key.public_key})
    if keys_digest != request.keys_digest:
        return MissingKeys()
    return UploadStep(keys_digest, own_key, peer_keys)


def _is_own_key_usable(own_key: OwnKey, context: ClientContext, session: Session) -> bool:
    return (
        own_key.roster_digest == context.round.roster.digest
        and own_key.signed_key.is_current(context.round.number)
        and abs(session.clock() - own_key.drawn_time) < MAX_KEY_SECONDS  # a clock that was set back expires it too
    )


def _validate_new_keys(
    context: ClientContext, request: messages.SessionRequest, neighbours: list[int], peers: dict[str, PeerKey]
) -> dict[str, SignedKey]:
    """Validate the keys in `request`, and return those that are not in `peers` yet, by name."""
    secure_round = context.round
    owner_set = secure_round.parse_index_set(request.owners)
    owners = owner_set.intersect(neighbours)
    if len(owners) != len(owner_set):
        raise ProtocolViolation("the request has the session key of a client that is not a neighbour")
    records = split_fixed_size(request.signed_keys, SIGNED_KEY_BYTES, len(owners), "session keys")
    new_keys = {}
    for owner, record in zip(owners, records, strict=True):
        name = secure_round.names[owner]
        key = SignedKey.parse(record)
        if not (name in peers and peers[name].signed_key == key and key.is_current(secure_round.number)):
            key.validate(secure_round, owner, context.primitives)
            new_keys[name] = key
    return new_keys
