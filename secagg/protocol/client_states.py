"""The client's state in each phase of a recovery round (specs/protocol.md §6).

A state holds only the secrets that it still needs, and validates the entire request before it computes a reply.
"""

from dataclasses import dataclass
from typing import ClassVar

from secagg.crypto.masks import Lanes, Mask
from secagg.crypto.primitives import KEY_BYTES, SEALED_SHARE_BYTES, SIGNATURE_BYTES, Primitives, sha256
from secagg.encoding.base import Update
from secagg.errors import InputError, ProtocolViolation
from secagg.protocol import messages
from secagg.protocol.identity import Identity
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import MISSING_SHARE, Phase
from secagg.protocol.rounds import KEY_SHARE_NONCE, SEED_SHARE_NONCE, PublicRound, Round, derive_pair_masks
from secagg.wire import Bytes32, Bytes64, split_fixed_size

_SIGNED_KEYS_BYTES = 2 * KEY_BYTES + SIGNATURE_BYTES


@dataclass(frozen=True)
class ClientContext:
    """The data that a client keeps for the entire round."""

    round: Round
    client_index: int
    identity: Identity
    primitives: Primitives

    def get_neighbours_in(self, members: IndexSet) -> list[int]:
        return members.intersect(self.round.graph.get_neighbours(self.client_index))

    def require_admissible(self, bitmap: bytes, set_name: str) -> IndexSet:
        """Parse `bitmap`, which must be an admissible set that contains this client."""
        members = self.round.parse_index_set(bitmap)
        if not self.round.graph.is_admissible(members):
            raise ProtocolViolation(f"the {len(members)} {set_name} are too few, or too sparse, to hide an input")
        if self.client_index not in members:
            raise ProtocolViolation(f"the server omitted this client from the {set_name}")
        return members

    def validate_update(self, update: Update | None) -> Update:
        if not isinstance(update, Update):
            raise InputError("the upload phase needs this client's input, as a secagg.Update")
        if sha256(update.context) != self.round.announcement.context_digest:
            raise ProtocolViolation("the input was computed from another context than the one announced")
        return update

    def encode_upload(
        self, upload: messages.Upload | messages.SessionUpload, update: Update, masks: list[Mask]
    ) -> bytes:
        """Return the message `upload`, whose vector is the encoded `update` plus `masks`."""
        codec = self.round.codec

        def fill_vector(vector: Lanes) -> None:
            codec.encode(update, vector, self.primitives.entropy)
            self.primitives.add_masks(vector, masks, codec.words)

        return messages.encode_upload(upload, self.round.lane_dtype, codec.length, fill_vector)


@dataclass(frozen=True, repr=False)
class PeerKeys:
    """One neighbour's advertised keys, and the channel keys agreed with it."""

    client_index: int
    public_keys: Bytes64
    send_key: Bytes32
    receive_key: Bytes32


@dataclass(frozen=True, repr=False)
class SealedKeyShare:
    """A share of a neighbour's mask key. It stays sealed unless that neighbour drops out."""

    client_index: int
    receive_key: Bytes32
    sealed: bytes


@dataclass(frozen=True, repr=False)
class AwaitingAnnouncement:
    phase: ClassVar[Phase] = Phase.ADVERTISE
    request_type: ClassVar[type] = messages.Announcement

    def handle_request(
        self, context: ClientContext, request: messages.Announcement, _: object
    ) -> tuple[AwaitingShareRequest, bytes]:
        """Generate a channel key and a mask key, and sign their public keys for this round."""
        primitives = context.primitives
        channel_secret = primitives.entropy(KEY_BYTES)
        mask_secret = primitives.entropy(KEY_BYTES)
        public_keys = primitives.public_key(channel_secret) + primitives.public_key(mask_secret)
        statement = context.round.build_keys_statement(context.client_index, public_keys)
        reply = messages.Keys(context.round.id, public_keys, primitives.sign(context.identity.secret, statement))
        return AwaitingShareRequest(public_keys, channel_secret, mask_secret), messages.encode(reply)


@dataclass(frozen=True, repr=False)
class AwaitingShareRequest:
    phase: ClassVar[Phase] = Phase.SHARE
    request_type: ClassVar[type] = messages.ShareRequest
    public_keys: Bytes64
    channel_secret: Bytes32
    mask_secret: Bytes32

    def handle_request(
        self, context: ClientContext, request: messages.ShareRequest, _: object
    ) -> tuple[AwaitingUploadRequest, bytes]:
        """Share the mask key among the neighbours in U1.

        Postcondition: each share is sealed to keys that its recipient signed for this round (§9, step 1).
        """
        primitives = context.primitives
        secure_round = context.round
        peers = self._derive_peer_keys(context, self._verify_signed_keys(context, request))
        xs = [peer.client_index + 1 for peer in peers]
        shares = primitives.split(self.mask_secret, secure_round.plan.threshold, xs)
        sealed = _seal_shares(primitives, peers, KEY_SHARE_NONCE, secure_round.id, shares)
        reply = messages.KeyShares(secure_round.id, sealed, b"".join(secure_round.compute_share_digests(shares)))
        return AwaitingUploadRequest(self.public_keys, self.mask_secret, tuple(peers)), messages.encode(reply)

    def _verify_signed_keys(self, context: ClientContext, request: messages.ShareRequest) -> list[tuple[int, bytes]]:
        """Return the client index and advertised keys of each neighbour in U1."""
        secure_round = context.round
        neighbours = context.get_neighbours_in(secure_round.parse_index_set(request.advertisers))
        records = split_fixed_size(request.signed_keys, _SIGNED_KEYS_BYTES, len(neighbours), "signed keys")
        advertised = []
        for neighbour, record in zip(neighbours, records, strict=True):
            keys = record[:-SIGNATURE_BYTES]
            signature = record[-SIGNATURE_BYTES:]
            statement = secure_round.build_keys_statement(neighbour, keys)
            if not context.primitives.verify(secure_round.public_keys[neighbour], statement, signature):
                raise ProtocolViolation(f"the keys of {secure_round.names[neighbour]!r} are not signed for this round")
            advertised.append((neighbour, keys))
        pairs = [self.public_keys, *(keys for _, keys in advertised)]
        if len({key for keys in pairs for key in (keys[:KEY_BYTES], keys[KEY_BYTES:])}) != 2 * len(pairs):
            raise ProtocolViolation("a public key is repeated")
        return advertised

    def _derive_peer_keys(self, context: ClientContext, advertised: list[tuple[int, bytes]]) -> list[PeerKeys]:
        primitives = context.primitives
        local = (context.client_index, self.public_keys)
        channel_secrets = primitives.agree(self.channel_secret, [keys[:KEY_BYTES] for _, keys in advertised])
        peers = []
        for remote, channel_secret in zip(advertised, channel_secrets, strict=True):
            neighbour, keys = remote
            send_key = primitives.derive(channel_secret, context.round.build_channel_info(local, remote))
            receive_key = primitives.derive(channel_secret, context.round.build_channel_info(remote, local))
            peers.append(PeerKeys(neighbour, keys, send_key, receive_key))
        return peers


@dataclass(frozen=True, repr=False)
class AwaitingUploadRequest:
    phase: ClassVar[Phase] = Phase.UPLOAD
    request_type: ClassVar[type] = messages.UploadRequest
    public_keys: Bytes64
    mask_secret: Bytes32
    peers: tuple[PeerKeys, ...]

    def handle_request(
        self, context: ClientContext, request: messages.UploadRequest, update: Update | None
    ) -> tuple[AwaitingConfirmRequest | AwaitingUnmaskRequest, bytes]:
        """Mask the input, and share the seed of the self mask.

        Postcondition: U2 is admissible, and every mask and seed share is bound to this client's view (§9, step 4).
        """
        primitives = context.primitives
        secure_round = context.round
        sharers = context.require_admissible(request.sharers, "sharers")
        peers = self._select_peers(context.get_neighbours_in(sharers))
        sealed = split_fixed_size(request.sealed, SEALED_SHARE_BYTES, len(peers), "sealed shares")
        key_shares = tuple(
            SealedKeyShare(peer.client_index, peer.receive_key, share)
            for peer, share in zip(peers, sealed, strict=True)
        )
        view = secure_round.compute_view(sharers)
        masks = self._derive_pair_masks(context, sharers, view)
        valid_update = context.validate_update(update)

        seed = primitives.entropy(KEY_BYTES)
        self_mask_key = primitives.derive(seed, secure_round.build_self_mask_info(view, context.client_index))
        xs = [peer.client_index + 1 for peer in peers]
        *shares, own_share = primitives.split(seed, secure_round.plan.threshold, [*xs, context.client_index + 1])
        upload = messages.Upload(
            secure_round.id,
            secure_round.compute_commitment(view, context.client_index, seed),
            _seal_shares(primitives, peers, SEED_SHARE_NONCE, view, shares),
            b"".join(secure_round.compute_share_digests([*shares, own_share])),
        )
        is_on_committee = context.client_index in secure_round.graph.committee
        next_state_type = AwaitingConfirmRequest if is_on_committee else AwaitingUnmaskRequest
        reply = context.encode_upload(upload, valid_update, [Mask(self_mask_key, added=True), *masks])
        return next_state_type(sharers.bitmap, own_share, key_shares), reply

    def _select_peers(self, client_indices: list[int]) -> list[PeerKeys]:
        peers_by_index = {peer.client_index: peer for peer in self.peers}
        if not peers_by_index.keys() >= set(client_indices):
            raise ProtocolViolation("this client did not receive the keys of a sharer")
        return [peers_by_index[client_index] for client_index in client_indices]

    def _derive_pair_masks(self, context: ClientContext, sharers: IndexSet, view: bytes) -> list[Mask]:
        """Return a pair mask for every partner, whether or not its share opens.

        Otherwise the server could remove every pair mask by corrupting the shares (§9, step 6).
        """
        partners = self._select_peers(context.round.graph.get_partners(context.client_index, sharers, view))
        return derive_pair_masks(
            context.round,
            context.primitives,
            view,
            (context.client_index, self.public_keys),
            self.mask_secret,
            [(partner.client_index, partner.public_keys) for partner in partners],
        )


@dataclass(frozen=True, repr=False)
class _Uploaded:
    sharers: bytes
    own_share: bytes
    key_shares: tuple[SealedKeyShare, ...]

    def _validate_uploaders(self, context: ClientContext, bitmap: bytes) -> tuple[IndexSet, bytes]:
        """Return U3, parsed from `bitmap`, and this client's view."""
        sharers = context.round.parse_index_set(self.sharers)
        uploaders = context.require_admissible(bitmap, "uploaders")
        if not uploaders <= sharers:
            raise ProtocolViolation("an uploader is not among the sharers")
        return uploaders, context.round.compute_view(sharers)


@dataclass(frozen=True, repr=False)
class AwaitingConfirmRequest(_Uploaded):
    phase: ClassVar[Phase] = Phase.CONFIRM
    request_type: ClassVar[type] = messages.ConfirmRequest

    def handle_request(
        self, context: ClientContext, request: messages.ConfirmRequest, _: object
    ) -> tuple[AwaitingUnmaskRequest, bytes]:
        """Sign this client's view and U3. Precondition: the caller sends one such reply per round (§8)."""
        uploaders, view = self._validate_uploaders(context, request.uploaders)
        statement = context.round.build_survivors_statement(view, uploaders)
        reply = messages.Confirmation(context.round.id, context.primitives.sign(context.identity.secret, statement))
        return AwaitingUnmaskRequest(self.sharers, self.own_share, self.key_shares), messages.encode(reply)


@dataclass(frozen=True, repr=False)
class AwaitingUnmaskRequest(_Uploaded):
    phase: ClassVar[Phase] = Phase.UNMASK
    request_type: ClassVar[type] = messages.UnmaskRequest

    def handle_request(self, context: ClientContext, request: messages.UnmaskRequest, _: object) -> tuple[Done, bytes]:
        """Reveal one share for each neighbour in U2, and the share of this client's own seed.

        Precondition: the caller sends one such reply per round (§8).
        Postcondition: the share is of the seed for a member of U3, and of the mask key otherwise (§9, step 3).
        """
        primitives = context.primitives
        secure_round = context.round
        uploaders, view = self._validate_uploaders(context, request.uploaders)
        check_certificate(secure_round, primitives, secure_round.build_survivors_statement(view, uploaders), request)
        survivors = context.get_neighbours_in(uploaders)
        sealed = split_fixed_size(request.sealed, SEALED_SHARE_BYTES, len(survivors), "shares")
        seed_shares = dict(zip(survivors, sealed, strict=True))
        shares = [
            primitives.open(key_share.receive_key, SEED_SHARE_NONCE, view, seed_shares[key_share.client_index])
            if key_share.client_index in seed_shares
            else primitives.open(key_share.receive_key, KEY_SHARE_NONCE, secure_round.id, key_share.sealed)
            for key_share in self.key_shares
        ]
        revealed = b"".join(share or MISSING_SHARE for share in shares) + self.own_share
        return Done(), messages.encode(messages.Unmasking(secure_round.id, revealed))


@dataclass(frozen=True)
class Done:
    phase: ClassVar[Phase] = Phase.DONE


@dataclass(frozen=True)
class Failed:
    phase: ClassVar[Phase] = Phase.FAILED


Awaiting = (
    AwaitingAnnouncement | AwaitingShareRequest | AwaitingUploadRequest | AwaitingConfirmRequest | AwaitingUnmaskRequest
)


def check_certificate(
    public_round: PublicRound, primitives: Primitives, statement: bytes, request: messages.UnmaskRequest
) -> None:
    """Verify that a quorum of the committee signed `statement`.

    Precondition: an honest signer signs once per round.
    Postcondition: two quorums share an honest signer, so all who unmask agree on the view and U3 (§9, step 2).

    Raises:
        ProtocolViolation: The signers in `request` are not a quorum of the committee, or a signature is invalid.
    """
    signers = public_round.parse_index_set(request.signers)
    if not signers <= public_round.graph.committee:
        raise ProtocolViolation("a signer is not on the committee")
    if len(signers) < public_round.plan.quorum:
        raise ProtocolViolation(f"{len(signers)} confirmed the survivors, and {public_round.plan.quorum} must")
    signatures = split_fixed_size(request.signatures, SIGNATURE_BYTES, len(signers), "signatures")
    for signer, signature in zip(signers, signatures, strict=True):
        if not primitives.verify(public_round.public_keys[signer], statement, signature):
            raise ProtocolViolation(f"{public_round.names[signer]!r} did not confirm this client's view and survivors")


def _seal_shares(
    primitives: Primitives, peers: list[PeerKeys], nonce: bytes, associated: bytes, shares: list[bytes]
) -> bytes:
    pairs = zip(peers, shares, strict=True)
    return b"".join([primitives.seal(peer.send_key, nonce, associated, share) for peer, share in pairs])
