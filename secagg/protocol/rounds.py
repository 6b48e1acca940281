"""The facts that the server and each client derive from an announcement, and the statements that they sign."""

from collections.abc import Iterable
from functools import lru_cache

from secagg import wire
from secagg.crypto.masks import Mask
from secagg.crypto.primitives import KEY_BYTES, Primitives, encode_with_domain, sha256
from secagg.encoding.base import Encoding
from secagg.errors import InputError, ProtocolViolation
from secagg.planning.plans import MIN_HONEST, ThreatModel, plan
from secagg.planning.version1 import derive_version1_plan
from secagg.protocol import messages
from secagg.protocol.graph import Graph
from secagg.protocol.identity import Roster
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import PROTOCOL_VERSION, SHARE_DIGEST_BYTES, Announcement
from secagg.validation import validate_int

# A channel key seals exactly two shares, one under each nonce.
KEY_SHARE_NONCE = (2).to_bytes(12)
SEED_SHARE_NONCE = (3).to_bytes(12)


class PublicRound:
    """The facts of a round that do not depend on its encoding. Immutable, so state machines may share it.

    The constructor trusts `announcement`; use `derive_public_round` or `derive_round` for one from a peer.
    """

    def __init__(self, roster: Roster, announcement: Announcement) -> None:
        self.roster = roster
        self.announcement = announcement
        self.number = announcement.round_number
        self.plan = announcement.plan
        roster_indices = list(IndexSet(announcement.cohort, len(roster)))
        self.names = [roster.names[index] for index in roster_indices]
        self.public_keys = [roster.public_keys[index] for index in roster_indices]
        self.client_indices = {name: client_index for client_index, name in enumerate(self.names)}
        self.message = messages.encode(announcement)
        self.id = sha256(encode_with_domain("round", self.message))
        self.graph = Graph(self.plan, self.id)

    def parse_index_set(self, bitmap: bytes) -> IndexSet:
        """Parse `bitmap` as a subset of the cohort."""
        return IndexSet(bitmap, self.plan.clients)

    def build_keys_statement(self, client_index: int, keys: bytes) -> bytes:
        return encode_with_domain("keys", self.id, self.names[client_index], keys)

    def compute_view(self, sharers: IndexSet) -> bytes:
        """Return the digest that binds masks and seed shares to this announcement and to U2, `sharers`."""
        return sha256(encode_with_domain("view", self.id, sharers.bitmap))

    def build_survivors_statement(self, view: bytes, uploaders: IndexSet) -> bytes:
        return sha256(encode_with_domain("survivors", view, uploaders.bitmap))

    def compute_commitment(self, view: bytes, client_index: int, seed: bytes) -> bytes:
        return sha256(encode_with_domain("commitment", view, self.names[client_index], seed))

    def compute_share_digests(self, shares: Iterable[bytes]) -> list[bytes]:
        prefix = encode_with_domain("share", self.id)
        return [sha256(prefix + share)[:SHARE_DIGEST_BYTES] for share in shares]

    def compute_keys_digest(self, session_keys: dict[int, bytes]) -> bytes:
        """`session_keys` are the public keys of one client and its neighbours, by client index."""
        keys = b"".join([session_keys[client_index] for client_index in sorted(session_keys)])
        return sha256(encode_with_domain("session-keys", self.id, keys))

    def build_channel_info(self, sender: tuple[int, bytes], recipient: tuple[int, bytes]) -> bytes:
        """`sender` and `recipient` are each a client index and its advertised keys."""
        return encode_with_domain(
            "channel", self.id, self.names[sender[0]], sender[1], self.names[recipient[0]], recipient[1]
        )

    def build_pair_mask_info(self, view: bytes, first: tuple[int, bytes], second: tuple[int, bytes]) -> bytes:
        return encode_with_domain("pair-mask", view, *self._list_pair_fields(first, second))

    def build_session_mask_info(self, first: tuple[int, bytes], second: tuple[int, bytes]) -> bytes:
        return encode_with_domain("session-mask", self.id, *self._list_pair_fields(first, second))

    def build_self_mask_info(self, view: bytes, client_index: int) -> bytes:
        return encode_with_domain("self-mask", view, self.names[client_index])

    def _list_pair_fields(self, first: tuple[int, bytes], second: tuple[int, bytes]) -> list[str | bytes]:
        low, high = sorted((first, second))
        return [self.names[low[0]], low[1], self.names[high[0]], high[1]]


class Round(PublicRound):
    """A `PublicRound` with its encoding and codec, as the server and each client hold it."""

    def __init__(
        self,
        roster: Roster,
        number: int,
        cohort: IndexSet,
        threat: ThreatModel | None,
        encoding: Encoding,
        context_digest: bytes,
    ) -> None:
        round_plan = plan(len(cohort), threat, len(roster))
        self.encoding = encoding
        self.codec = encoding.codec(round_plan)
        announcement = Announcement(
            PROTOCOL_VERSION,
            roster.digest,
            number,
            cohort.bitmap,
            round_plan,
            encoding.kind,
            wire.pack(encoding),
            self.codec.bits,
            self.codec.length,
            context_digest,
        )
        super().__init__(roster, announcement)

    @property
    def lane_dtype(self) -> str:
        return f"<u{self.codec.bits // 8}"

    @property
    def vector_bytes(self) -> int:
        return self.codec.length * self.codec.bits // 8


def derive_pair_masks(
    public_round: PublicRound,
    primitives: Primitives,
    view: bytes,
    owner: tuple[int, bytes],
    mask_secret: bytes,
    partners: list[tuple[int, bytes]],
) -> list[Mask]:
    """Return the masks that `owner` applies for `partners`. Each is a client index and its advertised keys."""
    shared_secrets = primitives.agree(mask_secret, [keys[KEY_BYTES:] for _, keys in partners])
    return [
        Mask(primitives.derive(secret, public_round.build_pair_mask_info(view, owner, partner)), added=owner < partner)
        for partner, secret in zip(partners, shared_secrets, strict=True)
    ]


def derive_public_round(message: bytes, roster: Roster) -> PublicRound:
    """Derive a round from the encoded announcement `message` without decoding its encoding, which may be of any kind.

    It also accepts protocol version 1, so that audit logs of that version can be verified.

    Raises:
        ProtocolViolation: `message` is not an announcement for `roster`, or its plan does not follow from its threat
            model.
    """
    announcement, _ = messages.decode(message)
    if not isinstance(announcement, Announcement) or announcement.roster_digest != roster.digest:
        raise ProtocolViolation("the message is not an announcement for this roster")
    cohort = IndexSet(announcement.cohort, len(roster))
    announced = announcement.plan
    try:
        if announcement.version == 1:
            expected_plan = derive_version1_plan(len(cohort), announced.colluders, announced.dropouts, announced.server)
        elif announcement.version == PROTOCOL_VERSION:
            expected_plan = plan(len(cohort), _get_threat_model(announcement), len(roster))
        else:
            raise ProtocolViolation(f"the announcement has the unknown protocol version {announcement.version}")
    except InputError as error:
        raise ProtocolViolation(f"the announcement is impossible: {error}") from None
    if announced != expected_plan:
        raise ProtocolViolation("the announced plan does not follow from its threat model")
    return PublicRound(roster, announcement)


@lru_cache(maxsize=4)  # clients in one process, as in a simulation, share the result
def derive_round(announcement: Announcement, roster: Roster, encoding_type: type[Encoding]) -> Round:
    """Derive a round from the server's parameters, and verify that the rest of `announcement` agrees with it.

    Raises:
        ProtocolViolation: The parameters are invalid, or the announced sizes differ from the derived ones.
    """
    try:
        secure_round = Round(
            roster,
            validate_int(announcement.round_number, "round_number"),
            IndexSet(announcement.cohort, len(roster)),
            _get_threat_model(announcement),
            _unpack_encoding(encoding_type, announcement.encoding),
            announcement.context_digest,
        )
    except InputError as error:
        raise ProtocolViolation(f"the announcement is impossible: {error}") from None
    if secure_round.announcement != announcement:
        raise ProtocolViolation(f"the announced sizes are not those of {secure_round.plan} with this encoding")
    return secure_round


@lru_cache(maxsize=4)  # a model's layout recurs in every round
def _unpack_encoding(encoding_type: type[Encoding], data: bytes) -> Encoding:
    return wire.unpack(encoding_type, data)


def _get_threat_model(announcement: Announcement) -> ThreatModel:
    announced = announcement.plan
    is_default_lowered = announced.dropouts == 0 and announced.honest == MIN_HONEST and not announced.is_one_message
    return ThreatModel(announced.colluders, None if is_default_lowered else announced.dropouts, announced.server)
