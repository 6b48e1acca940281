"""A real client on symbolic primitives, as a function from a saved state, a store and a request to a reply."""

import copy
from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple, cast

from secagg import Client, MemoryStore, OutOfTurn, Phase, SecAggError, Session
from secagg.protocol import messages
from secagg.protocol.rounds import Round
from secagg.protocol.session import SIGNED_KEY_BYTES, SignedKey
from specs.checker.invariants import Fact, ReleaseFact, UnmaskFact, UploadFact
from specs.checker.scenario import SearchScenario
from specs.checker.search import ChoiceFunction, Coverage
from specs.checker.symbolic import Origin, SymbolicPrimitives, Term, TermRegistry

StoreSnapshot = frozenset[tuple[str, bytes]]


class SavedState(NamedTuple):
    """The results of `Client.save` and of `Session.save`. `session` is empty if the host keeps none."""

    client: bytes
    session: bytes = b""


class EncodedRequest(NamedTuple):
    """A request as an object and as bytes, with the round that it belongs to."""

    secure_round: Round
    message: messages.Message
    data: bytes

    @classmethod
    def from_message(cls, secure_round: Round, message: messages.Message) -> EncodedRequest:
        return cls(secure_round, message, messages.encode(message))

    @classmethod
    def from_round(cls, secure_round: Round) -> EncodedRequest:
        return cls(secure_round, secure_round.announcement, secure_round.message)


class Step(NamedTuple):
    """One request that a client accepted, and its effects."""

    client_index: int
    state_before: SavedState
    request: EncodedRequest
    substitutions: dict[bytes, bytes]  # The valid value chosen for each placeholder in `request`.
    reply: bytes
    required_terms: frozenset[Term]  # What the server must have received to build `request`.
    revealed_facts: frozenset[Fact]
    state_after: SavedState
    store_after: StoreSnapshot

    @property
    def advertised_keys(self) -> bytes:
        """The public keys in `reply`. Only for a step of the advertise phase."""
        return cast(messages.Keys, messages.decode(self.reply)[0]).keys

    @property
    def session_key(self) -> SignedKey:
        """The key in `reply`. Only for a step of the advertise phase of a one-message round."""
        return SignedKey.parse(cast(messages.SessionKey, messages.decode(self.reply)[0]).signed_key)

    @property
    def upload_facts(self) -> list[UploadFact]:
        return [fact for fact in self.revealed_facts if isinstance(fact, UploadFact)]

    def __str__(self) -> str:
        secure_round, message, _ = self.request
        description = f"client {self.client_index} answers {message.phase} of round {secure_round.number}"
        description += f" ({secure_round.id.hex()[:4]})"
        for field_name in ("advertisers", "sharers", "uploaders", "signers", "owners"):
            if hasattr(message, field_name):
                description += f" {field_name}={list(secure_round.parse_index_set(getattr(message, field_name)))}"
        if isinstance(message, messages.SessionRequest):
            keys = map(SignedKey.parse, map(bytes, batched(message.signed_keys, SIGNED_KEY_BYTES, strict=True)))
            description += f" drawn={[key.drawn_round for key in keys]}"
            description += f" with {type(messages.decode(self.reply)[0]).__name__}"
        if self.substitutions:
            labels = [placeholder.rstrip(b".").decode().split(maxsplit=1)[1] for placeholder in self.substitutions]
            description += f"; valid: {', '.join(labels)}"
        return description


def collect_facts(steps: Iterable[Step]) -> frozenset[Fact]:
    return frozenset[Fact]().union(*[step.revealed_facts for step in steps])


class SymbolicClient:
    """Runs the client at `client_index` from any saved state and store."""

    def __init__(self, scenario: SearchScenario, registry: TermRegistry, client_index: int, coverage: Coverage) -> None:
        self.client_index = client_index
        self._scenario = scenario
        self._registry = registry
        self._coverage = coverage
        self._store = MemoryStore()
        self._primitives = SymbolicPrimitives(registry, scenario.identities[client_index])
        self._updates = {
            secure_round.id: scenario.create_update(client_index, secure_round)
            for secure_round in scenario.create_rounds()
        }
        self._client_cache: dict[bytes, Client] = {}
        self._is_one_message = scenario.create_server().round.plan.is_one_message
        self._session = Session(clock=float) if scenario.has_sessions else None
        self.is_session_restored = False  # If false, a session stands for one that has stayed in memory.
        self.initial_state = self._save_state(self._create_client())

    @property
    def store_snapshot(self) -> StoreSnapshot:
        """The store after the last request."""
        return frozenset(self._store.values.items())

    def process_request(
        self,
        saved_state: SavedState,
        store_snapshot: StoreSnapshot,
        request: EncodedRequest,
        choose_option: ChoiceFunction = lambda _: 0,
    ) -> Step:
        """Deliver `request` and propagate any error. By default, a placeholder takes a valid value if one exists."""
        client = self._restore_client(saved_state, store_snapshot)
        origin = Origin(self.client_index, request.secure_round.number, request.message.phase)
        self._primitives.begin_step(origin, choose_option)
        reply = client.receive(request.data, self._updates[request.secure_round.id])
        return Step(
            client_index=self.client_index,
            state_before=saved_state,
            request=request,
            substitutions=self._primitives.substitutions,
            reply=reply,
            required_terms=frozenset(self._primitives.required_terms),
            revealed_facts=frozenset(self._extract_facts(request, reply)),
            state_after=self._save_state(client),
            store_after=self.store_snapshot,
        )

    def is_ignored(self, saved_state: SavedState, store_snapshot: StoreSnapshot, data: bytes) -> bool:
        """Return whether `data` raises `OutOfTurn` and changes neither the client nor its store."""
        client = self._restore_client(saved_state, store_snapshot)
        try:
            client.receive(data)
        except OutOfTurn:
            return self._save_state(client) == saved_state and self.store_snapshot == store_snapshot
        except SecAggError:
            return False
        return False

    def list_next_states(self, step: Step) -> list[SavedState]:
        """List the states that can reply after `step` of a one-message round: a new client, and an unfinished one."""
        new_client_state = step.state_after._replace(client=self.initial_state.client)
        return (
            [new_client_state, step.state_after]
            if step.request.message.phase is Phase.ADVERTISE
            else [new_client_state]
        )

    def save_session(self) -> bytes:
        """Return the session after the last request, with the peers sorted so that equal states have equal bytes."""
        if self._session and (keys := self._session.keyring.keys):
            self._session.keyring.keys = (keys[0], dict(sorted(keys[1].items())))
        return self._session.save() if self._session else b""

    def restore_session(self, saved_state: SavedState) -> Session:
        """Return the session of `saved_state`: the host's, or else the one inside the client."""
        if not saved_state.session:
            return self._create_client().restore(saved_state.client)._session
        session = Session(clock=float).restore(saved_state.session)
        session.keyring.is_restored = self.is_session_restored
        return session

    def _save_state(self, client: Client) -> SavedState:
        return SavedState(client.save(), self.save_session())

    def _restore_client(self, saved_state: SavedState, store_snapshot: StoreSnapshot) -> Client:
        self._store.values = dict(store_snapshot)
        self._coverage.calls += 1
        if self._is_one_message:  # A session is mutable, so copies of a client cannot share it.
            self._session = self.restore_session(saved_state) if saved_state.session else None
            return self._create_client().restore(saved_state.client)
        if saved_state.client not in self._client_cache:
            self._client_cache[saved_state.client] = self._create_client().restore(saved_state.client)
        return copy.copy(self._client_cache[saved_state.client])

    def _create_client(self) -> Client:
        return self._scenario.create_client(self.client_index, self._store, self._primitives, self._session)

    def _extract_facts(self, request: EncodedRequest, reply: bytes) -> list[Fact]:
        secure_round, message, _ = request
        observed_terms = self._registry.find_terms(reply)
        facts: list[Fact] = [*observed_terms]
        for share in observed_terms & self._registry.shares.keys():
            secret, _ = self._registry.shares[share]
            origin = self._registry.origins[secret]
            facts.append(ReleaseFact(self.client_index, secure_round.number, origin.owner_index, origin.phase))
        if reply[:1] in (messages.TAGS[messages.Upload], messages.TAGS[messages.SessionUpload]):
            view = (secure_round.id, getattr(message, "sharers", b""))
            mask_keys = self._primitives.mask_keys if reply.endswith(self._primitives.masked_vector) else ()
            facts.append(UploadFact(self.client_index, secure_round.number, view, mask_keys))
        if isinstance(message, messages.UnmaskRequest):
            facts.append(UnmaskFact(self.client_index, secure_round.number, message.uploaders))
        return facts
