"""The client's state machine for one round: bytes in, bytes out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any, Self, cast, get_args

from secagg import wire
from secagg.crypto.primitives import Primitives, sha256
from secagg.encoding.base import Update
from secagg.errors import InputError, MalformedMessage, OutOfTurn, ProtocolViolation, StorageError
from secagg.protocol import messages
from secagg.protocol.client_states import Awaiting, AwaitingAnnouncement, ClientContext, Done, Failed
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.journal import Journal
from secagg.protocol.messages import Announcement, Buffer, InRound, Message, Phase, SessionRequest
from secagg.protocol.policy import Policy
from secagg.protocol.rounds import Round, derive_public_round, derive_round
from secagg.protocol.session import MAX_KEY_AGE, Session, validate_session
from secagg.protocol.session_client import (
    AwaitingSessionRequest,
    KeyStep,
    MissingKeys,
    UploadStep,
    draw_key,
    resolve_keys,
)
from secagg.protocol.snapshots import append_checksum, strip_checksum
from secagg.protocol.store import Store, validate_store
from secagg.validation import validate_type

type OnReply = Callable[[Client, Phase, Buffer, bytes], object]  # receives the phase, its request and the reply

SAVED_FORMAT_VERSION = 2
_SAVED_DESCRIPTION = "the saved client"
_State = Awaiting | AwaitingSessionRequest | MissingKeys | Done | Failed
_PendingState = Awaiting | AwaitingSessionRequest | MissingKeys
_Step = Awaiting | KeyStep | UploadStep | MissingKeys
_STATE_TYPES: dict[str, type[_State]] = {state.__name__: state for state in get_args(_State)}


@dataclass(frozen=True, repr=False)
class _SavedClient:
    version: int
    name: str
    announcement: bytes
    state_type: str
    state: bytes
    round_session: bytes  # the key of a one-message round, if the host keeps no session


@dataclass(frozen=True, repr=False)
class _Version1State:
    """A client as saved under protocol version 1. Its round cannot continue, so `state` stays encoded."""

    version: int
    name: str
    announcement: bytes
    phase_name: str
    state: bytes

    @property
    def phase(self) -> Phase:
        return Phase(self.phase_name)


class Client:
    """The client's state machine for one round. Pass each request to `receive`, and send back its result.

    Args:
        identity: This client's name and signing key.
        roster: All clients' public keys, obtained out of band.
        store: Holds the journal that prevents replays. It must outlive the round, and be durable if `identity` is.
        policy: The rounds to accept; by default, `Policy()`.
        primitives: The cryptography; by default, `Primitives()`.
        on_reply: Called with this client, the phase, the request and the reply, before `receive` returns the reply.
        session: Keeps this client's keys between rounds with `ThreatModel(dropouts=0)`, so that they take one message.
            The first request may then be the upload request: call `prepare` before reading `phase` or `round`.

    Raises:
        InputError: An argument has the wrong type, `identity` is not on `roster`, `roster` has another key for it, or
            `session` is another client's.
    """

    def __init__(
        self,
        identity: Identity,
        roster: Roster,
        store: Store,
        policy: Policy | None = None,
        *,
        primitives: Primitives | None = None,
        on_reply: OnReply | None = None,
        session: Session | None = None,
    ) -> None:
        validate_type(identity, "identity", Identity, "a secagg.Identity")
        validate_type(roster, "roster", Roster, "a secagg.Roster")
        validate_store(store)
        validate_type(policy, "policy", (Policy, NoneType), "a secagg.Policy")
        validate_session(session)
        if roster.public_key(identity.name) != identity.public_key:
            raise InputError(f"the roster has another key for {identity.name!r}")
        self.identity = identity
        self.roster = roster
        self.store = store
        self.policy = policy or Policy()
        self._on_reply = on_reply
        self._primitives = primitives or Primitives()
        self._journal = Journal(store, roster, identity.name)
        self.session = session
        self._session = session or Session(clock=float)  # a key that serves one round needs no clock
        self._session.keyring.bind(identity.name)
        self._state: _State | _Version1State = AwaitingAnnouncement()
        self._context: ClientContext | None = None

    @property
    def phase(self) -> Phase:
        """The phase whose request is expected next. At `Phase.UPLOAD`, `receive` needs the update."""
        return self._state.phase

    @property
    def round(self) -> Round | None:
        """The round that this client has accepted, or None before the announcement."""
        return self._context.round if self._context else None

    def prepare(self, message: Buffer) -> None:
        """Validate a request that may be the first of a one-message round, and set `round` and `phase` for it.

        It needs no update, and records and charges nothing. Afterwards `phase` is `Phase.UPLOAD` if `receive` needs
        the update, and `Phase.ADVERTISE` if `receive` will report a missing key. Any other request is ignored.

        Args:
            message: The request, which must then be passed to `receive`.

        Raises:
            OutOfTurn: `message` belongs to another phase or round. The state is unchanged.
            ProtocolViolation: `message` is invalid or violates `policy`. `phase` becomes `Phase.FAILED`.
            BudgetExhausted: The round would exceed the policy's privacy budget.
            StorageError: The store cannot be read, or is not the one that a restored session was used with.
        """
        if not _is_session_request(message):
            return
        state = self._begin_transition()
        try:
            self._context, step = self._resolve_step(state, messages.decode(message)[0])
        except OutOfTurn:
            self._state = state
            raise
        self._state = step if isinstance(step, MissingKeys) else AwaitingSessionRequest()

    def receive(self, message: Buffer, update: Update | None = None) -> bytes:
        """Process one server request and return the encoded reply.

        Postcondition: the journal has recorded the phase, and an upload has been charged to `policy`, before the reply
        is returned (specs/protocol.md §8). Any error but `OutOfTurn` and `InputError` ends this client's round.

        Args:
            message: The request, as returned by `Server.request`.
            update: This client's input. Required when `phase` is `Phase.UPLOAD`, and ignored otherwise. Not retained.

        Returns:
            The reply, for `Server.receive`.

        Raises:
            OutOfTurn: `message` belongs to another phase or round. The state is unchanged.
            InputError: `update` is missing or does not fit the round. The state is unchanged.
            ProtocolViolation: `message` is invalid or violates `policy`. `phase` becomes `Phase.FAILED`.
            BudgetExhausted: The round would exceed the policy's privacy budget.
            StorageError: The store cannot be read or written.
        """
        state = self._begin_transition()
        try:
            request = messages.decode(message)[0]
            context, step = self._resolve_step(state, request)
            next_state, reply = step.handle_request(context, cast(Any, request), update)
        except OutOfTurn, InputError:
            self._state = state
            raise
        self._journal.record(context.round.number, request.phase, context.round.plan.is_one_message)
        if isinstance(step, KeyStep):
            self._session.keyring.keys = (step.own_key, {})
        elif isinstance(step, UploadStep):
            self._session.keyring.record_upload(context.round)
        if step.phase is Phase.UPLOAD:
            self.policy.charge(context.round)
        self._context = context
        self._state = next_state
        if self._on_reply:
            self._on_reply(self, step.phase, message, reply)
        return reply

    def validate_upload(self, message: Buffer, context: bytes) -> None:
        """Raise what `receive` would raise for an upload request and an update computed from `context`.

        It needs no update, so a private client can reject the request before it reads any data.

        Args:
            message: The upload request.
            context: The context that the server sent.

        Raises:
            ProtocolViolation: `message` is invalid, `context` is not the announced one, or the session lacks a key
                that `message` needs. The data would then be read for a reply that is not charged.
        """
        self.prepare(message)
        if isinstance(self._state, MissingKeys):
            raise ProtocolViolation("the upload request needs a session key that this client lacks")
        if self.round and sha256(context) != self.round.announcement.context_digest:
            raise ProtocolViolation("the site was sent another context than the one announced")
        if not _is_session_request(message):
            with suppress(InputError):  # the missing update, which is checked last and changes nothing
                self.receive(message)

    def save(self) -> bytes:
        """Serialize the state between two messages.

        Returns:
            The state, for `restore`. It contains the round's secrets, so protect it like the identity's key. It
            does not contain `session`, which has its own `save`.
        """
        state = self._state
        if isinstance(state, _Version1State):
            return append_checksum(wire.pack(state))
        has_round_session = self.session is None and isinstance(state, AwaitingSessionRequest)
        saved = _SavedClient(
            SAVED_FORMAT_VERSION,
            self.identity.name,
            self.round.message if self.round else b"",
            type(state).__name__,
            wire.pack(state),
            self._session.save() if has_round_session else b"",
        )
        return append_checksum(wire.pack(saved))

    def restore(self, saved: bytes) -> Self:
        """Load a saved state. The store makes a stale copy reject any phase that was already answered.

        A state saved during a round of protocol version 1 restores its `phase` and the public facts of its `round`,
        without `encoding`. That round cannot continue: `receive` raises `ProtocolViolation`.

        Args:
            saved: The result of `save`, from a client with the same identity.

        Returns:
            This client.

        Raises:
            StorageError: `saved` is damaged, has another format or belongs to another client.
        """
        record = strip_checksum(saved, _SAVED_DESCRIPTION)
        try:
            if record[1:2] == b"\x01":  # the first field is the format version
                self._restore_version1(wire.unpack_stored(_Version1State, record, 1, _SAVED_DESCRIPTION))
            else:
                self._restore_state(wire.unpack_stored(_SavedClient, record, SAVED_FORMAT_VERSION, _SAVED_DESCRIPTION))
        except ProtocolViolation as error:
            raise StorageError(f"{_SAVED_DESCRIPTION} cannot be restored: {error}") from None
        return self

    def _begin_transition(self) -> _PendingState:
        """Return the state, and replace it with `Failed`, so that any unexpected error is final."""
        state = self._state
        if state.phase in (Phase.DONE, Phase.FAILED):
            raise OutOfTurn(f"this client's round is over ({state.phase})")
        self._state = Failed()
        if isinstance(state, _Version1State):
            raise ProtocolViolation(
                "this client was saved during a round of protocol version 1, which is no longer supported: "
                "create a new client for the next round"
            )
        return cast(_PendingState, state)

    def _resolve_step(self, state: _PendingState, request: Message) -> tuple[ClientContext, _Step]:
        """Check that `request` is due in `state`, and return its round's context and the step that answers it."""
        if isinstance(request, SessionRequest) and isinstance(
            state, (AwaitingAnnouncement, AwaitingSessionRequest, MissingKeys)
        ):
            return self._resolve_session_step(request)
        if isinstance(state, (AwaitingSessionRequest, MissingKeys)) or type(request) is not state.request_type:
            raise OutOfTurn(f"got {type(request).__name__} while waiting for the {state.phase} request")
        if self._context:
            if cast(InRound, request).round_id != self._context.round.id:
                raise OutOfTurn("the request belongs to another round")
            return self._context, state
        context = self._create_context(self.policy.admit(cast(Announcement, request), self.roster))
        self._validate_session_journal()  # also in a recovery round, which would advance a new journal past the check
        if context.round.plan.is_one_message:
            return context, draw_key(context, self._session, MAX_KEY_AGE if self.session else 1)
        return context, state

    def _resolve_session_step(self, request: SessionRequest) -> tuple[ClientContext, UploadStep | MissingKeys]:
        if self._context and request.announcement != self._context.round.message:
            raise OutOfTurn("the request belongs to another round")
        context = self._context or self._create_context(
            self.policy.admit(messages.decode_announcement(request.announcement), self.roster)
        )
        if not context.round.plan.is_one_message:
            raise ProtocolViolation("the request is for a one-message round, but the announced plan is not")
        self._validate_session_journal()
        self._journal.validate_session_upload(context.round.number)
        self._session.keyring.validate_upload(context.round)
        return context, resolve_keys(context, self._session, request)

    def _validate_session_journal(self) -> None:
        keyring = self._session.keyring
        keyring.bind(self.identity.name)  # `Session.restore` may have replaced it
        if keyring.is_restored:
            keyring.validate_journal(self.roster.digest, self._journal.get_last_round())

    def _create_context(self, secure_round: Round) -> ClientContext:
        if self.identity.name not in secure_round.client_indices:
            raise ProtocolViolation("this client is not in the announced cohort")
        return ClientContext(
            secure_round, secure_round.client_indices[self.identity.name], self.identity, self._primitives
        )

    def _restore_state(self, saved: _SavedClient) -> None:
        if saved.name != self.identity.name or saved.state_type not in _STATE_TYPES:
            raise MalformedMessage("it belongs to another client")
        state = wire.unpack(_STATE_TYPES[saved.state_type], saved.state)
        context = None
        if saved.announcement:
            announcement = messages.decode_announcement(saved.announcement)
            # Not `policy.admit`: a budget that this round exhausted must not stop it from finishing.
            encoding_type = self.policy.get_encoding_type(announcement)
            context = self._create_context(derive_round(announcement, self.roster, encoding_type))
        elif not isinstance(state, AwaitingAnnouncement | Failed):
            raise MalformedMessage("it has no announcement")
        if saved.round_session:
            self._session = Session(clock=float).restore(saved.round_session)
        self._context = context
        self._state = state

    def _restore_version1(self, saved: _Version1State) -> None:
        if saved.name != self.identity.name or saved.phase_name not in Phase:
            raise MalformedMessage("it belongs to another client")
        public_round = derive_public_round(saved.announcement, self.roster) if saved.announcement else None
        self._context = self._create_context(cast(Round, public_round)) if public_round else None
        self._state = AwaitingAnnouncement() if saved.phase is Phase.ADVERTISE and not public_round else saved


def _is_session_request(message: Buffer) -> bool:
    return memoryview(message).cast("B")[:1] == messages.TAGS[SessionRequest]
