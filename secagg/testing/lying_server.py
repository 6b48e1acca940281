"""A server that forges one request, and the builder of such requests."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from secagg.crypto.primitives import KEY_BYTES, SEALED_SHARE_BYTES, SIGNATURE_BYTES, Primitives
from secagg.encoding.base import Aggregate
from secagg.errors import PlanError
from secagg.protocol import messages
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import (
    Announcement,
    ConfirmRequest,
    Message,
    Phase,
    SessionRequest,
    ShareRequest,
    UnmaskRequest,
    UploadRequest,
)
from secagg.protocol.rounds import PublicRound, Round
from secagg.protocol.session import Session, SignedKey
from secagg.testing.scenario import Scenario, ScenarioServer
from secagg.wire import split_fixed_size

_PRIMITIVES = Primitives()
_SIGNED_KEYS_BYTES = 2 * KEY_BYTES + SIGNATURE_BYTES
FORGED_KEY = _PRIMITIVES.public_key(b"\x01" * KEY_BYTES)


@dataclass(frozen=True)
class Lie:
    """A forged request that every client must reject.

    Attributes:
        name: A short description of the defect.
        phase: The phase whose request is forged.
        forge_request: Builds the request, or returns None if the attack does not apply to the round.
        is_one_message: After the advertise phase, whether it applies to one-message rounds or to recovery rounds.
    """

    name: str
    phase: Phase
    forge_request: Callable[[RequestForger], Message | None] = field(repr=False)
    is_one_message: bool = field(default=False, repr=False)


class LyingServer(ScenarioServer):
    """A server that follows the protocol except for one forged request.

    It holds the identity of every client, so it can forge any signature.

    Args:
        scenario: The round to run.
        lie: The request to forge, such as an element of `LIES`. With None, the server is honest.
        victims: The names of the clients that receive the forged request.
        round_number: The number of the round.
        session: The server's session, which keeps the clients' keys between one-message rounds.
    """

    def __init__(
        self,
        scenario: Scenario,
        lie: Lie | None = None,
        victims: Collection[str] = (),
        round_number: int = 1,
        session: Session | None = None,
    ) -> None:
        super().__init__(scenario, round_number, session)
        self.lie = lie
        self.victims = victims
        self.recipients_by_phase: dict[Phase, set[int]] = {}

    def request(self, name: str) -> bytes:
        """Build the current phase's request to one client.

        Args:
            name: A client in `waiting`.

        Returns:
            The forged request if `name` is in `victims` and `lie` applies, otherwise the honest one.
        """
        forged_request = self.forge_request(self.lie, name) if self.lie and name in self.victims else None
        return forged_request or super().request(name)

    def forge_request(self, lie: Lie, name: str) -> bytes | None:
        """Build a forged request to one client.

        Args:
            lie: The request to forge.
            name: A client in `waiting`.

        Returns:
            The encoded request, or None if `lie` does not apply to the current phase or to this round.
        """
        is_same_kind = lie.phase is Phase.ADVERTISE or lie.is_one_message == self.round.plan.is_one_message
        forged_request = (
            lie.forge_request(self.create_forger(name)) if lie.phase is self.phase and is_same_kind else None
        )
        return messages.encode(forged_request) if forged_request else None

    def create_forger(self, name: str) -> RequestForger:
        """Create a builder of forged requests.

        Args:
            name: A client in `waiting`.

        Returns:
            A builder that modifies the current phase's honest request to `name`.
        """
        request, _ = messages.decode(super().request(name))
        return RequestForger(self, self.round, self.round.client_indices[name], request)

    def advance(self) -> Aggregate | None:
        """End the current phase, and record the client indices of the next in `recipients_by_phase`.

        Returns:
            The aggregate after the last phase, otherwise None.

        Raises:
            RoundAborted: The replies are not sufficient to continue.
        """
        aggregate = super().advance()
        self.recipients_by_phase[self.phase] = {self.round.client_indices[name] for name in self.waiting}
        return aggregate


@dataclass(frozen=True)
class RequestForger:
    """Builds variants of the honest `request` to the client at `victim_index`."""

    server: LyingServer
    secure_round: Round
    victim_index: int
    request: Any

    @property
    def survivor_indices(self) -> set[int]:
        """The advertisers, sharers or uploaders that `request` lists."""
        field_name = {Phase.SHARE: "advertisers", Phase.UPLOAD: "sharers"}.get(self.request.phase, "uploaders")
        return set(self.secure_round.parse_index_set(getattr(self.request, field_name)))

    @property
    def signer_indices(self) -> list[int]:
        """The signers of the certificate in `request`."""
        return list(self.secure_round.parse_index_set(self.request.signers))

    @property
    def session_keys(self) -> dict[int, SignedKey]:
        """The session keys of the victim's neighbours. Only for the upload phase of a one-message round."""
        neighbours = self.secure_round.graph.get_neighbours(self.victim_index)
        return {peer: self.get_session_key(peer) for peer in neighbours}

    def get_session_key(self, client_index: int) -> SignedKey:
        """Return the key that the server holds for the client at `client_index`."""
        return self.server.session.directory[self.secure_round.names[client_index]].signed_key

    def filter_neighbours(self, indices: Collection[int]) -> list[int]:
        """Return the victim's neighbours that are in `indices`."""
        return [peer for peer in self.secure_round.graph.get_neighbours(self.victim_index) if peer in indices]

    def remove_one_peer(self, indices: set[int]) -> set[int]:
        """Return `indices` without its highest element other than `victim_index`."""
        return indices - {max(indices - {self.victim_index})}

    def replace_fields(self, **fields: object) -> Message:
        """Return `request` with `fields` replaced."""
        request: Message = replace(self.request, **fields)
        return request

    def build_announcement(self, excluded_name: str | None = None, **threat_changes: Any) -> Announcement | None:
        """Build a self-consistent announcement with another cohort or threat model.

        Returns None if no plan exists for it, or if it equals the honest announcement.
        """
        honest_round = self.secure_round
        roster = honest_round.roster
        threat = replace(self.server.scenario.threat, colluders=honest_round.plan.colluders)
        threat = replace(threat, **threat_changes)
        cohort = IndexSet.of([roster.index(name) for name in honest_round.names if name != excluded_name], len(roster))
        try:
            forged_round = Round(
                roster,
                honest_round.number,
                cohort,
                threat,
                honest_round.encoding,
                honest_round.announcement.context_digest,
            )
        except PlanError:
            return None
        return None if forged_round.id == honest_round.id else forged_round.announcement

    def replace_keys(self, keys: bytes, should_sign: bool = True) -> Message | None:
        """Replace the last neighbour's public keys with `keys`. Returns None if the victim has no neighbour."""
        peers = self.filter_neighbours(self.survivor_indices)
        if not peers:
            return None
        signed_keys = self.request.signed_keys
        signature = signed_keys[-SIGNATURE_BYTES:]
        if should_sign:
            signature = self._sign_statement(peers[-1], self.secure_round.build_keys_statement(peers[-1], keys))
        return self.replace_fields(signed_keys=signed_keys[:-_SIGNED_KEYS_BYTES] + keys + signature)

    def build_session_request(
        self, keys: Mapping[int, SignedKey], owners: Collection[int], announcement: Announcement | None = None
    ) -> SessionRequest:
        """Build an upload request that sends the `keys` of `owners`. Its digest covers those of all neighbours."""
        public_round = PublicRound(self.secure_round.roster, announcement) if announcement else self.secure_round
        public_keys = {peer: keys[peer].public_key for peer in public_round.graph.get_neighbours(self.victim_index)}
        public_keys[self.victim_index] = self.get_session_key(self.victim_index).public_key
        signed_keys = b"".join(bytes(keys[owner]) for owner in sorted(owners))
        keys_digest = public_round.compute_keys_digest(public_keys)
        return SessionRequest(public_round.message, keys_digest, self._encode_bitmap(owners), signed_keys)

    def replace_session_key(self, should_sign: bool = True, **changes: Any) -> SessionRequest:
        """Send all the neighbours' session keys, with `changes` to the fields of the last."""
        keys = self.session_keys
        owner = max(keys)
        keys[owner] = replace(keys[owner], **changes)
        if should_sign:
            statement = keys[owner].build_statement(self.secure_round.roster.digest, self.secure_round.names[owner])
            keys[owner] = replace(keys[owner], signature=self._sign_statement(owner, statement))
        return self.build_session_request(keys, keys)

    def replace_survivors(self, survivors: set[int]) -> Message:
        """Build a request that lists `survivors`, with matching keys, shares and certificate."""
        round_id = self.secure_round.id
        bitmap = self._encode_bitmap(survivors)
        if isinstance(self.request, ShareRequest):
            signed_keys = self._select_items(self.request.signed_keys, _SIGNED_KEYS_BYTES, survivors)
            return ShareRequest(round_id, bitmap, signed_keys)
        if isinstance(self.request, ConfirmRequest):
            return ConfirmRequest(round_id, bitmap)
        sealed_shares = self._select_items(self.request.sealed, SEALED_SHARE_BYTES, survivors)
        if isinstance(self.request, UploadRequest):
            return UploadRequest(round_id, bitmap, sealed_shares)
        signer_bitmap, signatures = self._build_certificate(self.signer_indices, survivors)
        return UnmaskRequest(round_id, bitmap, signer_bitmap, signatures, sealed_shares)

    def replace_certificate(
        self, signers: Iterable[int], uploaders: set[int], sharers: set[int] | None = None
    ) -> Message | None:
        """Replace the certificate with one by `signers`. Returns None if the plan has no quorum."""
        if not self.secure_round.plan.quorum:
            return None
        signer_bitmap, signatures = self._build_certificate(sorted(signers), uploaders, sharers)
        return self.replace_fields(signers=signer_bitmap, signatures=signatures)

    def build_conflicting_request(self) -> Message:
        """Build a request that differs from `request`, and is valid if the round tolerates one more dropout."""
        if isinstance(self.request, Announcement):
            return replace(self.request, context_digest=bytes(32))
        if isinstance(self.request, SessionRequest):
            return self.replace_session_key(public_key=FORGED_KEY)
        return self.replace_survivors(self.remove_one_peer(self.survivor_indices))

    def _build_certificate(
        self, signers: list[int], uploaders: set[int], sharers: set[int] | None = None
    ) -> tuple[bytes, bytes]:
        """Return the bitmap of `signers` and their signatures. `sharers` defaults to the actual sharers."""
        client_count = self.secure_round.plan.clients
        sharers = sharers or self.server.recipients_by_phase[Phase.UPLOAD]
        view = self.secure_round.compute_view(IndexSet.of(sharers, client_count))
        statement = self.secure_round.build_survivors_statement(view, IndexSet.of(uploaders, client_count))
        return self._encode_bitmap(signers), b"".join(self._sign_statement(signer, statement) for signer in signers)

    def _select_items(self, data: bytes, item_size: int, survivors: set[int]) -> bytes:
        """Return the item in `data` of each neighbour in `survivors`, or zeros for a neighbour that sent none."""
        senders = self.filter_neighbours(self.survivor_indices)
        items = dict(zip(senders, split_fixed_size(data, item_size, len(senders), "items"), strict=True))
        return b"".join(items.get(peer, bytes(item_size)) for peer in self.filter_neighbours(survivors))

    def _encode_bitmap(self, indices: Iterable[int]) -> bytes:
        return IndexSet.of(indices, self.secure_round.plan.clients).bitmap

    def _sign_statement(self, client_index: int, statement: bytes) -> bytes:
        identity = self.server.scenario.identities[self.secure_round.names[client_index]]
        return _PRIMITIVES.sign(identity.secret, statement)
