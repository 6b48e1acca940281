"""Every session key that a malicious server can present to one client, and the requests that it builds from them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from secagg import Phase, Session
from secagg.crypto.primitives import KEY_BYTES
from secagg.protocol import messages
from secagg.protocol.index_set import IndexSet
from secagg.protocol.rounds import Round
from secagg.protocol.session import MAX_KEY_AGE, SignedKey
from specs.checker.scenario import SearchScenario, create_entropy
from specs.checker.search import Coverage
from specs.checker.symbolic import Origin, SymbolicPrimitives, Term, TermRegistry
from specs.checker.symbolic_client import EncodedRequest, SymbolicClient

KeySelection = Mapping[int, SignedKey]  # By the index of the owner.


class KeyCatalog:
    """The key that each client draws in each round. The server may use all of them, in any round."""

    def __init__(self, scenario: SearchScenario, coverage: Coverage) -> None:
        self.registry = TermRegistry()
        self.rounds = scenario.create_rounds()
        self.clients = [SymbolicClient(scenario, self.registry, index, coverage) for index in scenario.client_indices]
        self.honest_keys = [self._draw_keys(client) for client in self.clients]
        self._scenario = scenario
        self._server_key = SymbolicPrimitives(self.registry).public_key(create_entropy("the server's key")(KEY_BYTES))

    def list_expired_secrets(self, round_number: int) -> list[Term]:
        """List the secrets of the keys that do not serve `round_number`. It does not call the code under test."""
        return [
            self.registry.secret_keys[key.public_key]
            for keys in self.honest_keys
            for key in keys
            if round_number - key.drawn_round not in range(key.age)
        ]

    def iterate_selections(
        self, client_index: int, colluders: frozenset[int], secure_round: Round
    ) -> Iterator[KeySelection]:
        """Yield every combination of validly signed keys for any neighbours, and then each forged key alone.

        A session stores what it accepts, so a forged key is combined with the others in a later request.
        """
        neighbours = secure_round.graph.get_neighbours(client_index)
        copied_keys = [self.honest_keys[index][0].public_key for index in neighbours if index not in colluders]
        options = [
            [self._sign_colluder_key(index, key, secure_round) for key in (self._server_key, *copied_keys[:1])]
            if index in colluders
            else self.honest_keys[index]
            for index in neighbours
        ]
        for keys in product(*[[None, *keys] for keys in options]):
            yield {index: key for index, key in zip(neighbours, keys, strict=True) if key}
        for index in set(neighbours) - colluders:
            first_key = self.honest_keys[index][0]
            yield {index: replace(self.honest_keys[index][-1], public_key=self._server_key)}
            yield {index: replace(first_key, drawn_round=secure_round.number, age=MAX_KEY_AGE - 1)}
            yield {index: self.honest_keys[client_index][-1]}

    def _draw_keys(self, client: SymbolicClient) -> list[SignedKey]:
        steps = [
            client.process_request(client.initial_state, frozenset(), EncodedRequest.from_round(secure_round))
            for secure_round in self.rounds
        ]
        return list(dict.fromkeys(step.session_key for step in steps))

    def _sign_colluder_key(self, owner_index: int, public_key: bytes, secure_round: Round) -> SignedKey:
        identity = self._scenario.identities[owner_index]
        primitives = SymbolicPrimitives(self.registry, identity)
        primitives.begin_step(Origin(owner_index, secure_round.number, Phase.ADVERTISE))
        key = SignedKey(public_key, max(1, secure_round.number - MAX_KEY_AGE + 1), MAX_KEY_AGE, b"")
        statement = key.build_statement(secure_round.roster.digest, identity.name)
        return replace(key, signature=primitives.sign(identity.secret, statement))


def get_stored_keys(session: Session, secure_round: Round, client_index: int) -> KeySelection:
    """Return the public keys in `session`, all of which the server has seen."""
    if session.keyring.keys is None:
        return {}
    own_key, peer_keys = session.keyring.keys
    stored_keys = {secure_round.client_indices[name]: peer.signed_key for name, peer in peer_keys.items()}
    return stored_keys | {client_index: own_key.signed_key}


def build_session_request(secure_round: Round, sent_keys: KeySelection, digest_keys: KeySelection) -> EncodedRequest:
    request = messages.SessionRequest(
        secure_round.message,
        secure_round.compute_keys_digest({index: key.public_key for index, key in digest_keys.items()}),
        IndexSet.of(sent_keys, secure_round.plan.clients).bitmap,
        b"".join(bytes(sent_keys[index]) for index in sorted(sent_keys)),
    )
    return EncodedRequest.from_message(secure_round, request)
