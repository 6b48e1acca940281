"""The committed vectors match the generator, and are consistent when read as another implementation would."""

import json

import numpy as np
import pytest

from secagg import Client, MalformedMessage, MemoryStore, OutOfTurn, ProtocolViolation, Session
from secagg.crypto.masks import Mask, add_masks
from secagg.protocol import messages
from secagg.testing import LyingServer
from specs import session_vectors, vectors

VECTORS = json.loads(vectors.OUTPUT_PATH.read_text(encoding="utf-8"))
SCENARIOS = {"complete": vectors.COMPLETE_SCENARIO, "curious ring": vectors.CURIOUS_RING_SCENARIO}
COMPLETE_ROUND = VECTORS["rounds"]["complete"]
PRIME = 2**256 + 297


def replay_replies(round_name, stop_phase="done"):
    """Deliver the recorded replies to a server up to `stop_phase`. Return it and the last result of `advance`."""
    recorded_round = VECTORS["rounds"][round_name]
    server = LyingServer(SCENARIOS[round_name], round_number=recorded_round["round_number"])
    aggregate = None
    while server.phase != stop_phase:
        for client in recorded_round["clients"]:
            if exchange := client["messages"].get(server.phase):
                assert server.request(client["name"]).hex() == exchange["request"]
                server.receive(client["name"], bytes.fromhex(exchange["reply"]))
        aggregate = server.advance()
    return server, aggregate


def format_case_id(case):
    return f"{case['phase']}: {case['why']}"


def test_committed_vectors_match_generator():
    generated_vectors = json.loads(vectors.generate_json())
    assert generated_vectors == VECTORS, "the wire format changed; if intended, run python -m specs.vectors"


@pytest.mark.parametrize("round_name", SCENARIOS)
def test_recorded_replies_produce_weighted_sum(round_name):
    recorded_round = VECTORS["rounds"][round_name]
    server, aggregate = replay_replies(round_name)
    uploaders = [recorded_round["clients"][client_index] for client_index in recorded_round["uploaders"]]
    assert server.round.plan.is_complete == (round_name == "complete")
    assert aggregate.included == [client["name"] for client in uploaders]
    for name, recorded_sum in recorded_round["sum"].items():
        plaintext_sum = sum(np.array(client["input"][name]) * client["weight"] for client in uploaders)
        assert np.ravel(aggregate.sum[name] if name else aggregate.sum).tolist() == recorded_sum
        assert np.abs(plaintext_sum - recorded_sum).max() <= aggregate.error_bound * aggregate.total_weight


@pytest.mark.parametrize("round_name", SCENARIOS)
def test_recorded_secrets_reproduce_shares_and_uploads(round_name):
    recorded_round = VECTORS["rounds"][round_name]
    dtype = f"<u{recorded_round['codec']['bits'] // 8}"
    for client_index in recorded_round["uploaders"]:
        client = recorded_round["clients"][client_index]
        vector = np.frombuffer(bytes.fromhex(client["encoded"]), dtype).copy()
        masks = [Mask(bytes.fromhex(client["self_mask_key"]), True)]
        for peer in client["neighbours"]:
            peer_index = peer["position"]
            if peer_index not in recorded_round["sharers"]:
                continue
            if "pair_mask_key" in peer:
                masks.append(Mask(bytes.fromhex(peer["pair_mask_key"]), added=client_index < peer_index))
            for secret_name in ("mask_secret", "seed"):
                polynomial = [int(coefficient, 16) for coefficient in client[f"{secret_name}_polynomial"]]
                share = sum(coefficient * (peer_index + 1) ** power for power, coefficient in enumerate(polynomial))
                assert polynomial[0] == int(client[secret_name], 16)
                assert share % PRIME == int(peer[f"{secret_name}_share"], 16)
        add_masks(vector, masks, words=recorded_round["codec"]["words"])
        assert client["messages"]["upload"]["reply"].endswith(vector.tobytes().hex())


@pytest.mark.parametrize("case", COMPLETE_ROUND["refused_requests"], ids=format_case_id)
def test_client_rejects_invalid_request(case):
    scenario = vectors.COMPLETE_SCENARIO
    name = case["client"]
    primitives = vectors.RecordingPrimitives(scenario, name)
    update = vectors.create_update(scenario, name)
    client = Client(scenario.identities[name], scenario.roster, MemoryStore(), scenario.policy, primitives=primitives)
    exchanges = COMPLETE_ROUND["clients"][scenario.cohort.index(name)]["messages"]
    while client.phase != case["phase"]:
        exchange = exchanges[client.phase]
        assert client.receive(bytes.fromhex(exchange["request"]), update).hex() == exchange["reply"]
    with pytest.raises(ProtocolViolation) as error_info:
        client.receive(bytes.fromhex(case["request"]), update)
    assert not isinstance(error_info.value, OutOfTurn | MalformedMessage)


@pytest.mark.parametrize("case", COMPLETE_ROUND["refused_replies"], ids=format_case_id)
def test_server_rejects_invalid_reply(case):
    server, _ = replay_replies("complete", stop_phase=case["phase"])
    assert case["client"] in server.waiting
    with pytest.raises(ProtocolViolation):
        server.receive(case["client"], bytes.fromhex(case["reply"]))


@pytest.mark.parametrize("description", VECTORS["malformed"])
def test_decode_rejects_malformed_message(description):
    with pytest.raises(MalformedMessage):
        messages.decode(bytes.fromhex(VECTORS["malformed"][description]))


def test_large_cohort_sets_cover_both_sides_of_each_limit():
    assert [case["admissible"] for case in VECTORS["large_cohort"]["sets"]] == [True, False, True, False]


def test_one_message_sums_match_inputs():
    recorded = VECTORS["one_message"]
    expected_sum = sum(np.array(client["input"][""]) * client["weight"] for client in recorded["clients"])
    first_round, second_round, aborted_round = recorded["rounds"]
    assert first_round["sum"][""] == second_round["sum"][""] == pytest.approx(expected_sum, abs=1e-6)
    assert [list(messages) for messages in second_round["messages"].values()] == [["upload"]] * 5
    assert aborted_round["sum"] is None


@pytest.mark.parametrize("case", VECTORS["one_message"]["rounds"][1]["refused_requests"], ids=lambda case: case["why"])
def test_client_with_session_rejects_invalid_request(case):
    name = case["client"]
    update = session_vectors.SCENARIO.updates[name]
    host_state = (MemoryStore(), Session())
    client = session_vectors.create_client(name, *host_state)
    for exchange in VECTORS["one_message"]["rounds"][0]["messages"][name].values():
        client.receive(bytes.fromhex(exchange["request"]), update)
    with pytest.raises(ProtocolViolation) as error_info:
        session_vectors.create_client(name, *host_state).receive(bytes.fromhex(case["request"]), update)
    assert not isinstance(error_info.value, OutOfTurn | MalformedMessage)
