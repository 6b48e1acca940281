"""A client written only from the specification reproduces the test vectors and interoperates with `secagg.Server`."""

import io
import json
from dataclasses import astuple
from itertools import product
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import pytest

import secagg
from secagg.testing import check_client
from tests.support import second_client

VECTORS = json.loads((Path(__file__).parents[1] / "specs/vectors.json").read_text(encoding="utf-8"))
ROUNDS = VECTORS["rounds"]
COMPLETE_ROUND = ROUNDS["complete"]
EXPECTED_ERRORS = {
    "another protocol version": "unsupported version",
    "another roster": "roster digest mismatch",
    "a curious server against the policy": "policy: curious",
    "a lowered threshold": "plan mismatch",
    "narrowed lanes": "vector size mismatch",
    "keys that their owner did not sign": "invalid signature",
    "a repeated key": "duplicate key",
    "a low-order key": "low-order key",
    "too few survivors": "not admissible",
    "survivors without the client": "exclude this client",
    "a dropout among the survivors": "not a subset of U2",
    "a certificate short of the quorum": "no quorum",
    "a certificate with a forged signature": "invalid signature",
    "a certificate of other survivors": "invalid signature",
    "a certificate of another view": "invalid signature",
    "a one-message upload request for a recovery plan": "not a one-message plan",
    "a session key that its owner did not sign": "invalid signature",
    "a low-order session key": "low-order key",
    "an expired session key": "not current",
    "a session key of a later round": "not current",
    "a session key above the maximum age": "not current",
    "the session key of a client that is not a neighbour": "not a neighbour",
    "an upload request with fewer colluders than the policy's": "C must be at least 2",
}
ONE_MESSAGE = VECTORS["one_message"]
UPLOAD_PHASE_NUMBER = 3


def create_recorded_client(recorded_round, client_record, **host_state):
    """Create a client whose entropy source returns the secrets of `client_record`."""
    random_values = iter(
        [
            client_record.get("channel_secret") or client_record["session_secret"],
            client_record.get("mask_secret"),
            *client_record.get("mask_secret_polynomial", [])[1:],
            client_record.get("seed"),
            *client_record.get("seed_polynomial", [])[1:],
        ]
    )
    shapes = {tensor["name"]: tensor["shape"] for tensor in recorded_round["encoding"]["layout"]["tensors"]}
    return second_client.Client(
        client_record["name"],
        bytes.fromhex(client_record["identity_secret"]),
        {name: bytes.fromhex(key) for name, key in recorded_round["roster"].items()},
        {name: np.reshape(elements, shapes[name]) for name, elements in client_record.get("input", {}).items()},
        client_record.get("weight"),
        bytes.fromhex(recorded_round["context"]),
        second_client.Policy(**recorded_round["policy"]),
        entropy=lambda size: bytes.fromhex(next(random_values)).rjust(size, b"\0"),
        **host_state,
    )


def create_client_in_phase(phase, name):
    client_record = next(record for record in COMPLETE_ROUND["clients"] if record["name"] == name)
    client = create_recorded_client(COMPLETE_ROUND, client_record)
    phases = list(client_record["messages"])
    for earlier_phase in phases[: phases.index(phase)]:
        client.receive(bytes.fromhex(client_record["messages"][earlier_phase]["request"]))
    return client


@pytest.mark.parametrize("round_name", ROUNDS)
def test_client_reproduces_recorded_replies(round_name):
    for client_record in ROUNDS[round_name]["clients"]:
        client = create_recorded_client(ROUNDS[round_name], client_record)
        for phase, exchange in client_record["messages"].items():
            reply = client.receive(bytes.fromhex(exchange["request"]))
            assert reply.hex() == exchange["reply"], (client_record["name"], phase)


def replay_one_message_rounds(client_record, recorded_rounds):
    """Check each reply of one client in `recorded_rounds`, and return its journal and session."""
    name = client_record["name"]
    host_state = {"journal": second_client.Journal(), "session": second_client.Session()}
    for recorded_round in recorded_rounds:
        if name in recorded_round["lost_sessions"]:
            host_state["session"] = second_client.Session()
        client = create_recorded_client(ONE_MESSAGE, client_record, **host_state)
        for phase, exchange in recorded_round["messages"][name].items():
            assert client.receive(bytes.fromhex(exchange["request"])).hex() == exchange["reply"], (name, phase)
    return host_state


def test_client_reproduces_one_message_rounds():
    for client_record in ONE_MESSAGE["clients"]:
        replay_one_message_rounds(client_record, ONE_MESSAGE["rounds"])


@pytest.mark.parametrize("case", ONE_MESSAGE["rounds"][1]["refused_requests"], ids=lambda case: case["why"])
def test_client_rejects_invalid_session_request_with_expected_error(case):
    client_record = next(record for record in ONE_MESSAGE["clients"] if record["name"] == case["client"])
    host_state = replay_one_message_rounds(client_record, ONE_MESSAGE["rounds"][:1])
    with pytest.raises(second_client.RejectedMessageError, match=EXPECTED_ERRORS[case["why"]]):
        create_recorded_client(ONE_MESSAGE, client_record, **host_state).receive(bytes.fromhex(case["request"]))


@pytest.mark.parametrize("case_name", VECTORS["encodings"])
def test_encoding_reproduces_recorded_vector(case_name):
    case = VECTORS["encodings"][case_name]
    encoding = second_client.FixedPoint(second_client.unpack_canonical(bytes.fromhex(case["record"])), case["clients"])
    assert (encoding.bits, encoding.length) == (case["bits"], case["length"])
    entropy = io.BytesIO(bytes.fromhex(case["random_bytes"])).read
    assert encoding.encode_input(case["input"], case["weight"], entropy).hex() == case["encoded"]


def test_partners_match_mask_graph_vectors():
    for case in VECTORS["mask_graphs"]:
        view = bytes.fromhex(case["view"])
        graph = second_client.Graph(second_client.Plan(*case["plan"].values()), view)
        partners = [sorted(graph.get_partners(sharer, set(case["sharers"]), view)) for sharer in case["sharers"]]
        assert partners == case["partners"]


@pytest.mark.parametrize("server", ["malicious", "curious"])
def test_plans_match_on_each_side_of_the_limits_on_rings(server):
    for client_count in (2, 3, 6, 32, 33, 64, 128, 129):
        for colluders, dropouts in product({0, 1, client_count // 10, client_count // 3}, {0, 1, client_count // 5}):
            if client_count - colluders - dropouts >= 2:
                plan = secagg.plan(client_count, secagg.ThreatModel(colluders, dropouts, server))
                assert second_client.derive_plan(server, client_count, colluders, dropouts) == astuple(plan)


class SecondClientAdapter:
    """Gives a second client the interface of `check_client`, with a journal and a session for each store."""

    host_states: ClassVar = WeakKeyDictionary()

    def __init__(self, identity, roster, store, policy):
        self.client = second_client.Client(
            identity.name,
            identity.secret,
            dict(zip(roster.names, roster.public_keys, strict=True)),
            values=None,
            policy=second_client.Policy(policy.server, policy.colluders, policy.honest),
            **self.host_states.setdefault(
                store, {"journal": second_client.Journal(), "session": second_client.Session()}
            ),
        )

    def receive(self, message, update):
        self.client.values = update.values if isinstance(update.values, dict) else {"": update.values}
        self.client.weight = update.weight
        self.client.context = update.context
        return self.client.receive(message)


def test_client_passes_check_client_in_both_kinds_of_round():
    check_client(SecondClientAdapter, refusals=second_client.RejectedMessageError, max_examples=10)


def test_plan_and_graph_match_large_cohort_vectors():
    expected = VECTORS["large_cohort"]
    plan_fields = list(expected["plan"].values())
    plan = second_client.derive_plan(*plan_fields[:4])
    assert list(plan) == plan_fields
    graph = second_client.Graph(plan, bytes.fromhex(expected["round_id"]))
    assert graph.ring == expected["ring"]
    assert sorted(graph.committee) == expected["committee"]
    assert sorted(graph.get_neighbours(0)) == expected["neighbours_of_position_0"]
    for case in expected["sets"]:
        survivors = second_client.decode_bitmap(bytes.fromhex(case["bitmap"]), plan.client_count)
        assert graph.is_admissible(survivors) == case["admissible"], case["why"]


@pytest.mark.parametrize("case", COMPLETE_ROUND["refused_requests"], ids=lambda case: f"{case['phase']}: {case['why']}")
def test_client_rejects_invalid_request_with_expected_error(case):
    client = create_client_in_phase(case["phase"], case["client"])
    with pytest.raises(second_client.RejectedMessageError, match=EXPECTED_ERRORS[case["why"]]):
        client.receive(bytes.fromhex(case["request"]))


@pytest.mark.parametrize("description", VECTORS["malformed"])
def test_parse_request_rejects_malformed_message(description):
    with pytest.raises(second_client.RejectedMessageError):
        second_client.parse_request(bytes.fromhex(VECTORS["malformed"][description]))


def check_mixed_round(inputs, weights, threat, dropout_phases, bound=4.0):
    """Run a round with second clients at the even indices, and compare the result with the plaintext sum.

    `dropout_phases` maps a client index to the number (1 to 5) of the first phase in which it does not reply.
    """
    rng = np.random.default_rng(0)
    context = b"model"
    names = [f"client {index:03}" for index in range(len(inputs))]
    secrets = {name: rng.bytes(32) for name in names[::2]}
    identities = {name: secagg.Identity.generate(name) for name in names[1::2]}
    public_keys = {name: identity.public_key for name, identity in identities.items()}
    for name, secret in secrets.items():
        public_keys[name] = second_client.Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()
    roster = secagg.Roster(public_keys)
    policy_options = {"server": threat.server, "colluders": threat.colluders, "honest": 2}

    def create_request_handler(name, values, weight):
        if name in secrets:
            policy = second_client.Policy(**policy_options)
            return second_client.Client(name, secrets[name], public_keys, values, weight, context, policy).receive
        client = secagg.Client(identities[name], roster, secagg.MemoryStore(), secagg.Policy(**policy_options))
        return lambda request: client.receive(request, secagg.Update(values, weight=weight, context=context))

    def is_online(client_index, phase_number):
        return client_index not in dropout_phases or phase_number < dropout_phases[client_index]

    handlers = dict(zip(names, map(create_request_handler, names, inputs, weights, strict=True), strict=True))
    encoding = secagg.FixedPoint(secagg.Layout.of(inputs[0]), bound=bound, weight_range=(min(weights), max(weights)))
    server = secagg.Server(roster, encoding, round_number=1, threat=threat, context=context)
    aggregate = None
    while aggregate is None:
        for name in server.waiting:
            request = server.request(name)
            if is_online(names.index(name), phase_number=(request[0] + 1) // 2):
                server.receive(name, handlers[name](request))
        aggregate = server.advance()

    uploader_indices = [index for index in range(len(names)) if is_online(index, UPLOAD_PHASE_NUMBER)]
    assert aggregate.included == [names[index] for index in uploader_indices]
    assert aggregate.total_weight == sum(weights[index] for index in uploader_indices)
    for name, tensor in inputs[0].items():
        is_floating = tensor.dtype.kind == "f"
        sum_dtype = float if is_floating else np.int64
        expected = sum(weights[index] * inputs[index][name].astype(sum_dtype) for index in uploader_indices)
        tolerance = aggregate.total_weight * bound * 2**-22 if is_floating else 0
        assert np.abs(aggregate.sum[name] - expected).max() <= tolerance, name


@pytest.mark.parametrize("max_weight", [9, 100_000], ids=["32-bit lanes", "64-bit lanes"])
def test_mixed_round_with_weights_mixed_dtypes_and_dropout_in_each_phase(max_weight):
    rng = np.random.default_rng(1)
    inputs = [
        {
            "kernel": rng.uniform(-0.3, 0.3, (2, 3)).astype(np.float32).T,
            "steps": rng.integers(-(2**36), 2**36, 2),
            "half": np.array([0.3, -0.3, rng.uniform(-0.3, 0.3)], np.float16),
            "flags": rng.random(3) < 0.5,
            "double": rng.uniform(-0.3, 0.3, 2),
            "byte": np.array(200 + client_index, np.uint8),
        }
        for client_index in range(13)
    ]
    weights = list(range(1, 9)) + [max_weight] * 5
    check_mixed_round(inputs, weights, secagg.ThreatModel(1, 5), {0: 1, 3: 2, 4: 3, 7: 4, 8: 5}, bound=0.3)


def test_mixed_round_with_vector_longer_than_keystream_segment():
    inputs = [{"x": row} for row in np.random.default_rng(2).uniform(-4, 4, (3, 2**17 + 3)).astype(np.float32)]
    check_mixed_round(inputs, [1] * 3, secagg.ThreatModel(0, 0), {})


@pytest.mark.parametrize(
    ("server", "client_count", "colluders", "dropouts"), [("curious", 40, 2, 4), ("malicious", 50, 2, 10)]
)
def test_mixed_round_on_ring(server, client_count, colluders, dropouts):
    assert second_client.derive_plan(server, client_count, colluders, dropouts).degree < client_count - 1
    inputs = [{"x": row} for row in np.random.default_rng(3).uniform(-4, 4, (client_count, 5)).astype(np.float32)]
    threat = secagg.ThreatModel(colluders, dropouts, server=server)
    check_mixed_round(inputs, [1] * client_count, threat, {1: 2, 2: 3, 5: 3, 6: 5})
