"""The test vectors of one-message rounds: three consecutive rounds of one cohort."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from secagg import Client, MemoryStore, Phase, Primitives, RoundAborted, Session, ThreatModel
from secagg.crypto.primitives import sha256
from secagg.testing import LIES, LyingServer, Scenario
from secagg.testing.scenario import CONTEXT

# Connectivity 3 on five clients, so the first client has four neighbours and the others three.
SCENARIO = Scenario(tuple("abcde"), ThreatModel(2, 0), weights={"b": 5}, seed=2)
ROUND_NUMBERS = (7, 8, 9)
VICTIM_NAME = "c"  # It receives the forged requests in the second round, and has lost its session in the third.


def get_session_secret(name: str) -> bytes:
    return sha256(f"the session secret of {name}".encode())


def create_client(name: str, store: MemoryStore, session: Session) -> Client:
    primitives = Primitives(lambda _: get_session_secret(name))
    identity = SCENARIO.identities[name]
    return Client(identity, SCENARIO.roster, store, SCENARIO.policy, primitives=primitives, session=session)


def build_session_vectors() -> dict[str, Any]:
    server_session = Session()
    sessions = {name: Session() for name in SCENARIO.cohort}
    stores = {name: MemoryStore() for name in SCENARIO.cohort}
    rounds = []
    for round_number in ROUND_NUMBERS:
        lost_sessions = [VICTIM_NAME] if round_number == ROUND_NUMBERS[-1] else []
        sessions |= {name: Session() for name in lost_sessions}
        server = LyingServer(SCENARIO, round_number=round_number, session=server_session)
        clients = {name: create_client(name, stores[name], sessions[name]) for name in SCENARIO.cohort}
        record = {"round_number": round_number, "round_id": server.round.id, "lost_sessions": lost_sessions}
        if round_number == ROUND_NUMBERS[1]:
            record["refused_requests"] = [
                {"why": lie.name, "client": VICTIM_NAME, "request": request}
                for lie in LIES
                if (request := server.forge_request(lie, VICTIM_NAME))
            ]
        rounds.append(record | _run_round(server, clients))
    return {
        "roster": dict(zip(SCENARIO.roster.names, SCENARIO.roster.public_keys, strict=True)),
        "policy": {name: getattr(SCENARIO.policy, name) for name in ("server", "colluders", "honest")},
        "plan": asdict(SCENARIO.plan),
        "encoding": asdict(SCENARIO.encoding),
        "context": CONTEXT,
        "clients": [
            {
                "name": name,
                "identity_secret": SCENARIO.identities[name].secret,
                "session_secret": get_session_secret(name),
                "neighbours": server.round.graph.get_neighbours(client_index),
                "weight": update.weight,
                "input": {"": list(map(float, update.values))},  # type: ignore[arg-type]
            }
            for client_index, (name, update) in enumerate(SCENARIO.updates.items())
        ],
        "rounds": rounds,
    }


def _run_round(server: LyingServer, clients: dict[str, Client]) -> dict[str, Any]:
    """Return the messages of each client by phase, and the sum, which is None if the round aborts."""
    messages: dict[str, dict[str, dict[str, bytes]]] = {name: {} for name in clients}
    aggregate: Any = None
    with suppress(RoundAborted):
        while server.phase is not Phase.DONE:
            for name in server.waiting:
                request = server.request(name)
                reply = clients[name].receive(request, SCENARIO.updates[name])
                messages[name][server.phase] = {"request": request, "reply": reply}
                server.receive(name, reply)
            aggregate = server.advance()
    return {"messages": messages, "sum": aggregate and {"": aggregate.sum.tolist()}}
