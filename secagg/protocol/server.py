"""The server's state machine for one round: bytes in, bytes out. The caller enforces timeouts."""

from collections.abc import Iterable
from typing import Any, cast

from secagg import wire
from secagg.crypto.primitives import SEALED_SHARE_BYTES, Primitives, sha256
from secagg.encoding.base import Aggregate, Encoding, validate_context
from secagg.errors import InputError, OutOfTurn, ProtocolViolation, RoundAborted
from secagg.lock import Lock
from secagg.planning.plans import ThreatModel
from secagg.protocol import messages
from secagg.protocol.identity import Roster
from secagg.protocol.index_set import IndexSet
from secagg.protocol.journal import MAX_ROUND_NUMBER
from secagg.protocol.messages import SHARE_DIGEST_BYTES, Buffer, InRound, Phase
from secagg.protocol.rounds import Round
from secagg.protocol.server_states import Collecting, CollectingKeys, ServerContext, WrongShare
from secagg.protocol.session import SIGNED_KEY_BYTES, Session, validate_session
from secagg.protocol.session_server import CollectingSessionKeys, CollectingSessionUploads, create_first_state
from secagg.validation import validate_int, validate_type

_OVERHEAD_BYTES = 256  # more than the fixed fields of any reply, or of a session request

_ActiveState = Collecting | CollectingSessionKeys | CollectingSessionUploads


class Server:
    """The server's state machine for one round. It is thread-safe.

    In each phase, send `request(name)` to every client in `waiting`, `receive` the replies, then call `advance`.
    With a `session`, the first phase may be `Phase.UPLOAD`, or involve only part of the cohort, `round.names`.

    Args:
        roster: All clients' public keys.
        encoding: The encoding of the inputs.
        round_number: Must be higher than any that these clients have seen with this roster.
        cohort: The names of the participating clients; by default, the entire roster.
        threat: The threat model; by default, `ThreatModel()`.
        context: All data that the clients are given to compute their inputs from, such as the model. Only its digest
            is announced; the caller sends the data.
        primitives: The cryptography; by default, `Primitives()`.
        session: Keeps the clients' public keys between rounds with `ThreatModel(dropouts=0)`.

    Raises:
        InputError: An argument is invalid, or the layout is too large to announce.
        PlanError: No plan satisfies `threat` for this cohort and encoding.
    """

    def __init__(
        self,
        roster: Roster,
        encoding: Encoding,
        round_number: int,
        *,
        cohort: Iterable[str] | None = None,
        threat: ThreatModel | None = None,
        context: bytes = b"",
        primitives: Primitives | None = None,
        session: Session | None = None,
    ) -> None:
        validate_type(roster, "roster", Roster, "a secagg.Roster")
        validate_type(encoding, "encoding", Encoding, "an encoding, such as secagg.FixedPoint(layout)")
        validate_session(session)
        indices = range(len(roster)) if cohort is None else [roster.index(name) for name in cohort]
        cohort_indices = IndexSet.of(indices, len(roster))
        if len(cohort_indices) != len(indices):
            raise InputError("the cohort names a client twice")
        number = validate_int(round_number, "round_number", 1, MAX_ROUND_NUMBER)
        validate_context(context)
        self.round = Round(roster, number, cohort_indices, threat, encoding, sha256(context))
        plan = self.round.plan
        key_bytes = plan.pair_masks * SIGNED_KEY_BYTES + len(cohort_indices.bitmap) if plan.is_one_message else 0
        if len(self.round.message) + key_bytes + _OVERHEAD_BYTES > wire.MAX_RECORD_BYTES:
            raise InputError(f"the announcement exceeds the limit of {wire.MAX_RECORD_BYTES} bytes: use fewer tensors")
        self._lock = Lock()  # NumPy releases the GIL, so two concurrent additions would lose values
        self._context = ServerContext(self.round, primitives or Primitives())
        self._session = session or Session()
        self._missing: set[int] = set()
        self._state: _ActiveState | Aggregate | None
        self._enter_state(
            create_first_state(self._context, self._session) if plan.is_one_message else CollectingKeys(self._context)
        )

    @property
    def phase(self) -> Phase:
        """The current phase."""
        if self._state is None:
            return Phase.FAILED
        return Phase.DONE if isinstance(self._state, Aggregate) else self._state.phase

    @property
    def waiting(self) -> list[str]:
        """The names of the clients that have yet to reply in this phase."""
        return self._list_names(self._waiting)

    @property
    def wrong_shares(self) -> list[WrongShare]:
        """The holder and owner of each wrong share, once the round is over. Report them: one of each pair is faulty."""
        return list(self._context.wrong_shares)

    @property
    def reply_limit(self) -> int:
        """The maximum bytes of a valid reply in this phase, so a transport can reject longer ones unread."""
        vector_bytes = self.round.vector_bytes if self.phase is Phase.UPLOAD else 0
        return _OVERHEAD_BYTES + self.round.plan.neighbours * (SEALED_SHARE_BYTES + SHARE_DIGEST_BYTES) + vector_bytes

    def request(self, name: str) -> bytes:
        """Build this phase's request for one client. Repeated calls return the same bytes.

        Args:
            name: A client in `waiting`.

        Returns:
            The request, for `Client.receive`.

        Raises:
            OutOfTurn: `name` is not in `waiting`.
        """
        with self._lock:
            state, client_index = self._get_pending_client(name)
            return state.build_request(client_index)

    def receive(self, name: str, message: Buffer) -> None:
        """Process one client's complete reply.

        Args:
            name: The sender, which the transport must have authenticated.
            message: The reply, as returned by `Client.receive`. Not retained.

        Raises:
            OutOfTurn: `name` is not in `waiting`, or `message` belongs to another phase or round. The state is
                unchanged.
            ProtocolViolation: `message` is invalid. The client has dropped out, and the round continues.
        """
        with self._lock:
            state, client_index = self._get_pending_client(name)
            try:
                reply, vector = messages.decode(message)
                if type(reply) not in state.reply_types:
                    raise OutOfTurn(f"got {type(reply).__name__} from {name!r} in phase {state.phase}")
                if cast(InRound, reply).round_id != self.round.id:
                    raise OutOfTurn(f"the reply from {name!r} belongs to another round")
                state.accept(client_index, cast(Any, reply), vector)
            except OutOfTurn:
                raise
            except ProtocolViolation as error:
                self._waiting.remove(client_index)
                raise type(error)(f"{name!r} is dropped in phase {state.phase}: {error}") from None
            self._waiting.remove(client_index)
            self._replied.add(client_index)

    def advance(self) -> Aggregate | None:
        """End the phase. Every client still in `waiting` drops out.

        Returns:
            The aggregate after the last phase, and None before.

        Raises:
            RoundAborted: Too few clients replied, or unmasking failed. This is final: a retry is a new round, with a
                higher number and freshly computed inputs. If `is_released`, see `RoundAborted` for the retry's cohort.
            OutOfTurn: The round is already over.
        """
        with self._lock:
            state = self._get_active_state()
            next_state = None
            self._missing |= set(state.recipients) - self._replied
            try:
                next_state = state.close(self._replied)
            except RoundAborted as error:
                raise self._abort_round(error) from None
            finally:
                self._enter_state(next_state)
        return next_state if isinstance(next_state, Aggregate) else None

    def _abort_round(self, error: RoundAborted) -> RoundAborted:
        """Discard the session keys that failed, and return `error` with the names of their clients."""
        missing = tuple(self._list_names(self._missing))
        keyless = tuple(self._list_names(self._context.keyless))
        for name in missing + keyless:  # a retry then finds an absent client before any other uploads
            self._session.forget(name)
        is_released = self.round.plan.is_one_message and self.phase is Phase.UPLOAD
        return RoundAborted(error.phase, error.answered, error.needed, error.cause, missing, keyless, is_released)

    def _list_names(self, client_indices: set[int]) -> list[str]:
        return [self.round.names[client_index] for client_index in sorted(client_indices)]

    def _enter_state(self, state: _ActiveState | Aggregate | None) -> None:
        self._state = state
        self._waiting = set(state.recipients) if isinstance(state, _ActiveState) else set()
        self._replied: set[int] = set()

    def _get_active_state(self) -> _ActiveState:
        if not isinstance(self._state, _ActiveState):
            raise OutOfTurn(f"the round is over ({self.phase})")
        return self._state

    def _get_pending_client(self, name: str) -> tuple[_ActiveState, int]:
        state = self._get_active_state()
        client_index = self.round.client_indices.get(name)
        if client_index is None or client_index not in self._waiting:
            raise OutOfTurn(f"no reply is due from {name!r:.80} in phase {state.phase}")
        return state, client_index
