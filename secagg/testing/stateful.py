"""A stateful test of a client, in rounds with reference clients and a server that forges and replays requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from secagg.errors import ProtocolViolation, RoundAborted, SecAggError
from secagg.planning.plans import CURIOUS, ThreatModel
from secagg.protocol import messages
from secagg.protocol.messages import MISSING_SHARE, PHASES, Phase
from secagg.protocol.session import Session
from secagg.protocol.store import MemoryStore
from secagg.testing.lying_server import Lie, LyingServer
from secagg.testing.scenario import ClientFactory, Counterexample, Scenario, generate_client_names
from secagg.testing.server_attacks import LIES, RING_LIES
from secagg.testing.strategies import SETTINGS, scenarios

ExceptionTypes = type[Exception] | tuple[type[Exception], ...]
_CLIENT_INDICES = st.integers(0, 4)
_PHASE_NAMES = st.sampled_from([str(phase) for phase in PHASES])
_RING_SCENARIO = Scenario(generate_client_names(43), ThreatModel(0, 20))  # Its dropouts can empty two windows.


class ClientMachine(RuleBasedStateMachine):
    """The Hypothesis state machine that `check_client` runs.

    `make_client` creates every second client of the cohort, and the others are `secagg.Client` instances. The
    server keeps its session between rounds. A client under test may keep one for each store, and the others keep none.
    A rule first advances to its phase, in the next round if necessary. Its `client_index` then selects one of the
    clients under test that have not replied, modulo their number. If there is none, the rule does nothing.
    A rule raises `Counterexample` when a client violates the protocol.

    Args:
        make_client: Creates a client for one round from an identity, a roster, a store and a policy.
        refusals: The exception types with which that client rejects a request.
    """

    def __init__(self, make_client: ClientFactory, refusals: ExceptionTypes = SecAggError) -> None:
        super().__init__()
        self.make_client = make_client
        self.refusals = refusals

    @initialize(scenario=scenarios())
    def start(self, scenario: Scenario) -> None:
        """Create the stores and start round 1.

        Args:
            scenario: The configuration of every round.
        """
        self.scenario = scenario
        self.tested_names = scenario.cohort[::2]
        self.stores = {name: MemoryStore() for name in scenario.cohort}
        self.announcements: list[bytes] = []
        self.server_session = Session()
        self._start_round()

    @rule()
    def finish_round(self) -> None:
        """Run the round to its end. It must return the correct sum unless the dropouts exceed the plan's limit."""
        round_number = self.server.round.number
        while self.server.round.number == round_number:
            self._finish_phase()

    @rule(client_index=_CLIENT_INDICES, phase=_PHASE_NAMES)
    def drop_out(self, client_index: int, phase: str) -> None:
        """Stop sending requests to a client for the rest of the round.

        Args:
            client_index: Selects the client.
            phase: The first phase in which the client does not reply.
        """
        if name := self._advance_and_select_client(client_index, phase):
            self.dropped_names.add(name)

    @rule(client_index=_CLIENT_INDICES, lie=st.sampled_from(LIES))
    def tell(self, client_index: int, lie: Lie) -> None:
        """Send a forged request, which the client must reject.

        Args:
            client_index: Selects the client.
            lie: The request to forge.
        """
        name = self._advance_and_select_client(client_index, lie.phase)
        if not name:
            return
        forged_request = self.server.forge_request(lie, name)
        if not forged_request:
            return
        reply = self._try_request(name, forged_request)
        may_lack_key = lie.is_one_message and name not in self.advertiser_names
        if _is_upload(reply) if may_lack_key else reply is not None:
            self._raise_counterexample(f"{name!r} accepted {lie.name}")
        self.dropped_names.add(name)

    @rule(client_index=_CLIENT_INDICES)
    def swap_model(self, client_index: int) -> None:
        """Supply an update whose context differs from the announced one. The client must not upload it.

        Args:
            client_index: Selects the client.
        """
        name = self._advance_and_select_client(client_index, Phase.UPLOAD)
        if not name:
            return
        if _is_upload(self._try_request(name, self.server.request(name), context=b"another model")):
            self._raise_counterexample(f"{name!r} uploaded an input from another context than the announced one")
        self.dropped_names.add(name)

    @rule(client_index=_CLIENT_INDICES, phase=st.sampled_from(["upload", "unmask"]))
    def garble_shares(self, client_index: int, phase: str) -> None:
        """Replace the encrypted shares in a request with zeros.

        The client must apply every mask, and report those shares as missing instead of releasing the other kind.

        Args:
            client_index: Selects the client.
            phase: "upload" for the mask key shares, or "unmask" for the seed shares.
        """
        name = self._advance_and_select_client(client_index, phase)
        if not name or self.scenario.plan.is_one_message:
            return
        forger = self.server.create_forger(name)
        request = forger.replace_fields(sealed=bytes(len(forger.request.sealed)))
        reply = self._deliver_request(name, messages.encode(request))
        corrupted_count = len(forger.filter_neighbours(forger.survivor_indices))
        if phase == Phase.UNMASK and reply.count(MISSING_SHARE) < corrupted_count:
            self._raise_counterexample(f"{name!r} did not report a share that fails to decrypt as missing")
        self.names_without_shares.add(name)

    @rule(client_index=_CLIENT_INDICES)
    def reuse_expired_keys(self, client_index: int) -> None:
        """Finish a one-message round, and request an upload in the next under its keys, some of which have expired.

        The client must not upload, although it has verified those keys before.

        Args:
            client_index: Selects the client.
        """
        self.finish_round()
        previous_entries = dict(self.server_session.directory)
        name = self._advance_and_select_client(client_index, Phase.UPLOAD)
        if not name or not self.scenario.plan.is_one_message:
            return
        forger = self.server.create_forger(name)
        keys = forger.session_keys
        for peer_index in keys:
            if entry := previous_entries.get(self.server.round.names[peer_index]):
                keys[peer_index] = entry.signed_key
        if all(key.is_current(self.server.round.number) for key in keys.values()):
            return
        if _is_upload(self._try_request(name, messages.encode(forger.build_session_request(keys, owners=())))):
            self._raise_counterexample(f"{name!r} uploaded under an expired session key")
        self.dropped_names.add(name)

    @rule(client_index=_CLIENT_INDICES, phase=_PHASE_NAMES, stale=st.booleans())
    def ask_twice(self, client_index: int, phase: str, stale: bool) -> None:
        """After a client replies, send it a conflicting request and then the original again, with another input.

        The client must reject both, except that it may repeat its reply to the original request.

        Args:
            client_index: Selects the client.
            phase: The phase of the requests.
            stale: Whether to send them to a copy restored from before the reply. Requires `save` and `restore`.
        """
        name = self._advance_and_select_client(client_index, phase)
        if not name or (stale and not hasattr(self.clients[name], "restore")):
            return
        saved_state = self.clients[name].save() if stale else None
        first_request = self.server.request(name)
        conflicting_request = messages.encode(self.server.create_forger(name).build_conflicting_request())
        first_reply = self._deliver_request(name, first_request)
        for second_request in (conflicting_request, first_request):
            stale_client = self._restore_client(name, saved_state) if saved_state else None
            second_reply = self._try_request(name, second_request, stale_client, values=self._get_other_values(name))
            if second_reply is not None and (second_request, second_reply) != (first_request, first_reply):
                subject = f"a stale copy of {name!r}" if stale else repr(name)
                self._raise_counterexample(f"{subject} sent a second reply")

    @rule(client_index=_CLIENT_INDICES, phase=_PHASE_NAMES)
    def restart(self, client_index: int, phase: str) -> None:
        """Replace a client with a new one restored from its saved state, if it has `save` and `restore`.

        Args:
            client_index: Selects the client.
            phase: The phase at whose start the client is replaced.
        """
        name = self._advance_and_select_client(client_index, phase)
        if name and hasattr(self.clients[name], "restore"):
            self.clients[name] = self._restore_client(name, self.clients[name].save())

    @rule(client_index=_CLIENT_INDICES)
    def replay_round(self, client_index: int) -> None:
        """Send every announcement so far to a new client with the same store, which must reject each.

        In a one-message round the client first uploads, and the new one also receives that upload request.

        Args:
            client_index: Selects the client whose identity and store are used.
        """
        is_one_message = self.scenario.plan.is_one_message
        name = self._advance_and_select_client(client_index, Phase.UPLOAD if is_one_message else Phase.SHARE)
        if not name:
            return
        requests = list(enumerate(self.announcements, 1))
        if is_one_message:
            requests.append((self.server.round.number, self.server.request(name)))
            self._deliver_request(name, self.server.request(name))
        for round_number, request in requests:
            if self._try_request(name, request, self._create_client(name)) is not None:
                self._raise_counterexample(f"{name!r} accepted a replay of round {round_number}")

    def _start_round(self) -> None:
        self.server = LyingServer(self.scenario, round_number=len(self.announcements) + 1, session=self.server_session)
        self.announcements.append(self.server.round.message)
        self.clients = {name: self._create_client(name) for name in self.scenario.cohort}
        self.dropped_names: set[str] = set()
        self.names_without_shares: set[str] = set()  # For unmasking, these count as dropouts.
        self.uploader_names: list[str] = []
        self.advertiser_names: set[str] = set()

    def _create_client(self, name: str) -> Any:
        make_client = self.make_client if name in self.tested_names else None
        return self.scenario.client(name, self.stores[name], make_client, self.server.round.number)

    def _get_other_values(self, name: str) -> Any:
        return next(update.values for other_name, update in self.scenario.updates.items() if other_name != name)

    def _restore_client(self, name: str, saved_state: bytes) -> Any:
        client = self._create_client(name)
        client.restore(saved_state)
        return client

    def _advance_and_select_client(self, client_index: int, phase: str) -> str | None:
        """Advance to `phase`, and return the name of a client under test whose reply is pending, if there is one."""
        phase_index = PHASES.index(Phase(phase))
        if phase_index < PHASES.index(self.server.phase):
            self.finish_round()
        round_number = self.server.round.number
        while PHASES.index(self.server.phase) < phase_index and self.server.round.number == round_number:
            self._finish_phase()
        names = [name for name in self._list_pending_clients() if name in self.tested_names]
        return names[client_index % len(names)] if names and self.server.phase == phase else None

    def _list_pending_clients(self) -> list[str]:
        return [
            name
            for name in self.server.waiting
            if name not in self.dropped_names and not self.scenario.silent(name, self.server.phase)
        ]

    def _finish_phase(self) -> None:
        for name in self._list_pending_clients():
            self._deliver_request(name, self.server.request(name))
        try:
            aggregate = self.server.advance()
        except RoundAborted as error:
            # A client may lose its session between rounds, but not the key that it has just advertised.
            restarted_names = set(error.keyless) - self.advertiser_names
            dropout_count = len(
                {*self.dropped_names, *self.names_without_shares, *self.scenario.dropouts, *restarted_names}
            )
            max_dropouts = self.scenario.plan.dropouts
            if dropout_count <= max_dropouts:
                raise Counterexample(
                    f"the round aborted with {dropout_count} dropouts, but the plan allows {max_dropouts}: {error}"
                ) from None
        else:
            if aggregate is None:
                return
            self.scenario.check(aggregate, self.uploader_names)
        for holder, owner in self.server.wrong_shares:
            if holder not in self.names_without_shares:
                raise Counterexample(f"the share that {holder!r} revealed differs from the digest that {owner!r} sent")
        self._start_round()

    def _deliver_request(self, name: str, request: bytes) -> bytes:
        """Send a request that the client must accept, pass its reply to the server, and return that reply."""
        try:
            reply: bytes = self.clients[name].receive(request, self.scenario.updates[name])
        except self.refusals as error:
            self._raise_counterexample(f"{name!r} rejected a valid request: {error}")
        try:
            self.server.receive(name, reply)
        except ProtocolViolation as error:
            self._raise_counterexample(f"the server rejected the reply from {name!r}: {error}")
        if self.server.phase is Phase.ADVERTISE:
            self.advertiser_names.add(name)
        elif self.server.phase is Phase.UPLOAD:
            self.uploader_names.append(name)
        return reply

    def _try_request(self, name: str, request: bytes, client: Any = None, **update_changes: Any) -> bytes | None:
        """Return the reply of `client`, which defaults to the current client `name`, or None if it rejects."""
        client = client or self.clients[name]
        update = replace(self.scenario.updates[name], **update_changes)
        try:
            return bytes(client.receive(request, update))
        except self.refusals:
            return None

    def _raise_counterexample(self, description: str) -> NoReturn:
        raise Counterexample(f"in phase {self.server.phase}, {description}")


def _is_upload(reply: bytes | None) -> bool:
    return reply is not None and reply[:1] != messages.TAGS[messages.KeyMissing]


def check_client(make_client: ClientFactory, *, refusals: ExceptionTypes = SecAggError, max_examples: int = 50) -> None:
    """Check that a client finishes honest rounds and rejects every request in `LIES`.

    Each rule of `ClientMachine` runs alone first, and then in generated sequences.

    Args:
        make_client: Called as `make_client(identity, roster, store, policy)` to create a client for one round.
            If the client has `save` and `restore`, they are tested too.
        refusals: The exception types with which the client rejects a request. Any other exception propagates.
        max_examples: The number of generated sequences.

    Raises:
        Counterexample: The client violated the protocol. The exception's notes list the shrunk sequence of rules.
    """
    for scenario, *steps in _iterate_single_rule_cases():
        machine = ClientMachine(make_client, refusals)
        try:
            machine.start(scenario)
            for rule_name, *arguments in steps:
                getattr(machine, rule_name)(*arguments)
            if scenario is not _RING_SCENARIO:
                machine.finish_round()
        except Exception as error:
            calls = [f"state.{rule_name}({', '.join(map(repr, arguments))})" for rule_name, *arguments in steps]
            error.add_note("\n".join([f"state.start({scenario})", *calls]))
            raise
    machine_settings = settings(SETTINGS, max_examples=max_examples, stateful_step_count=6)
    run_state_machine_as_test(cast(Any, lambda: ClientMachine(make_client, refusals)), settings=machine_settings)


def _iterate_single_rule_cases() -> Iterator[tuple[Any, ...]]:
    """Yield a scenario and its steps for each rule, in the smallest rounds to which it applies.

    A step is `(rule_name, *arguments)`. These cases make the detection of a missing check deterministic.
    """
    complete_scenario = Scenario(
        generate_client_names(6), ThreatModel(1, 2), weights={"site0": 3}, dropouts={"site5": "advertise"}
    )
    curious_scenario = Scenario(generate_client_names(4), ThreatModel(0, 1, CURIOUS))
    for scenario in (complete_scenario, curious_scenario):
        for step in _iterate_steps(PHASES, is_one_message=False):
            yield scenario, step
    # Connectivity 3 on five clients has every kind of edge. In the second round, a client may use its session.
    one_message_scenario = Scenario(generate_client_names(5), ThreatModel(2, 0))
    for step in _iterate_steps((Phase.ADVERTISE, Phase.UPLOAD), is_one_message=True):
        yield one_message_scenario, step
        yield one_message_scenario, ("finish_round",), step
    yield _RING_SCENARIO, ("finish_round",)
    for lie in RING_LIES:
        yield _RING_SCENARIO, ("tell", 0, lie)


def _iterate_steps(phases: Sequence[Phase], is_one_message: bool) -> Iterator[tuple[Any, ...]]:
    yield ("finish_round",)
    for lie in LIES:
        if lie.phase is Phase.ADVERTISE or lie.is_one_message == is_one_message:
            yield "tell", 1 if is_one_message else 0, lie
    yield "swap_model", 0
    yield "replay_round", 0
    if is_one_message:
        yield "reuse_expired_keys", 0
    else:
        yield "garble_shares", 0, "upload"
        yield "garble_shares", 0, "unmask"
    for phase in map(str, phases):
        yield "restart", 0, phase
        yield "ask_twice", 0, phase, False
        yield "ask_twice", 0, phase, True
