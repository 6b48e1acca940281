"""Generates vectors.json, the test vectors of protocol.md: `python -m specs.vectors`."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from secagg import Client, Layout, MemoryStore, Phase, Primitives, ThreatModel, Update, plan
from secagg.crypto import shamir
from secagg.crypto.masks import add_vector
from secagg.crypto.primitives import sha256
from secagg.encoding.tensors import Tensor
from secagg.protocol import messages
from secagg.protocol.graph import Graph
from secagg.protocol.index_set import IndexSet
from secagg.testing import CHEATS, LIES, LyingServer, Scenario
from secagg.testing.scenario import CONTEXT
from specs.encoding_vectors import build_encoding_vectors
from specs.session_vectors import build_session_vectors

OUTPUT_PATH = Path(__file__).with_suffix(".json")
DESCRIPTION = [
    "Test vectors for protocol.md, written by `python -m specs.vectors`. Bytes are in hex. No key here is secret.",
    "A round's `clients` are in order of position. Each has the requests that it answered and its replies, by phase,",
    "and all that it drew at random. A polynomial is its coefficients from the constant term up, of 33 bytes each.",
    "Tensors are flat and row-major. `encoded` is an input's vector before masking, and `encoded_sum` their sum.",
    "`refused_requests`: the named client, having answered the earlier phases, must send no reply to this request.",
    "`refused_replies`: the server must not accept this from the named client in that phase.",
    "`one_message`: each client keeps its journal and session from round to round, except in `lost_sessions`.",
    "`mask_graphs`: the partners of each member of `sharers`. `encodings`: an unmasked vector for each format.",
    "`malformed`: not the canonical encoding of any message.",
]
_MIXED_DTYPE_LAYOUT = Layout(
    True,
    (
        Tensor("weight", "float32", (2, 2)),
        Tensor("steps", "int64", ()),
        Tensor("bias", "float16", (2,)),
        Tensor("flags", "bool", (2,)),
    ),
)
COMPLETE_SCENARIO = Scenario(
    ("ada", "bo", "cy", "dee", "zoë"),
    ThreatModel(0, 2),
    _MIXED_DTYPE_LAYOUT,
    bound=0.3,
    weights={"ada": 3, "bo": 1000, "zoë": 17},
    dropouts={"bo": "share", "dee": "upload"},
    bystanders=("al",),
)
_ODD_LENGTH_LAYOUT = Layout.of(np.zeros(3, np.float32))  # 32-bit lanes, with one padding lane before the weight word.
CURIOUS_RING_SCENARIO = Scenario(
    tuple("abcde"), ThreatModel(0, 1, "curious"), _ODD_LENGTH_LAYOUT, dropouts={"b": "upload"}, seed=1
)


class RecordingPrimitives(Primitives):
    """The real primitives with seeded entropy. Records each secret, indexed by its use."""

    def __init__(self, scenario: Scenario, name: str) -> None:
        super().__init__(Random(f"{scenario.seed}/{name}").randbytes)
        self.secrets_by_public_key: dict[bytes, bytes] = {}
        self.derivations_by_info: dict[bytes, dict[str, bytes]] = {}
        self.polynomials: list[list[bytes]] = []
        self.shares: list[dict[int, bytes]] = []

    def public_key(self, secret: bytes) -> bytes:
        public_key = super().public_key(secret)
        self.secrets_by_public_key[public_key] = secret
        return public_key

    def derive(self, secret: bytes, info: bytes) -> bytes:
        key = super().derive(secret, info)
        self.derivations_by_info[info] = {"secret": secret, "key": key}
        return key

    def split(self, secret: bytes, threshold: int, xs: Sequence[int]) -> list[bytes]:
        shares = super().split(secret, threshold, xs)
        self.polynomials.append(_interpolate_polynomial([(0, secret), *zip(xs, shares, strict=True)][:threshold]))
        self.shares.append(dict(zip(xs, shares, strict=True)))
        return shares

    def add_masks(self, vector: Any, applied: Any, words: int = 0) -> None:
        self.unmasked_vector = vector.tobytes()
        super().add_masks(vector, applied, words)


def _interpolate_polynomial(points: list[tuple[int, bytes]]) -> list[bytes]:
    """Return the coefficients of the Lagrange polynomial through `points`, constant term first."""
    coefficients = np.zeros(len(points), object)
    for x, y in points:
        term = np.array([int.from_bytes(y)], object)
        for other_x, _ in points:
            if other_x != x:
                term = np.convolve(term, np.array([-other_x, 1], object)) * pow(x - other_x, -1, shamir.PRIME)
        coefficients += term
    return [coefficient.to_bytes(shamir.SHARE_BYTES) for coefficient in coefficients % shamir.PRIME]


def create_update(scenario: Scenario, name: str) -> Update:
    """Create an input with values at the bound and between two fixed-point steps."""
    index = scenario.cohort.index(name)
    weight = scenario.weights.get(name, 1)
    if not scenario.layout.named:
        array = np.array([(-1) ** index / (index + 1), (2 * index + 1) * 2.0**-29, -0.75], np.float32)
        return Update(array, weight, CONTEXT)
    values = {
        "weight": np.array([[0.3, -0.3], [index / 17, -1e-9 * index]], np.float32),
        "steps": np.int64((index - 3) * 10**12 + 7),
        "bias": np.array([0.3, -0.01 * index], np.float16),
        "flags": np.array([True, index > 1]),
    }
    return Update(values, weight, CONTEXT)


def _flatten_tensors(values: Any) -> dict[str, list[Any]]:
    tensors = values if isinstance(values, dict) else {"": values}
    return {name: np.ravel(array).tolist() for name, array in tensors.items()}


class RecordedRound:
    """Runs `scenario` and records its messages and secrets, and invalid variants of one client's messages."""

    def __init__(self, scenario: Scenario) -> None:
        server = LyingServer(scenario, round_number=7)
        self.scenario = scenario
        self.server = server
        self.secure_round = server.round
        self.primitives = {name: RecordingPrimitives(scenario, name) for name in scenario.cohort}
        self.messages: dict[str, dict[str, dict[str, bytes]]] = {name: {} for name in scenario.cohort}
        self.refused_requests: list[dict[str, Any]] = []
        self.refused_replies: list[dict[str, Any]] = []
        clients = {
            name: Client(
                scenario.identities[name], scenario.roster, MemoryStore(), scenario.policy, primitives=primitives
            )
            for name, primitives in self.primitives.items()
        }
        while server.phase is not Phase.DONE:
            for name in server.waiting:
                if scenario.silent(name, server.phase):
                    continue
                request = server.request(name)
                reply = clients[name].receive(request, create_update(scenario, name))
                self.messages[name][server.phase] = {"request": request, "reply": reply}
                if name == scenario.cohort[2]:
                    self._record_invalid_messages(name, reply)
                server.receive(name, reply)
            self.aggregate: Any = server.advance()
        self.sharers = IndexSet.of(server.recipients_by_phase[Phase.UPLOAD], self.secure_round.plan.clients)
        self.view_digest = self.secure_round.compute_view(self.sharers)

    def _record_invalid_messages(self, name: str, reply: bytes) -> None:
        phase = self.server.phase
        for lie in LIES:
            if request := self.server.forge_request(lie, name):
                self.refused_requests.append({"why": lie.name, "client": name, "phase": phase, "request": request})
        for cheat in CHEATS:
            if cheat.phase is not phase or not cheat.is_rejected:
                continue
            invalid_reply = cheat.tamper_reply(reply)
            if 0 < len(invalid_reply) <= len(reply) and invalid_reply != reply:
                self.refused_replies.append({"why": cheat.name, "client": name, "phase": phase, "reply": invalid_reply})

    def build_vectors(self) -> dict[str, Any]:
        scenario = self.scenario
        secure_round = self.secure_round
        aggregate = self.aggregate
        uploader_indices = [secure_round.client_indices[name] for name in aggregate.included]
        uploaders = IndexSet.of(uploader_indices, secure_round.plan.clients)
        encoded_sum = np.zeros(secure_round.codec.length, secure_round.lane_dtype)
        for name in aggregate.included:
            encoded_input = np.frombuffer(self.primitives[name].unmasked_vector, encoded_sum.dtype)
            add_vector(encoded_sum, encoded_input, secure_round.codec.words)
        codec_attributes = ("bits", "length", "words", "integer_bound")
        return {
            "roster": dict(zip(scenario.roster.names, scenario.roster.public_keys, strict=True)),
            "roster_digest": scenario.roster.digest,
            "round_number": secure_round.number,
            "policy": {name: getattr(scenario.policy, name) for name in ("server", "colluders", "honest")},
            "plan": asdict(secure_round.plan),
            "encoding": asdict(scenario.encoding),
            "codec": {name: getattr(secure_round.codec, name) for name in codec_attributes},
            "context": CONTEXT,
            "round_id": secure_round.id,
            "ring": secure_round.graph.ring.tolist(),
            "committee": list(secure_round.graph.committee),
            "dropouts": scenario.dropouts,
            "sharers": list(self.sharers),
            "uploaders": list(uploaders),
            "view": self.view_digest,
            "statement": secure_round.build_survivors_statement(self.view_digest, uploaders),
            "clients": [self._build_client_record(index, name) for index, name in enumerate(secure_round.names)],
            "encoded_sum": encoded_sum.tobytes(),
            "total_weight": aggregate.total_weight,
            "sum": _flatten_tensors(aggregate.sum),
        }

    def _build_client_record(self, client_index: int, name: str) -> dict[str, Any]:
        primitives = self.primitives[name]
        _, public_keys = self._get_indexed_keys(client_index)
        record: dict[str, Any] = {
            "name": name,
            "identity_secret": self.scenario.identities[name].secret,
            "channel_secret": primitives.secrets_by_public_key[public_keys[:32]],
            "mask_secret": primitives.secrets_by_public_key[public_keys[32:]],
            **dict(zip(("mask_secret_polynomial", "seed_polynomial"), primitives.polynomials, strict=False)),
        }
        self_mask_info = self.secure_round.build_self_mask_info(self.view_digest, client_index)
        if self_mask := primitives.derivations_by_info.get(self_mask_info):
            update = create_update(self.scenario, name)
            record |= {
                "seed": self_mask["secret"],
                "self_mask_key": self_mask["key"],
                "weight": update.weight,
                "input": _flatten_tensors(update.values),
                "encoded": primitives.unmasked_vector,
            }
        if primitives.shares:
            peer_indices = self.secure_round.graph.get_neighbours(client_index)
            record["neighbours"] = [self._build_peer_record(client_index, peer_index) for peer_index in peer_indices]
        return record | {"messages": self.messages[name]}

    def _build_peer_record(self, client_index: int, peer_index: int) -> dict[str, Any]:
        primitives = self.primitives[self.secure_round.names[client_index]]
        derivations = primitives.derivations_by_info
        client_keys = self._get_indexed_keys(client_index)
        peer_keys = self._get_indexed_keys(peer_index)
        send_channel = derivations[self.secure_round.build_channel_info(client_keys, peer_keys)]
        receive_channel = derivations[self.secure_round.build_channel_info(peer_keys, client_keys)]
        record = {
            "position": peer_index,
            "channel_dh": send_channel["secret"],
            "send_key": send_channel["key"],
            "receive_key": receive_channel["key"],
        }
        pair_mask_info = self.secure_round.build_pair_mask_info(self.view_digest, client_keys, peer_keys)
        if pair_mask := derivations.get(pair_mask_info):
            record |= {"mask_dh": pair_mask["secret"], "pair_mask_key": pair_mask["key"]}
        for share_kind, shares in zip(("mask_secret_share", "seed_share"), primitives.shares, strict=False):
            if peer_index + 1 in shares:
                record[share_kind] = shares[peer_index + 1]
        return record

    def _get_indexed_keys(self, client_index: int) -> tuple[int, bytes]:
        """Return `client_index` and the public keys that this client advertised."""
        reply: Any = messages.decode(self.messages[self.secure_round.names[client_index]]["advertise"]["reply"])[0]
        return client_index, reply.keys


def _build_large_cohort_vectors() -> dict[str, Any]:
    large_plan = plan(1000)
    round_id = sha256(b"a large cohort")
    graph = Graph(large_plan, round_id)
    ring = graph.ring.tolist()
    window_size = large_plan.neighbours // 2
    # The first window wraps around the end of `ring`, and the second is far from it.
    window_pair = ring[-10:] + ring[: window_size - 10] + ring[400 : 400 + window_size]
    max_gap = len(window_pair) - large_plan.window_survivors
    gaps = window_pair[::2] + window_pair[1::2]
    dropout_cases = {
        "as many dropouts as allowed, evenly spread": ring[::5],
        "one dropout too many": [*ring[::5], ring[1]],
        "as many dropouts in two windows as allowed": gaps[:max_gap],
        "one more in those windows": gaps[: max_gap + 1],
    }
    survivor_cases = []
    for description, dropouts in dropout_cases.items():
        survivors = IndexSet.of(set(ring) - set(dropouts), large_plan.clients)
        survivor_cases.append(
            {"why": description, "bitmap": survivors.bitmap, "admissible": graph.is_admissible(survivors)}
        )
    return {
        "plan": asdict(large_plan),
        "round_id": round_id,
        "ring": ring,
        "committee": list(graph.committee),
        "neighbours_of_position_0": graph.get_neighbours(0),
        "sets": survivor_cases,
    }


def _build_mask_graph_vectors() -> list[dict[str, Any]]:
    """Cover odd and even connectivities on odd and even numbers of sharers."""
    view = sha256(b"a view")
    records = []
    for colluder_count, sharer_count in product((1, 2), (7, 8)):
        round_plan = plan(9, ThreatModel(colluder_count, 3))
        sharers = IndexSet.of([0, *range(10 - sharer_count, 9)], 9)
        partners = [Graph(round_plan, view).get_partners(sharer, sharers, view) for sharer in sharers]
        records.append({"plan": asdict(round_plan), "view": view, "sharers": list(sharers), "partners": partners})
    return records


def _build_malformed_messages(recorded_round: RecordedRound) -> dict[str, bytes]:
    announcement = recorded_round.secure_round.message
    round_id = recorded_round.secure_round.id
    request = messages.encode(messages.ConfirmRequest(round_id, b"\x15"))
    upload = messages.encode(messages.Upload(round_id, round_id, b"", b""))
    return {
        "no bytes": b"",
        "an unknown tag": b"\x0d" + request[1:],
        "a trailing byte": request + b"\0",
        "a missing byte": request[:-1],
        "an extra field": request[:1] + b"\x93" + request[2:] + b"\xc0",
        "a long form of a length": request[:2] + b"\xc5\x00" + request[3:],
        "a long form of an integer": announcement[:2] + b"\xcc" + announcement[2:],
        "true in place of 2": announcement[:2] + b"\xc3" + announcement[3:],
        "a str in place of a bin": request[:-3] + b"\xa1\x15",
        "a short round_id": messages.encode(messages.ConfirmRequest(round_id[1:], b"\x15")),
        "a short keys_digest": messages.encode(messages.SessionRequest(announcement, round_id[1:], b"\0", b"")),
        "padding that is not zero": upload[:-1] + b"\1",
    }


def generate_json() -> str:
    complete_round = RecordedRound(COMPLETE_SCENARIO)
    refusals = {"refused_requests": complete_round.refused_requests, "refused_replies": complete_round.refused_replies}
    vectors = {
        "about": DESCRIPTION,
        "protocol_version": messages.PROTOCOL_VERSION,
        "rounds": {
            "complete": complete_round.build_vectors() | refusals,
            "curious ring": RecordedRound(CURIOUS_RING_SCENARIO).build_vectors(),
        },
        "one_message": build_session_vectors(),
        "mask_graphs": _build_mask_graph_vectors(),
        "encodings": build_encoding_vectors(),
        "large_cohort": _build_large_cohort_vectors(),
        "malformed": _build_malformed_messages(complete_round),
    }
    text = json.dumps(vectors, indent=1, default=bytes.hex)
    # Put each list of numbers on one line.
    return re.sub(r"\[[-+.,\de\s]+\]", lambda match: "".join(match[0].split()), text) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_json(), encoding="utf-8")
