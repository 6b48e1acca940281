"""What the server gains when a rule of the protocol is removed, beyond the invariant that its mutant violates."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest

from secagg import MemoryStore, Primitives, ProtocolViolation, RoundAborted, Session, Update
from secagg.crypto.masks import add_vector
from secagg.protocol import messages
from specs.checker import invariants
from specs.checker.checks import SPLIT_VIEW
from specs.checker.claims import explore_claims
from specs.checker.mutants import NAMED_MUTANTS
from specs.checker.scenario import SearchScenario
from specs.checker.search import Violation

MUTANTS = {mutant.name: mutant for mutant in NAMED_MUTANTS}
SCENARIO = SearchScenario(3, 1, 0)


def read_vector(server, upload):
    return np.frombuffer(messages.decode(upload)[1], server.round.lane_dtype).copy()


def start_upload_phase():
    """Return a server in the upload phase of a one-message round, and each client's store and session."""
    server = SCENARIO.create_server()
    host_states = [(MemoryStore(), Session()) for _ in SCENARIO.client_indices]
    for index, name in enumerate(server.waiting):
        server.receive(name, create_client(index, *host_states[index]).receive(server.request(name)))
    server.advance()
    return server, host_states


def create_client(index, store, session):
    return SCENARIO.create_client(index, store, Primitives(), session)


def test_seed_shares_without_view_reveal_one_input(monkeypatch):
    monkeypatch.setattr(invariants, "_check_agreement", lambda *_: None)
    with MUTANTS["view in the sealed shares"].install(), pytest.raises(Violation, match=r"Secrecy: .* derives x\d;"):
        explore_claims(SPLIT_VIEW)


@pytest.mark.parametrize("is_mutated", [False, True])
@pytest.mark.parametrize("mutant_name", ["journal allows one upload", "session allows one upload"])
def test_second_upload_reveals_difference_of_inputs_only_under_mutant(mutant_name, is_mutated):
    server, ((store, session), *_) = start_upload_phase()
    if mutant_name.startswith("journal"):
        second_host_state = (store, Session().restore(session.save()))
    else:
        second_host_state = (MemoryStore(), session)
    request = server.request("0")
    vectors = []
    with MUTANTS[mutant_name].install() if is_mutated else nullcontext(), suppress(ProtocolViolation):
        for host_state, values in [((store, session), [5.0, 1, 2]), (second_host_state, [1.0, 1, 0])]:
            vectors.append(
                read_vector(server, create_client(0, *host_state).receive(request, Update(np.array(values))))
            )
    assert len(vectors) == 1 + is_mutated
    if is_mutated:
        difference = vectors[0] - vectors[1]
        difference[-2:] = [1, 0]  # The weight word, which decoding requires.
        assert server.round.codec.decode(difference, ["0"]).sum.tolist() == [4, 0, 2]


def test_late_upload_completes_sum_of_aborted_round():
    server, host_states = start_upload_phase()
    uploads = [
        create_client(index, *host_states[index]).receive(
            server.request(name), SCENARIO.create_update(index, server.round)
        )
        for index, name in enumerate(server.waiting)
    ]
    for name, upload in zip("01", uploads, strict=False):
        server.receive(name, upload)
    with pytest.raises(RoundAborted) as error_info:
        server.advance()
    assert error_info.value.is_released
    total = read_vector(server, uploads[0])
    for upload in uploads[1:]:
        add_vector(total, read_vector(server, upload), server.round.codec.words)
    assert server.round.codec.decode(total, server.round.names).sum.tolist() == [1, 1, 1]
