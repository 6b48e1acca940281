"""Replays a symbolic trace with the real primitives. Every reply must be byte-identical."""

from collections.abc import Sequence

from secagg import Client, MemoryStore, Primitives, SecAggError, Session
from specs.checker.scenario import SearchScenario, create_entropy
from specs.checker.search import Inconclusive
from specs.checker.symbolic import get_term
from specs.checker.symbolic_client import Step


def replay_trace(scenario: SearchScenario, trace: Sequence[Step]) -> None:
    """Raise `Inconclusive` unless real clients reproduce every reply of `trace`."""
    primitives = Primitives()
    transcript = b""
    stores = {step.client_index: MemoryStore() for step in trace}
    sessions = {step.client_index: Session(clock=float) for step in trace if scenario.has_sessions}
    clients: dict[int, Client] = {}
    for step in trace:
        client_index = step.client_index
        secure_round, message, _ = step.request
        client_steps = [other for other in trace if other.client_index == client_index]
        request = _substitute_placeholders(step, client_steps, transcript)
        is_initial_state = all(other.state_after != step.state_before for other in client_steps)
        if client_index not in clients or is_initial_state:
            # The search over session keys gives each request an empty journal.
            store = MemoryStore() if secure_round.plan.is_one_message else stores[client_index]
            clients[client_index] = scenario.create_client(client_index, store, primitives, sessions.get(client_index))
        primitives.entropy = create_entropy(client_index, secure_round.number, message.phase)
        try:
            reply = clients[client_index].receive(request, scenario.create_update(client_index, secure_round))
        except SecAggError as error:
            raise Inconclusive(f"the real primitives reject the request ({error}) in step: {step}") from None
        if reply != step.reply:
            raise Inconclusive(f"the real primitives give a different reply in step: {step}")
        transcript += reply


def _substitute_placeholders(step: Step, client_steps: list[Step], transcript: bytes) -> bytes:
    """Return the request of `step` with the substitutions of all `client_steps`. Other placeholders stay invalid."""
    request = step.request.data
    required_terms = {term for other in client_steps for term in other.required_terms}
    for other in client_steps:
        for placeholder, value in other.substitutions.items():
            if placeholder not in request:
                continue
            if get_term(value) in required_terms and value not in transcript:
                raise Inconclusive(f"the server uses a message before it is sent, in step: {step}")
            request = request.replace(placeholder, value)
    return request
