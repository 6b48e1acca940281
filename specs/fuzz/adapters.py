"""Fuzz targets for the adapters: what Flower, NVFlare and DDP deliver, and the state that a site keeps in its host."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self
from unittest import mock

import msgpack
import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, RecordDict
from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel

from secagg import Encoding, FixedPoint, InputError, MemoryStore, Policy, SecAggError, ThreatModel, dp, wire
from secagg.crypto.primitives import Primitives
from secagg.dp.budget.timing import MAX_STEP_SECONDS
from secagg.fl.adapters import gloo, gloo_channel
from secagg.fl.adapters.flower import channel as flower_channel
from secagg.fl.adapters.flower import envelope as flower_envelope
from secagg.fl.adapters.flower import simulation as flower_simulation
from secagg.fl.adapters.flower.records import read_model
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec, MetricSpec
from secagg.fl.adapters.host.driver import RoundDriver
from secagg.fl.adapters.host.interface import AppResult, Envelope, Host, ModelArrays
from secagg.fl.adapters.host.roster_cache import pack_roster, unpack_roster
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.adapters.host.site import Site, create_site
from secagg.fl.adapters.host.upload import describe_failure, handle_request
from secagg.fl.adapters.nvflare import envelope as nvflare_envelope
from secagg.fl.adapters.nvflare.aggregator import SecureModelAggregator, create_aggregator
from secagg.fl.adapters.nvflare.training_task import TrainingTask
from secagg.protocol.snapshots import append_checksum, strip_checksum
from specs.fuzz import Target, load_json
from specs.fuzz.rounds import CLIENT_NAME, ONE_MESSAGE_SCENARIO, SCENARIO, create_sum_target

_HOST = Host(logging.Logger("fuzz", logging.CRITICAL), "SecureGrid", "SecureClientApp")
_MODEL: ModelArrays = {"w": np.ones((2, 2), np.float32), "tied": np.ones((2, 2), np.float32), "n": np.array(3)}
_METRICS = MetricSpec.parse_all({"loss": 9, "counts": [5, 5]})
_SPEC = AggregationSpec("arrays", "weight", ("w", "n"), _METRICS, 8.0, (("tied", "w"),))
_PRIVATE_SPEC = replace(_SPEC, tensor_names=("w",), metrics=())
_NO_PRIVACY = {"secagg-privacy": "none"}
_BUDGET = {"secagg-epsilon": 9, "secagg-delta": 1e-5, "secagg-step-seconds": 1}
_MAX_DDP_MESSAGE_BYTES = 1 << 20  # above the size of a message that follows its header in one transfer


class _App:
    def encode_context(self, packed_spec: bytes) -> bytes:
        return packed_spec

    def read_model(self, model_key: str) -> ModelArrays:
        return _MODEL

    def compute_result(self) -> AppResult:
        return AppResult(_MODEL, {"weight": 2, "loss": 0.5, "counts": [1, 2]})


class _Channel:
    """Calls each site in this process, and records the store, the state and the request of each call of one site."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._sites = {name: _create_site(name, MemoryStore(), settings) for name in SCENARIO.cohort}
        self._states = {name: Envelope() for name in SCENARIO.cohort}
        self.calls: list[tuple[Any, Envelope, Envelope]] = []

    def encode_context(self, packed_spec: bytes) -> bytes:
        return packed_spec

    def send_requests(self, step: str, requests: Mapping[str, Envelope]) -> Iterator[tuple[str, Envelope | str]]:
        for name, request in requests.items():
            site, state = self._sites[name], self._states[name]
            if name == CLIENT_NAME:
                self.calls.append((deepcopy(site.store), Envelope(state), request))
            yield name, handle_request(_HOST, site, state, request, _App(), StoppedClock())


def _create_site(name: str, store: MemoryStore, settings: Mapping[str, Any]) -> Site:
    return create_site(SCENARIO.identities[name], SCENARIO.roster, store, settings, SCENARIO.policy)


def _create_encoding(spec: AggregationSpec, settings: Mapping[str, Any]) -> Encoding:
    layout = spec.create_layout(_MODEL)
    return dp.ClientLevel(layout, 1.0, 9.0) if settings is _BUDGET else FixedPoint(layout, spec.bound, (1, 9))


def _run_round(channel: _Channel, encoding: Encoding, packed_spec: bytes, threat: ThreatModel) -> object:
    return RoundDriver(_HOST, SCENARIO.roster, threat).run_round(channel, SCENARIO.cohort, encoding, packed_spec, None)


def create_spec_target(seed_spec: AggregationSpec, settings: Mapping[str, Any]) -> Target:
    """Run a round whose encoding matches the input, which mutation would rarely produce."""
    seed_encoding = _create_encoding(seed_spec, settings)

    def run_round(data: bytes) -> object:
        spec, encoding = wire.unpack(AggregationSpec, data), seed_encoding
        with suppress(SecAggError, KeyError):  # the server would have to know the model's tensors
            encoding = _create_encoding(spec, settings)
        return _run_round(_Channel(settings), encoding, data, ONE_MESSAGE_SCENARIO.threat)

    return Target(run_round, [wire.pack(seed_spec)])


def create_site_call_target(threat: ThreatModel) -> Target:
    """The input is the index of a call, the site's saved state without checksums, and the request."""
    channel = _Channel(_NO_PRIVACY)
    _run_round(channel, _create_encoding(_SPEC, _NO_PRIVACY), wire.pack(_SPEC), threat)

    def call_site(data: bytes) -> object:
        try:
            call_index, *envelopes = msgpack.unpackb(data)
            store = deepcopy(channel.calls[call_index][0])
            state_fields, request_fields = envelopes
        except ValueError, TypeError, IndexError:
            raise InputError("the input is not an index and two envelopes") from None
        state, request = (
            _transfer_with_flower(nvflare_envelope.unpack_envelope({"secagg": fields}))
            for fields in (state_fields, request_fields)
        )
        state = Envelope({name: append_checksum(value) for name, value in state.items()})
        site = _create_site(CLIENT_NAME, store, _NO_PRIVACY)
        try:
            return handle_request(_HOST, site, state, request, _App(), StoppedClock())
        except SecAggError as error:
            describe_failure(_HOST, error, site)
            raise

    seeds = [
        msgpack.packb([index, {name: strip_checksum(value, "a seed") for name, value in state.items()}, request])
        for index, (_, state, request) in enumerate(channel.calls)
    ]
    return Target(call_site, seeds)


def _transfer_with_flower(fields: Envelope) -> Envelope:
    if not all(isinstance(name, str) for name in fields):
        raise InputError("Flower transfers only fields whose names are text")
    records = RecordDict({flower_envelope.RECORD_KEY: flower_envelope.pack_envelope(**fields)})
    return flower_envelope.unpack_envelope(records)


def create_flower_model_target() -> Target:
    array = Array(_MODEL["w"])

    def read_array(data: bytes) -> object:
        record = ArrayRecord({"w": Array(array.dtype, array.shape, array.stype, data)})
        return read_model(RecordDict({"arrays": record}), "arrays")

    return Target(read_array, [array.data])


def create_simulation_keys_target() -> Target:
    keys = flower_simulation.ThrowawayKeys(has_dp=False)
    keys.add_nodes(range(3))
    ((field_name, seed),) = keys.create_fields(0).items()

    def open_site(data: bytes) -> object:
        context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
        with mock.patch.object(flower_simulation, "is_simulation_runtime", lambda: True):
            return flower_simulation.open_simulated_site(Envelope({field_name: data}), context, {}, Policy())

    return Target(open_site, [seed])


def create_model_sum_target() -> Target:
    encoding = _create_encoding(_SPEC, _NO_PRIVACY)
    update = _SPEC.create_update(_MODEL, _App().compute_result(), encoding, b"")
    return create_sum_target(encoding, update, partial(_SPEC.create_result, _MODEL))


def create_nvflare_task_target() -> Target:
    """The input is the task as JSON, with lists for its tensors."""

    def parse_task(data: bytes) -> object:
        fields = load_json(data)
        if not isinstance(fields, dict):
            raise InputError("NVFlare transfers a task as a dictionary")
        shareable = Shareable()
        shareable.update(fields)  # the constructor would clear the headers
        task = TrainingTask.parse(shareable)
        return task.encode_context("job", b""), task.create_script_input()

    seed = DXO(DataKind.WEIGHTS, {"w": [[1.0, 2.0]], "n": 3}, {MetaKey.CURRENT_ROUND: 1}).to_shareable()
    seed.set_header("current_round", 1)
    return Target(parse_task, [json.dumps(seed).encode()])


def _unpack_fields(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except ValueError:
        raise InputError("the input is not msgpack") from None


def create_node_identity_target() -> Target:
    """The input is the fields of a node's reply to the request for its name."""
    context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
    grid, request = mock.Mock(), mock.Mock()
    request.metadata.dst_node_id = 7

    def identify_node(data: bytes) -> object:
        reply = _transfer_with_flower(nvflare_envelope.unpack_envelope({"secagg": _unpack_fields(data)}))
        directory = flower_channel.NodeDirectory(grid, context, RoundDriver(_HOST, SCENARIO.roster, None))
        with mock.patch.object(flower_channel, "_exchange_envelopes", lambda *_: [(7, reply)]):
            directory._identify_nodes([request], None)
        if not directory._site_names:
            raise InputError("the node is not a site")
        assert directory._site_names == {7: CLIENT_NAME}, "a signature was accepted for another name"
        return directory

    signature = Primitives().sign(
        SCENARIO.identities[CLIENT_NAME].secret, flower_envelope.encode_node_binding(context, 7)
    )
    return Target(identify_node, [msgpack.packb({"name": CLIENT_NAME.encode(), "signature": signature})])


def create_task_reply_target() -> Target:
    """The input is the `step_seconds` of a site's reply to NVFlare's training task, or a map of the reply's fields."""

    def read_step_seconds(data: bytes) -> object:
        fields = _unpack_fields(data)
        fields = fields if isinstance(fields, dict) else {"step_seconds": data}
        component = SecureModelAggregator("roster.yaml", 1.0, {})
        component.accept_model(FLModel(params={"secagg": fields}, meta={"client_name": CLIENT_NAME}))
        aggregator.driver = RoundDriver(_HOST, SCENARIO.roster, None)  # a driver retains each failure
        for _, seconds in component._iterate_ready_sites(aggregator):
            assert 0 <= seconds <= MAX_STEP_SECONDS, f"step_seconds={seconds} was accepted"
            return seconds
        raise InputError("the site is not ready")

    aggregator = create_aggregator(SCENARIO.roster, {"clip": 1.0, "noise_multiplier": 1.0})
    return Target(read_step_seconds, [wire.pack(60.0), msgpack.packb({"step_seconds": wire.pack(0.0)})])


class _GlooGroup:
    """A process group in which every transfer from the peer holds `data`."""

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def rank(self) -> int:
        return 2

    def recv(self, tensors: list[torch.Tensor], peer_rank: int, tag: int) -> Self:
        buffer = tensors[0].numpy()
        buffer[: len(self._data)] = self._data[: len(buffer)]
        return self

    def send(self, tensors: list[torch.Tensor], peer_rank: int, tag: int) -> Self:
        return self

    def wait(self) -> None:
        pass


def create_ddp_frame_target(peer_rank: int) -> Target:
    """The input is a header and its message. A failure is relayed to another rank, as rank 0 does."""

    def receive_frame(data: bytes) -> object:
        group: Any = _GlooGroup(data)
        channel, other_channel = (gloo_channel.GlooChannel(group, rank) for rank in (peer_rank, 3))
        try:
            message = channel.receive(_MAX_DDP_MESSAGE_BYTES)
        except SecAggError as error:
            other_channel.start_round(is_sender=False)
            other_channel.abort_round(error, _MAX_DDP_MESSAGE_BYTES)
            raise
        assert 0 < len(message) <= _MAX_DDP_MESSAGE_BYTES, f"a message of {len(message)} bytes was accepted"
        return message

    # Neither size has a nonzero first byte, so a seed that is truncated to it is invalid.
    return Target(receive_frame, [gloo_channel._HEADER.pack(size, 0) + b"body" for size in (256, 1 << 19)])


def create_guarantee_target() -> Target:
    """The server logs the guarantee that a site reports."""
    ledger = dp.Ledger(MemoryStore(), unit="client", epsilon=9, delta=1e-5)
    return Target(lambda data: str(wire.unpack(dp.Guarantee, data)), [wire.pack(ledger.spent)])


TARGETS: dict[str, Callable[[], Target]] = {
    "spec": partial(create_spec_target, _SPEC, _NO_PRIVACY),
    "private-spec": partial(create_spec_target, _PRIVATE_SPEC, _BUDGET),
    "site-call": partial(create_site_call_target, SCENARIO.threat),
    "session-site-call": partial(create_site_call_target, ONE_MESSAGE_SCENARIO.threat),
    "model-sum": create_model_sum_target,
    "flower-simulation-keys": create_simulation_keys_target,
    "roster-cache": partial(Target, unpack_roster, [pack_roster(SCENARIO.roster)]),
    "guarantee": create_guarantee_target,
    "flower-model": create_flower_model_target,
    "flower-node": create_node_identity_target,
    "nvflare-task": create_nvflare_task_target,
    "nvflare-task-reply": create_task_reply_target,
    "ddp-server-frame": partial(create_ddp_frame_target, 0),
    "ddp-client-frame": partial(create_ddp_frame_target, 1),
    "ddp-handshake": partial(Target, partial(wire.unpack, gloo._Handshake), [wire.pack(gloo._Handshake("a", 1))]),
}
