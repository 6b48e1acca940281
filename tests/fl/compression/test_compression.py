"""Compression in the trainer: upload sizes, masks, the quantization scale, error feedback and sub-networks."""

import asyncio
import copy

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from secagg import Client, InputError, Layout, MalformedMessage, PolicyViolation, RoundAborted, Update
from secagg.crypto.primitives import sha256
from secagg.fl import Federation, SitePolicy, load_config
from secagg.fl.compression.feedback import ErrorFeedback
from secagg.fl.compression.mask import compute_mask, open_trainable_model
from secagg.fl.compression.subnetwork import select_units
from secagg.fl.model_serialization import serialize_model
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.plaintext import PlaintextClient, create_plaintext_server
from secagg.fl.rounds.requests import PlaintextRequest
from secagg.fl.rounds.train import CompressionParams, Context, RoundConfig
from secagg.fl.simulation import SimulatedSite, load_configured_task
from tests.support.docs import run_page

PLAINTEXT = "security.secure_aggregation.enabled=false"
CLIENT_DP = "security.differential_privacy={enabled: true, noise_multiplier: 0.2, l2_norm_clip: 0.5}"
RECORD_DP = "security.differential_privacy={enabled: true, noise_multiplier: 0.5, unit: record, sampling_rate: 0.1}"
POWER_OF_CHOICE = ("aggregation.selection=PowerOfChoice", "aggregation.fraction_fit=0.8")
GROUPS = ("aggregation.algorithm=Median", "simulation.sites=12", "security.secure_aggregation.colluders=1")


def make_federation(compression, *overrides, rounds=6, site_type=SimulatedSite):
    defaults = [f"aggregation.num_rounds={rounds}", "simulation.dropout_rate=0", "simulation.alpha=5"]
    if RECORD_DP not in overrides:
        defaults.append("local_training.epochs=2")
    config = load_config(None, [f"compression={{{compression}}}", *defaults, *overrides])
    return Federation(config, load_configured_task(config), site_type=site_type)


def run_federation(federation):
    return asyncio.run(federation.run())


def compute_compression_ratio(summary):
    """Return the median ratio of the float32 model's size to a site's bytes, all protocol messages included."""
    return np.median([4 * 9610 * len(record.included) / record.bytes_in for record in summary.history])


class ConstantSite(SimulatedSite):
    """Its change is `magnitude` in every value. `followed_digests` holds each round's `follows`."""

    magnitude = 0.01
    followed_digests = ()

    def train_model(self, round_config):
        self.followed_digests += (round_config.compression.follows,)
        counts = {"counters": np.zeros(0, np.int64), "steps": np.array(1000), "loss": np.array(0)}
        return counts | {"update": np.full(9610, self.magnitude, np.float32), "statistics": np.zeros(0)}


def flatten_model(model):
    return ModelState.from_module(model).flatten_floats()


def measure_model_change(federation):
    initial_values = flatten_model(federation.coordinator.task.model)
    run_federation(federation)
    return flatten_model(federation.coordinator.task.model) - initial_values


@pytest.mark.parametrize(
    ("compression", "overrides", "min_ratio"),
    [
        ("bits: 16", (), 1.8),
        ("bits: 8", POWER_OF_CHOICE, 3.5),
        ("bits: 8, keep: 0.2", ("aggregation.algorithm=FedNova",), 11),
        ("bits: 8, keep: 0.5", GROUPS, 6),
        ("bits: 8, federated_dropout: 0.5", ("aggregation.algorithm=FedProx",), 6),
        ("bits: 16, keep: 0.5", (CLIENT_DP,), 3.3),
        ("threshold: 0.02", (PLAINTEXT,), 3),
    ],
)
def test_compressed_training_converges_with_fewer_bytes(compression, overrides, min_ratio):
    summary = run_federation(make_federation(compression, *overrides))
    assert summary.accuracy > (0.6 if CLIENT_DP in overrides else 0.75)
    assert compute_compression_ratio(summary) > min_ratio


def test_pruning_gives_sparse_accurate_model():
    federation = make_federation("prune: 0.7, bits: 8", "aggregation.server_momentum=0.3")
    summary = run_federation(federation)
    for layer in federation.coordinator.task.model[::2]:
        assert (layer.weight == 0).float().mean() == pytest.approx(0.7, abs=0.01)
    assert summary.accuracy > 0.75
    assert summary.history[-1].bytes_in < summary.history[0].bytes_in / 2.5


def test_record_level_dp_sends_and_changes_only_the_mask():
    federation = make_federation("keep: 0.25", RECORD_DP, rounds=1)
    mask = compute_mask(federation.coordinator.task.model, CompressionParams(keep=0.25), 1)
    change = measure_model_change(federation)
    assert not change[~mask].any()
    assert change[mask].astype(bool).mean() > 0.99
    assert not federation.coordinator.config.has_error_feedback


@pytest.mark.parametrize("record_counts", [(10,) * 5, (20, 500, 30_000, 2_000_000, 10_000_000)])
@pytest.mark.parametrize("magnitude", [0, 1e-4, 5])
def test_clip_adapts_to_any_weights_and_magnitudes(record_counts, magnitude):
    federation = make_federation("bits: 8", rounds=1, site_type=ConstantSite)
    for index, (site, count) in enumerate(zip(federation.sites.values(), record_counts, strict=True)):
        site.data = range(count)
        site.magnitude = magnitude * (index + 1)
    expected = magnitude * np.average(range(1, 6), weights=record_counts)
    change = measure_model_change(federation)
    assert change.mean() == pytest.approx(expected, rel=0.02)
    assert change.std() <= 0.25 * expected
    assert federation.coordinator.progress.arrays["clip"] > 0


@pytest.mark.parametrize("stale_clip", [1e-3, 1e5])
def test_sum_with_stale_clip_is_discarded(stale_clip):
    federation = make_federation("bits: 8", rounds=1, site_type=ConstantSite)
    federation.coordinator.progress.arrays["clip"] = np.array([stale_clip])
    change = measure_model_change(federation)
    assert change.mean() == pytest.approx(0.01, rel=0.02)
    assert change.std() < 0.002


def test_round_aborts_if_clip_does_not_converge():
    class OscillatingSite(ConstantSite):
        def train_model(self, round_config):
            self.magnitude = 1e-6 if self.magnitude > 1e-3 else 1
            return super().train_model(round_config)

    with pytest.raises(RoundAborted, match="no scale fits"):
        run_federation(make_federation("bits: 8", "aggregation.max_retries=0", site_type=OscillatingSite))


@pytest.mark.parametrize(("feedback", "min_rounds", "max_rounds"), [("true", 5, 8), ("false", 2, 2)])
def test_error_feedback_delivers_unsent_values(feedback, min_rounds, max_rounds):
    federation = make_federation(f"keep: 0.25, error_feedback: {feedback}", rounds=8, site_type=ConstantSite)
    delivered_round_counts = np.rint(measure_model_change(federation)[128:8320] / 0.01)  # the first weight matrix
    assert (delivered_round_counts.min(), delivered_round_counts.max()) == (min_rounds, max_rounds)


@pytest.mark.parametrize(
    ("restarted_count", "expected_follows"), [(1, [False, True, False, True]), (3, [False, False, True, True])]
)
def test_error_feedback_resets_after_dropout_or_abort(restarted_count, expected_follows):
    class RestartedSite(ConstantSite):
        def compute_update(self, client, context):
            if Context.unpack(context).round_config.round == 2 and int(self.identity.name[-1]) < restarted_count:
                self._training_rounds._feedback = ErrorFeedback()
            return super().compute_update(client, context)

    federation = make_federation("keep: 0.25", rounds=4, site_type=RestartedSite)
    history = run_federation(federation).history
    assert "site-0" not in history[1].included
    assert len(history[-1].included) == 5
    assert bool(history[1].aborted) == (restarted_count == 3)
    digests = federation.sites["site-4"].followed_digests
    assert [bool(follows) for follows in [digests[0], *digests[-3:]]] == expected_follows


def test_remainder_is_used_once_and_only_in_next_round():
    feedback = ErrorFeedback()
    next_round = CompressionParams(follows=sha256(b"first").hex())
    model = nn.Linear(1, 1)
    initial_values = flatten_model(model)
    for compression in (next_round, CompressionParams(), None):
        sent_values = feedback.split_change(
            np.array([1.0, 2.0]), np.array([True, False]), CompressionParams(feedback=True), b"first"
        )
        assert sent_values.tolist() == [1]
        remainder = feedback.take_remainder(compression)
        if remainder:
            remainder.add_to_model(model, is_pruned=False)
        assert (remainder is not None) == (compression is next_round)
        with pytest.raises(PolicyViolation, match="does not have it"):
            feedback.take_remainder(next_round)
        np.testing.assert_allclose(flatten_model(model) - initial_values, [0, 2], atol=1e-6)


@pytest.mark.parametrize("round_fields", [{"training": {"weight_decay": 1}}, {"factors": {"site-0": 0.5}}])
def test_site_refuses_remainder_with_weight_decay_or_factors(round_fields):
    site = make_federation("keep: 0.5").sites["site-0"]
    site.policy = site.policy.model_copy(update={"allow_reweighting": True})
    round_config = RoundConfig.model_validate(
        {"round": 2, "training": {}, "reduction": {"follows": "0" * 64}} | round_fields
    )
    with pytest.raises(PolicyViolation, match="left alone"):
        site.compute_update(None, Context(round_config, b"").pack())
    assert not make_federation("keep: 0.5", "local_training.weight_decay=0.1").coordinator.config.has_error_feedback


def test_site_policy_controls_compression():
    federation = make_federation("bits: 8")
    site = federation.sites["site-0"]
    round_config = RoundConfig(round=1, training={"epochs": 1}, compression=CompressionParams(threshold=1))
    context = Context(round_config, serialize_model(site.task.model)).pack()
    client = Client(site.identity, site.roster, site.store)
    with pytest.raises(PolicyViolation, match="plaintext only"):
        site.compute_update(client, context)
    site.policy = SitePolicy()
    with pytest.raises(PolicyViolation, match="allow_compression"):
        site.compute_update(client, context)
    assert "quantized" not in [encoding.kind for encoding in site.policy.create_round_policy(site.store).encodings]
    site_policy = SitePolicy(allow_compression=True, privacy={"unit": "client", "epsilon": 1})
    round_policy = site_policy.create_round_policy(site.store)
    assert [encoding.kind for encoding in round_policy.encodings] == ["client-level-dp", "client-level-dp-16"]


def test_subnetwork_is_smaller_and_changes_only_masked_values():
    torch.manual_seed(0)
    features = nn.Sequential(
        nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()
    )
    model = nn.Sequential(features, nn.Linear(72, 10), nn.Tanh(), nn.Linear(10, 3))
    compression = CompressionParams(dropout=0.5)
    inputs = torch.randn(6, 1, 8, 8)
    initial_values = flatten_model(model)
    mask = compute_mask(model, compression, 1)
    masked_model = copy.deepcopy(model)
    for layer, selection in select_units(masked_model, 0.5, 1).items():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= torch.zeros(layer.in_features).index_fill(0, selection.columns, 2)
    with open_trainable_model(model, compression, 1) as subnetwork:
        shapes = [tuple(parameter.shape) for parameter in subnetwork.parameters() if parameter.ndim > 1]
        assert shapes == [(4, 1, 3, 3), (5, 36), (3, 5)]
        outputs = subnetwork(inputs)
        torch.testing.assert_close(outputs, masked_model(inputs))
        outputs.square().sum().backward()
        torch.optim.SGD(subnetwork.parameters(), 1).step()
    is_changed = flatten_model(model) != initial_values
    assert (is_changed[:-16] == mask).all()
    assert is_changed[-16:].sum() == 8
    assert ModelState.from_module(model).flatten_counters() == [1]
    assert (compute_mask(model, compression, 2) != mask).any()


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Linear(4, 4)], "hidden"),
        ([nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)], "through LayerNorm"),
        ([nn.Conv1d(4, 4, 1), nn.Linear(4, 4)], "into Linear"),
        ([nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1, groups=2)], "grouped"),
        ([nn.Linear(4, 4)] * 2, "tied"),
    ],
)
def test_federated_dropout_rejects_unsupported_network(layers, cause):
    with pytest.raises(InputError, match=cause):
        select_units(nn.Sequential(*layers), 0.5, 1)


@pytest.mark.parametrize(
    ("compression", "overrides", "reason"),
    [
        ("bits: 4", (), "8 or 16"),
        ("threshold: 0.1", (), "plaintext only"),
        ("bits: 8", (PLAINTEXT,), "secure sum"),
        ("bits: 8", (CLIENT_DP,), "cannot hold the noise"),
        ("bits: 16", (RECORD_DP,), "too coarse"),
        ("federated_dropout: 0.5", (RECORD_DP,), "no local training"),
        ("keep: 0.5, error_feedback: true", (RECORD_DP,), "did not sample"),
        ("keep: 0.5, error_feedback: true", POWER_OF_CHOICE, "same sites"),
        ("bits: 8, error_feedback: true", (), "set one of them"),
        ("prune: 0.5, federated_dropout: 0.5", (), "choose one"),
        ("bits: 8", ("simulation.sites=64",), "at most 63"),
        ("bits: 8", ("simulation.sites=64", *POWER_OF_CHOICE), "at most 63"),
    ],
)
def test_unsound_compression_is_rejected_with_reason(compression, overrides, reason):
    with pytest.raises(InputError, match=reason):
        make_federation(compression, *overrides)


def test_sparse_plaintext_update_round_trips_and_validates_indices():
    values = {"update": np.eye(1000, dtype=np.float32)[999]}
    server = create_plaintext_server(list("abcde"), Layout.of(values), is_noisy=False)
    reply = PlaintextClient(PlaintextRequest(is_noisy=False)).receive(b"", Update(values))
    for name in "abcd":
        server.receive(name, reply)
    out_of_range = safetensors.numpy.load(reply) | {"__positions__": np.array([1000])}
    with pytest.raises(MalformedMessage):
        server.receive("e", safetensors.numpy.save(out_of_range))
    assert len(reply) < 300
    assert (server.advance()["a"].values["update"] == values["update"]).all()


def test_documentation_examples_run():
    page = run_page("docs/compression.md")
    assert np.abs(page["aggregate"].mean - np.mean(page["inputs"], axis=0)).max() < page["aggregate"].error_bound < 1
