"""The server's state in each phase of a recovery round: its request, how it validates a reply, and the next state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from secagg.crypto.masks import Lanes, Mask, add_vector
from secagg.crypto.primitives import KEY_BYTES, SEALED_SHARE_BYTES, Primitives
from secagg.crypto.shamir import SHARE_BYTES
from secagg.encoding.base import Aggregate
from secagg.errors import MalformedMessage, ProtocolViolation, RoundAborted, format_names
from secagg.protocol import messages
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import SHARE_DIGEST_BYTES, Phase
from secagg.protocol.rounds import Round, derive_pair_masks
from secagg.wire import split_fixed_size, validate_item_count


class WrongShare(NamedTuple):
    """A revealed share that differs from its owner's digest, or that did not decrypt. Either client may be at fault.

    Attributes:
        holder: The name of the client that revealed the share.
        owner: The name of the client whose secret it is a share of.
    """

    holder: str
    owner: str


class RunningTotal:
    """The sum of the vectors received so far."""

    def __init__(self, secure_round: Round) -> None:
        self.lanes: Lanes = np.empty(0, secure_round.lane_dtype)  # until the first vector arrives
        self._vector_bytes = secure_round.vector_bytes
        self._words = secure_round.codec.words

    def validate_vector(self, vector: memoryview) -> None:
        if len(vector) != self._vector_bytes:
            raise MalformedMessage(f"the vector has {len(vector)} bytes, not {self._vector_bytes}")

    def add_vector(self, vector: memoryview) -> None:
        addend = np.frombuffer(vector, self.lanes.dtype)
        if self.lanes.size:
            add_vector(self.lanes, addend, self._words)
        else:
            self.lanes = addend.copy()  # saves a pass that writes zeros, and one that reads them


class ShareDigests(NamedTuple):
    """The digests of one secret's shares: one for each neighbour in `holders`, then any of the owner's own share."""

    holders: IndexSet
    digests: bytes


class ShareTable:
    """Fixed-size shares, keyed by their subject (the client that each is for or about) and then by sender."""

    def __init__(self, share_bytes: int) -> None:
        self._share_bytes = share_bytes
        self._shares: defaultdict[int, dict[int, bytes]] = defaultdict(dict)

    def add_shares(self, sender: int, subjects: Sequence[int], blob: bytes) -> None:
        shares = split_fixed_size(blob, self._share_bytes, len(subjects), "shares")
        for subject, share in zip(subjects, shares, strict=True):
            self._shares[subject][sender] = share

    def get_shares(self, subject: int) -> dict[int, bytes]:
        """Return the shares of `subject` by sender, in ascending order."""
        return dict(sorted(self._shares.get(subject, {}).items()))

    def concatenate_shares(self, subject: int) -> bytes:
        return b"".join(self.get_shares(subject).values())


@dataclass(repr=False)
class ServerContext:
    """The data that the server keeps for the entire round."""

    round: Round
    primitives: Primitives
    keys: dict[int, bytes] = field(default_factory=dict)
    # By owner. An upload replaces those of the mask key with those of the seed, which is then the one to recover.
    share_digests: dict[int, ShareDigests] = field(default_factory=dict)
    wrong_shares: list[WrongShare] = field(default_factory=list)
    keyless: set[int] = field(default_factory=set)

    def create_index_set(self, client_indices: Iterable[int]) -> IndexSet:
        return IndexSet.of(client_indices, self.round.plan.clients)

    def get_neighbours_in(self, members: IndexSet, client_index: int) -> list[int]:
        return members.intersect(self.round.graph.get_neighbours(client_index))

    def require_admissible(self, client_indices: Iterable[int], phase: Phase) -> IndexSet:
        members = self.create_index_set(client_indices)
        min_survivors = self.round.plan.survivors
        if len(members) < min_survivors:
            raise RoundAborted(phase, len(members), min_survivors)
        if not self.round.graph.is_admissible(members):
            raise RoundAborted(phase, len(members), min_survivors, "too many dropouts in two windows of the ring")
        return members


class CollectingKeys:
    phase: ClassVar[Phase] = Phase.ADVERTISE
    reply_types = (messages.Keys,)

    def __init__(self, context: ServerContext) -> None:
        self.context = context
        self.recipients = context.create_index_set(range(context.round.plan.clients))
        self._signed_keys: dict[int, bytes] = {}
        self._seen_keys: set[bytes] = set()
        self._probe_secret = context.primitives.entropy(KEY_BYTES)

    def build_request(self, client_index: int) -> bytes:
        return self.context.round.message

    def accept(self, client_index: int, reply: messages.Keys, _: memoryview) -> None:
        primitives = self.context.primitives
        secure_round = self.context.round
        statement = secure_round.build_keys_statement(client_index, reply.keys)
        if not primitives.verify(secure_round.public_keys[client_index], statement, reply.signature):
            raise ProtocolViolation("the keys are not signed for this round")
        public_keys = split_fixed_size(reply.keys, KEY_BYTES, 2, "keys")
        if len(set(public_keys) - self._seen_keys) != 2:
            raise ProtocolViolation("a public key is repeated")
        primitives.agree(self._probe_secret, public_keys)  # one low-order key would make every neighbour fail
        self._seen_keys.update(public_keys)
        self.context.keys[client_index] = reply.keys
        self._signed_keys[client_index] = reply.keys + reply.signature

    def close(self, replied: set[int]) -> CollectingShares:
        return CollectingShares(self.context, self.context.require_admissible(replied, self.phase), self._signed_keys)


class CollectingShares:
    phase: ClassVar[Phase] = Phase.SHARE
    reply_types = (messages.KeyShares,)

    def __init__(self, context: ServerContext, advertisers: IndexSet, signed_keys: dict[int, bytes]) -> None:
        self.context = context
        self.recipients = advertisers
        self._signed_keys = signed_keys
        self._key_shares = ShareTable(SEALED_SHARE_BYTES)

    def build_request(self, client_index: int) -> bytes:
        neighbours = self.context.get_neighbours_in(self.recipients, client_index)
        signed_keys = b"".join([self._signed_keys[neighbour] for neighbour in neighbours])
        return messages.encode(messages.ShareRequest(self.context.round.id, self.recipients.bitmap, signed_keys))

    def accept(self, client_index: int, reply: messages.KeyShares, _: memoryview) -> None:
        neighbours = self.context.get_neighbours_in(self.recipients, client_index)
        validate_item_count(reply.digests, SHARE_DIGEST_BYTES, len(neighbours), "share digests")
        self._key_shares.add_shares(client_index, neighbours, reply.sealed)
        self.context.share_digests[client_index] = ShareDigests(self.recipients, reply.digests)

    def close(self, replied: set[int]) -> CollectingUploads:
        return CollectingUploads(self.context, self.context.require_admissible(replied, self.phase), self._key_shares)


@dataclass(repr=False)
class Uploads:
    """The outcome of the upload phase."""

    sharers: IndexSet
    uploaders: IndexSet
    total: Lanes
    commitments: dict[int, bytes]
    seed_shares: ShareTable


class CollectingUploads:
    phase: ClassVar[Phase] = Phase.UPLOAD
    reply_types = (messages.Upload,)

    def __init__(self, context: ServerContext, sharers: IndexSet, key_shares: ShareTable) -> None:
        self.context = context
        self.recipients = sharers
        self._key_shares = key_shares
        self._total = RunningTotal(context.round)
        self._commitments: dict[int, bytes] = {}
        self._seed_shares = ShareTable(SEALED_SHARE_BYTES)

    def build_request(self, client_index: int) -> bytes:
        sealed = self._key_shares.concatenate_shares(client_index)
        return messages.encode(messages.UploadRequest(self.context.round.id, self.recipients.bitmap, sealed))

    def accept(self, client_index: int, reply: messages.Upload, vector: memoryview) -> None:
        self._total.validate_vector(vector)
        neighbours = self.context.get_neighbours_in(self.recipients, client_index)
        validate_item_count(reply.digests, SHARE_DIGEST_BYTES, len(neighbours) + 1, "share digests")
        self._seed_shares.add_shares(client_index, neighbours, reply.sealed)
        # These come last, so that a rejected upload changes nothing.
        self._commitments[client_index] = reply.commitment
        self.context.share_digests[client_index] = ShareDigests(self.recipients, reply.digests)
        self._total.add_vector(vector)

    def close(self, replied: set[int]) -> CollectingConfirmations | CollectingUnmaskings:
        uploaders = self.context.require_admissible(replied, self.phase)
        uploads = Uploads(self.recipients, uploaders, self._total.lanes, self._commitments, self._seed_shares)
        if self.context.round.plan.quorum:
            return CollectingConfirmations(self.context, uploads)
        return CollectingUnmaskings(self.context, uploads, uploaders, {})


class CollectingConfirmations:
    phase: ClassVar[Phase] = Phase.CONFIRM
    reply_types = (messages.Confirmation,)

    def __init__(self, context: ServerContext, uploads: Uploads) -> None:
        self.context = context
        self._uploads = uploads
        self.recipients = context.create_index_set(uploads.uploaders.intersect(context.round.graph.committee))
        self._statement = context.round.build_survivors_statement(
            context.round.compute_view(uploads.sharers), uploads.uploaders
        )
        self._signatures: dict[int, bytes] = {}

    def build_request(self, client_index: int) -> bytes:
        return messages.encode(messages.ConfirmRequest(self.context.round.id, self._uploads.uploaders.bitmap))

    def accept(self, client_index: int, reply: messages.Confirmation, _: memoryview) -> None:
        public_key = self.context.round.public_keys[client_index]
        if not self.context.primitives.verify(public_key, self._statement, reply.signature):
            raise ProtocolViolation("the confirmation does not sign this round's survivors")
        self._signatures[client_index] = reply.signature

    def close(self, replied: set[int]) -> CollectingUnmaskings:
        quorum = self.context.round.plan.quorum
        if len(replied) < quorum:
            raise RoundAborted(self.phase, len(replied), quorum)
        recipients = self.context.create_index_set(set(self._uploads.uploaders) - (set(self.recipients) - replied))
        certificate = {signer: self._signatures[signer] for signer in sorted(replied)[:quorum]}
        return CollectingUnmaskings(self.context, self._uploads, recipients, certificate)


class CollectingUnmaskings:
    phase: ClassVar[Phase] = Phase.UNMASK
    reply_types = (messages.Unmasking,)

    def __init__(
        self, context: ServerContext, uploads: Uploads, recipients: IndexSet, certificate: dict[int, bytes]
    ) -> None:
        self.context = context
        self._uploads = uploads
        self.recipients = recipients
        self._signers = context.create_index_set(certificate)
        self._signatures = b"".join(certificate.values())
        self._view = context.round.compute_view(uploads.sharers)
        self._shares = ShareTable(SHARE_BYTES)

    def build_request(self, client_index: int) -> bytes:
        request = messages.UnmaskRequest(
            self.context.round.id,
            self._uploads.uploaders.bitmap,
            self._signers.bitmap,
            self._signatures,
            self._uploads.seed_shares.concatenate_shares(client_index),
        )
        return messages.encode(request)

    def accept(self, client_index: int, reply: messages.Unmasking, _: memoryview) -> None:
        neighbours = self.context.get_neighbours_in(self._uploads.sharers, client_index)
        self._shares.add_shares(client_index, [*neighbours, client_index], reply.shares)

    def close(self, replied: set[int]) -> Aggregate:
        secure_round = self.context.round
        uploads = self._uploads
        right_shares = {owner: self._select_right_shares(owner) for owner in uploads.sharers}
        try:
            masks = []
            for owner, shares in right_shares.items():
                secret = self._recover_secret(owner, shares)
                if owner in uploads.uploaders:
                    masks.append(self._derive_self_mask(owner, secret))
                else:
                    masks.extend(self._derive_pair_masks(owner, secret))
            self.context.primitives.add_masks(uploads.total, masks, secure_round.codec.words)
            included = [secure_round.names[client_index] for client_index in uploads.uploaders]
            return secure_round.codec.decode(uploads.total, included)
        except ProtocolViolation as error:
            raise RoundAborted(self.phase, len(replied), secure_round.plan.threshold, str(error)) from None

    def _select_right_shares(self, owner: int) -> dict[int, bytes]:
        """Return the shares that match `owner`'s digests, by holder, and record the others in `wrong_shares`."""
        context = self.context
        holder_set, digests = context.share_digests[owner]
        holders = context.get_neighbours_in(holder_set, owner)
        if owner in self._uploads.uploaders:
            holders.append(owner)
        expected = dict(
            zip(holders, split_fixed_size(digests, SHARE_DIGEST_BYTES, len(holders), "digests"), strict=True)
        )
        shares = self._shares.get_shares(owner)
        for holder, digest in zip(list(shares), context.round.compute_share_digests(shares.values()), strict=True):
            if digest != expected[holder]:
                context.wrong_shares.append(WrongShare(context.round.names[holder], context.round.names[owner]))
                del shares[holder]
        return shares

    def _recover_secret(self, owner: int, shares: dict[int, bytes]) -> bytes:
        threshold = self.context.round.plan.threshold
        if len(shares) < threshold:
            name = self.context.round.names[owner]
            if wrong_holders := [share.holder for share in self.context.wrong_shares if share.owner == name]:
                cause = (
                    f"too few right shares of a secret of {name!r}, and wrong ones from {format_names(wrong_holders)}"
                )
                raise RoundAborted(self.phase, len(shares), threshold, cause)
            raise RoundAborted(self.phase, len(shares), threshold)
        holders = list(shares)[:threshold]
        return self.context.primitives.combine(
            [holder + 1 for holder in holders], [shares[holder] for holder in holders]
        )

    def _derive_self_mask(self, client_index: int, seed: bytes) -> Mask:
        secure_round = self.context.round
        if secure_round.compute_commitment(self._view, client_index, seed) != self._uploads.commitments[client_index]:
            raise ProtocolViolation(
                f"{secure_round.names[client_index]!r} shared another self seed than it committed to"
            )
        info = secure_round.build_self_mask_info(self._view, client_index)
        return Mask(self.context.primitives.derive(seed, info), added=False)

    def _derive_pair_masks(self, dropped_index: int, secret: bytes) -> list[Mask]:
        """Return the masks that the dropped client would have added, which cancel those of its partners."""
        primitives = self.context.primitives
        secure_round = self.context.round
        keys = self.context.keys
        if primitives.public_key(secret) != keys[dropped_index][KEY_BYTES:]:
            raise ProtocolViolation(f"{secure_round.names[dropped_index]!r} shared another mask key than it advertised")
        all_partners = secure_round.graph.get_partners(dropped_index, self._uploads.sharers, self._view)
        partners = [(partner, keys[partner]) for partner in self._uploads.uploaders.intersect(all_partners)]
        owner = (dropped_index, keys[dropped_index])
        return derive_pair_masks(secure_round, primitives, self._view, owner, secret, partners)


Collecting = CollectingKeys | CollectingShares | CollectingUploads | CollectingConfirmations | CollectingUnmaskings
