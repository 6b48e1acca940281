import os
import shutil
import struct
import subprocess
import sys

import pytest
import torch

from tests.support.flower_federation import (
    WEIGHTS,
    Federation,
    create_client_app,
    create_initial_model,
    create_record,
    create_reply,
    train_model,
)
from tests.support.flower_grid import FIRST_NODE_ID, LocalGrid, create_sites, serialize_messages

# isort: split
import numpy as np
from flwr.app import Array, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg

from secagg import InputError, PlanError, Policy, ProtocolViolation, RoundAborted, ThreatModel
from secagg.dp import Ledger, PrivatePolicy, SqliteStore
from secagg.dp.budget.overruns import Overruns, read_overruns
from secagg.fl.adapters.flower import SecureGrid, SecureMod
from secagg.fl.adapters.flower.envelope import RECORD_KEY, pack_envelope, unpack_envelope
from secagg.fl.adapters.host import aggregator, roster_cache
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec, MetricSpec
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.keyfiles import load_roster, save_roster
from tests.support.docs import run_page

MARKER = 0.7182818284590452


@pytest.fixture(autouse=True)
def freeze_clock(monkeypatch):
    monkeypatch.setattr("secagg.fl.adapters.flower.mod.Clock", StoppedClock)


@pytest.mark.parametrize("name", ["FedAvg", "FedAdam", "FedAvgM", "FedYogi", "FedAdagrad", "FedProx"])
def test_strategy_result_matches_plaintext_run(tmp_path, name):
    federation = Federation(tmp_path)
    strategy = getattr(strategies, name)(fraction_evaluate=0.0)
    secure_grid = federation.create_secure_grid(strategy, train_metrics={"loss": 1e13, "recall": [1, 1]})
    actual = strategy.start(secure_grid, create_initial_model(), num_rounds=2)
    plaintext_grid = LocalGrid(
        create_client_app(train_model), [federation.get_node_config(site_index) for site_index in range(5)]
    )
    expected = getattr(strategies, name)(fraction_evaluate=0.0).start(
        plaintext_grid, create_initial_model(), num_rounds=2
    )
    for key, array in expected.arrays.items():
        np.testing.assert_allclose(actual.arrays[key].numpy(), array.numpy(), rtol=1e-12, atol=2e-6, strict=True)
    for key, value in expected.train_metrics_clientapp[2].items():
        assert actual.train_metrics_clientapp[2][key] == pytest.approx(value, rel=1e-12)


def test_edge_case_tensors_keep_values_and_shapes(tmp_path):
    arrays = {"half": np.float16([0.5]), "empty": np.zeros((0, 2)), "flag": True, "mask": np.float32([-np.inf, -3e38])}
    federation = Federation(
        tmp_path, lambda message, _: create_reply(message, create_record(**arrays, steps=30), {"num-examples": 3})
    )
    [reply] = federation.create_secure_grid().send_and_receive(
        federation.create_messages("train.finetune", create_record(**arrays, steps=0))
    )
    assert list(reply.content["arrays"]) == [*arrays, "steps"]
    for name, array in {**arrays, "flag": 1.0, "steps": 30.0}.items():
        np.testing.assert_array_equal(reply.content["arrays"][name].numpy(), array, strict=True)


@pytest.mark.parametrize("message_type", ["train", "train.finetune", "evaluate"])
def test_replies_contain_no_plaintext_marker(tmp_path, message_type):
    def reply_with_markers(message, context):
        reply = create_reply(
            message, create_record(w=np.full(9, MARKER)), {"num-examples": 76_543_210, "a": MARKER, "b": MARKER}
        )
        reply.content["notes"] = ConfigRecord({"patient": "Jane Roe"})
        return reply

    federation = Federation(tmp_path, reply_with_markers)
    model = create_record(w=np.zeros(9))
    markers = [struct.pack("<d", MARKER), bytes.fromhex("d4d3ff48"), b"Jane Roe"]  # the second is protobuf's count
    plaintext = b"".join(serialize_messages([reply_with_markers(federation.create_messages()[0], None)]).values())
    assert all(marker in plaintext for marker in markers)
    secure_grid = federation.create_secure_grid(
        train_metrics={"a": 1}, evaluate_metrics={"a": 1}, weight_range=(1, 10**8)
    )
    [reply] = secure_grid.send_and_receive(federation.create_messages(message_type, model))
    assert dict(reply.content["metrics"]) == {"num-examples": 5 * 76_543_210, "a": pytest.approx(MARKER)}
    assert not any(marker in federation.serialize_replies() for marker in [*markers, struct.pack("<q", 76_543_210)])


def raise_error(message, error_type=ValueError):
    raise error_type("Jane Roe")


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        (raise_error, "Jane Roe"),
        (lambda message: raise_error(message, ProtocolViolation), "Jane Roe"),
        (lambda message: Message(Error(2, "Jane Roe"), reply_to=message), "Jane Roe"),
        (lambda message: create_reply(message, create_initial_model(), {"num-examples": 0, "loss": 0}), "weight"),
        (
            lambda message: create_reply(message, create_initial_model(), {"num-examples": 1, "loss": 2e13}),
            "metric 'loss'",
        ),
        (lambda message: create_reply(message, create_record(steps=1), {}), "tensor 'w'"),
        (lambda message: create_reply(message, create_record(w=np.zeros(3), steps=1), {}), "shape (3,)"),
        (
            lambda message: create_reply(
                message, create_record(w=np.full((2, 3), np.nan), steps=10**9), {"num-examples": 1, "loss": 0}
            ),
            "NaN",
        ),
    ],
)
def test_failing_site_drops_out_without_sending_cause(tmp_path, caplog, fault, expected_text):
    federation = Federation(
        tmp_path,
        lambda message, context: train_model(message, context) if context.node_id > FIRST_NODE_ID else fault(message),
    )
    secure_grid = federation.run_training_round(train_metrics={"loss": 1e13})
    assert secure_grid.included == ["site-1", "site-2", "site-3", "site-4"]
    assert expected_text in caplog.text
    assert federation.get_error_reasons() == [
        "the app failed, or its reply is outside the round's bounds; the site's log has the cause"
    ]


@pytest.mark.parametrize("message_type", ["train", "train.finetune", "evaluate", "query"])
def test_site_rejects_plaintext_messages(tmp_path, message_type):
    app_calls = []
    federation = Federation(tmp_path, lambda *call: app_calls.append(call))
    federation.send_and_receive(federation.create_messages(message_type))
    assert not app_calls
    assert ["in plaintext" in reason for reason in federation.get_error_reasons()] == [True] * 5


def test_plaintext_evaluation_requires_opt_in_and_no_budget(tmp_path):
    federation = Federation(tmp_path, mod=SecureMod(plain=["evaluate"]))
    del federation.get_node_config(0)["secagg-privacy"]
    federation.get_node_config(0).update({"secagg-epsilon": 1, "secagg-delta": 1e-5, "secagg-step-seconds": 60})
    replies = federation.create_secure_grid().send_and_receive(federation.create_messages("evaluate"))
    assert [reply.has_error() or reply.content["metrics"]["num-examples"] for reply in replies] == [True, *WEIGHTS[1:]]
    with pytest.raises(InputError, match="plain"):
        SecureMod(plain=["train"])


@pytest.mark.parametrize(
    "change",
    [
        lambda message, context: message.content["config"].update(lr=0.2),
        lambda message, context: message.content["arrays"].update(steps=Array(np.asarray(7 + 10**9))),
        lambda message, context: message.content.update(hint=MetricRecord({"x": 1})),
        lambda message, context: context.run_config.update(epochs=2),
        lambda message, context: setattr(message.metadata, "message_type", "train.finetune"),
    ],
)
def test_site_with_different_context_does_not_upload(tmp_path, change):
    def modify_message(message, context, call_next):
        if context.node_id == FIRST_NODE_ID and "arrays" in message.content:
            change(message, context)
        return call_next(message, context)

    def record_training(message, context):
        trained_node_ids.append(context.node_id)
        return create_reply(message, message.content["arrays"], {"num-examples": 1})

    trained_node_ids = []
    federation = Federation(tmp_path, record_training, interceptor=modify_message)
    federation.nodes[FIRST_NODE_ID].run_config = dict(federation.context.run_config)
    federation.run_training_round()
    assert ["another context" in reason for reason in federation.get_error_reasons()] == [True]
    assert len(trained_node_ids) == 4
    assert FIRST_NODE_ID not in trained_node_ids
    assert "client" not in unpack_envelope(federation.nodes[FIRST_NODE_ID].state)


def test_app_runs_once_and_replayed_message_is_rejected(tmp_path):
    app_calls = []
    replay_rejections = []

    def record_app_call(message, context):
        app_calls.append(list(message.content))
        return train_model(message, context)

    def replay_message(message, context, call_next):
        content = RecordDict(dict(message.content))
        stale_state = RecordDict(dict(context.state))
        reply = call_next(message, context)
        if unpack_envelope(content)["step"] in (b"advertise", b"confirm", b"unmask"):
            state = context.state
            message.content = content
            context.state = stale_state
            replay_rejections.append(call_next(message, context).has_error())
            context.state = state
        return reply

    federation = Federation(tmp_path, record_app_call, interceptor=replay_message)
    federation.run_training_round()
    assert app_calls == [["arrays", "config"]] * 5
    assert replay_rejections == [True] * 15


def test_new_run_reuses_stores_with_new_node_ids(tmp_path):
    federation = Federation(tmp_path)
    federation.run_training_round()
    for node_id, context in list(federation.nodes.items()):
        context.node_id = 100 - node_id
        context.state = RecordDict()
        federation.nodes[100 - node_id] = federation.nodes.pop(node_id)
    secure_grid = federation.run_training_round()
    assert len(secure_grid.included) == 5


def test_site_parses_its_roster_again_only_if_the_file_changes(tmp_path, monkeypatch):
    loaded_paths = []
    monkeypatch.setattr(roster_cache, "load_roster", lambda path: loaded_paths.append(path) or load_roster(path))
    federation = Federation(tmp_path)
    secure_grid = federation.run_training_round()
    assert len(loaded_paths) == 5
    save_roster(federation.roster_path, load_roster(Federation(tmp_path / "other").roster_path))
    with pytest.raises(RoundAborted):
        secure_grid.send_and_receive(federation.create_messages())
    assert len(loaded_paths) == 10


def test_app_that_stores_server_records_cannot_replace_the_cached_roster(tmp_path):
    def store_records(message, context):
        context.state.update(message.content)
        return train_model(message, context)

    federation = Federation(tmp_path, store_records)
    secure_grid = federation.create_secure_grid()
    secure_grid.send_and_receive(federation.create_messages())
    cache = dict(federation.nodes[FIRST_NODE_ID].state["secagg-roster"])
    other_roster = load_roster(Federation(tmp_path / "other").roster_path)
    messages = federation.create_messages()
    messages[0].content["secagg-roster"] = ConfigRecord(cache | {"roster": roster_cache.pack_roster(other_roster)})
    secure_grid.send_and_receive(messages)
    assert len(secure_grid.included) == 5
    assert dict(federation.nodes[FIRST_NODE_ID].state["secagg-roster"]) == cache


def test_node_with_unknown_key_cannot_impersonate_site(tmp_path):
    federation = Federation(tmp_path)
    other_federation = Federation(tmp_path / "other")
    federation.nodes[99] = other_federation.nodes[FIRST_NODE_ID]
    federation.nodes[99].node_id = 99
    secure_grid = federation.run_training_round()
    assert len(secure_grid.included) == 5


def test_excess_dropouts_abort_training_and_skip_evaluation(tmp_path):
    federation = Federation(
        tmp_path,
        lambda message, context: train_model(message, context) if context.node_id > 3 else raise_error(message),
    )
    secure_grid = federation.create_secure_grid(evaluate_metrics={"loss": 1e13})
    with pytest.raises(RoundAborted, match=r"(?s)3 answered, 4 needed.*site-1 failed at step upload"):
        secure_grid.send_and_receive(federation.create_messages())
    assert secure_grid.model == create_initial_model()
    assert secure_grid.send_and_receive(federation.create_messages("evaluate")) == []


def test_site_policy_applies_under_budget(tmp_path):
    federation = Federation(tmp_path, mod=SecureMod(Policy(colluders=2)), epsilon=8.0)
    with pytest.raises(RoundAborted, match="the policy requires 2"):
        federation.run_training_round(clip=1, noise_multiplier=1)
    secure_grid = federation.run_training_round(clip=1, noise_multiplier=1, threat=ThreatModel(colluders=2))
    assert secure_grid.spent["site-0"].colluders == 2


def test_dp_clips_change_and_omits_counters(tmp_path):
    def shift_weights(message, context):
        model = message.content["arrays"]
        return create_reply(
            message, create_record(w=model["w"].numpy() + np.array([30, 40]), steps=10**6), {"num-examples": 50_000}
        )

    federation = Federation(tmp_path, shift_weights, epsilon=100.0)
    strategy = FedAvg(fraction_evaluate=0.0)
    secure_grid = federation.create_secure_grid(strategy, clip=1.0, noise_multiplier=0.2)
    result = strategy.start(secure_grid, create_record(w=[100.0, 200.0], steps=7), num_rounds=2)
    np.testing.assert_allclose(result.arrays["w"].numpy(), [101.2, 201.6], atol=0.5)  # 7 deviations of the noise
    assert result.arrays["steps"].numpy() == 7


@pytest.mark.parametrize(
    ("layer", "variance_index"),
    [(torch.nn.BatchNorm1d(64), 5), (torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.LayerNorm(64)), None)],
    ids=["BatchNorm", "LayerNorm"],
)
def test_dp_keeps_only_variances_nonnegative_in_list_of_arrays(tmp_path, layer, variance_index):
    tensors = torch.nn.Sequential(torch.nn.Linear(3, 64), layer).state_dict().values()
    model = {str(index): tensor.numpy() for index, tensor in enumerate(tensors)}
    federation = Federation(tmp_path, lambda message, _: create_reply(message, create_record(**model), {}), epsilon=8.0)
    [reply] = federation.create_secure_grid(clip=10.0, noise_multiplier=2.0, constants=[]).send_and_receive(
        federation.create_messages(model=create_record(**model))
    )
    minima = [reply.content["arrays"][str(index)].numpy().min() for index in range(6)]
    assert [minimum >= 0 for minimum in minima] == [index == variance_index for index in range(6)]


@pytest.mark.parametrize(
    ("options", "last_values"),
    [({}, [1.0]), ({"clip": 4.1, "noise_multiplier": 0.2, "constants": []}, [0.0, 0.1])],
    ids=["without DP", "positive after the first round"],
)
def test_last_vector_that_is_no_variance_may_become_negative(tmp_path, options, last_values):
    def train(message, _):
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        arrays["3"] = arrays["3"] - (0.2 if options else 1.1)
        return create_reply(message, create_record(**arrays), {"num-examples": 1})

    federation = Federation(tmp_path, train, epsilon=100.0 if options else None)
    secure_grid = federation.create_secure_grid(**options)
    for value in last_values:
        model = create_record(**{str(index): np.full(400, value) for index in range(4)})
        [reply] = secure_grid.send_and_receive(federation.create_messages(model=model))
    assert reply.content["arrays"]["3"].numpy().mean() == pytest.approx(-0.1, abs=0.07)  # 6 deviations of the noise


@pytest.mark.parametrize("variance_name", ["bn.running_var", "bn/moving_variance"])
def test_dp_adds_noise_and_keeps_variances_nonnegative(tmp_path, variance_name):
    model = {"w": np.zeros(10_000), variance_name: np.full(100, 0.01)}
    federation = Federation(tmp_path, lambda message, _: create_reply(message, create_record(**model), {}), epsilon=8.0)
    [reply] = federation.create_secure_grid(clip=1.0, noise_multiplier=2.0, constants=[]).send_and_receive(
        federation.create_messages(model=create_record(**model))
    )
    assert reply.content["arrays"]["w"].numpy().std() == pytest.approx(2 * (5 / 3) ** 0.5 / 5, rel=0.06)
    assert reply.content["arrays"][variance_name].numpy().min() >= 0


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        (raise_error, "Jane Roe"),
        (lambda message: raise_error(message, SystemExit), "Jane Roe"),
        (lambda message: Message(Error(2, "Jane Roe"), reply_to=message), "Jane Roe"),
        (lambda message: None, "NoneType"),
        (lambda message: create_reply(message, create_record(v=[9.0]), {}), "tensor 'w'"),
        (lambda message: create_reply(message, create_record(v=[9.0], w=np.zeros(3)), {}), "shape (3,)"),
        (lambda message: create_reply(message, create_record(v=[9.0], w=np.full(4000, "x")), {}), "Cannot cast"),
        (lambda message: create_reply(message, create_record(v=[9.0], w=np.full(4000, np.nan)), {}), "NaN or infinity"),
        (
            lambda message: create_reply(message, create_record(v=[9.0], w=np.full(4000, -np.inf)), {}),
            "NaN or infinity",
        ),
    ],
)
def test_failing_app_under_budget_uploads_noised_zeros_and_is_charged(tmp_path, caplog, fault, expected_text):
    federation = Federation(tmp_path, lambda message, _: fault(message), epsilon=100.0)
    secure_grid = federation.create_secure_grid(clip=1.0, noise_multiplier=0.2, constants=[])
    [reply] = secure_grid.send_and_receive(
        federation.create_messages(model=create_record(v=[3.0], w=np.full(4000, 3.0)))
    )
    assert len(secure_grid.included) == len(secure_grid.spent) == 5
    assert [Ledger.read(federation.open_store(site_index)).rounds for site_index in range(5)] == [1] * 5
    assert not federation.get_error_reasons()
    assert expected_text in caplog.text
    assert expected_text.encode() not in federation.serialize_replies()
    change = np.concatenate(reply.content["arrays"].to_numpy_ndarrays()) - 3
    assert abs(change).max() < 0.4  # 7.7 deviations of the noise
    assert change.std() == pytest.approx(0.2 * (5 / 3) ** 0.5 / 5, rel=0.08)


def test_budget_persists_after_its_settings_are_removed(tmp_path):
    federation = Federation(tmp_path, epsilon=5.0)
    federation.run_training_round(clip=1, noise_multiplier=1)
    for site_index in range(5):
        del (
            federation.get_node_config(site_index)["secagg-epsilon"],
            federation.get_node_config(site_index)["secagg-delta"],
        )
    with pytest.raises(RoundAborted, match="BudgetExhausted"):
        federation.run_training_round(clip=1, noise_multiplier=1)
    with pytest.raises(RoundAborted, match="the policy accepts client-level-dp"):
        federation.run_training_round()


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        ({"secagg_epsilon": 1}, "have 'secagg_epsilon'"),
        ({"secagg-store": 1}, "a path under secagg-store"),
        ({"secagg-identity": "absent.key"}, "absent.key"),
    ],
)
def test_invalid_settings_exclude_site(tmp_path, caplog, setting, expected_text):
    federation = Federation(tmp_path)
    for site_index in range(3):
        federation.get_node_config(site_index).update(setting)
    with pytest.raises(PlanError, match="settings or files are unusable"):
        federation.run_training_round()
    assert expected_text in caplog.text


@pytest.mark.parametrize(
    ("epsilon", "settings", "expected_reason"),
    [
        (None, {"secagg-epsilon": 1}, "both of"),
        (None, {"secagg-privacy": "client"}, 'expected "none"'),
        (None, {"secagg-step-seconds": 60}, "conflicts with secagg-step-seconds"),
        (8.0, {"secagg-privacy": "none"}, "conflicts with secagg-epsilon"),
        (8.0, {"secagg-step-seconds": 0}, "secagg-step-seconds must be"),
        (8.0, {"secagg-step-seconds": "60"}, "secagg-step-seconds must be"),
    ],
)
def test_invalid_privacy_settings_are_reported_to_the_server(tmp_path, epsilon, settings, expected_reason):
    federation = Federation(tmp_path, epsilon=epsilon)
    federation.get_node_config(0).update(settings)
    federation.send_and_receive(federation.create_messages())
    assert expected_reason in federation.get_error_reasons()[0]
    assert str(tmp_path).encode() not in federation.serialize_replies()


def test_privacy_none_cannot_replace_a_ledger(tmp_path):
    federation = Federation(tmp_path)
    Ledger(federation.open_store(0), unit="client", epsilon=1, delta=1e-5)
    federation.run_training_round()
    assert ["conflicts with the ledger" in reason for reason in federation.get_error_reasons()] == [True]


@pytest.mark.parametrize(
    ("unit", "settings", "expected_reason"),
    [
        ("client", {"secagg-step-seconds": 60}, None),
        ("client", {}, "`secagg-step-seconds=60`"),
        ("client", {"secagg-privacy": "none"}, "conflicts with the PrivatePolicy"),
        ("record", {"secagg-step-seconds": 60}, "unit='record'"),
    ],
)
def test_private_policy_of_the_mod_is_a_privacy_statement(tmp_path, unit, settings, expected_reason):
    ledger = Ledger(SqliteStore(tmp_path / "ledger.db"), unit=unit, epsilon=100, delta=1e-5)
    federation = Federation(tmp_path, mod=SecureMod(PrivatePolicy(ledger=ledger)))
    for index in range(5):
        del federation.get_node_config(index)["secagg-privacy"]
        federation.get_node_config(index).update(settings)
    secure_grid = federation.create_secure_grid(clip=1, noise_multiplier=1)
    if expected_reason is None:
        secure_grid.send_and_receive(federation.create_messages())
        assert ledger.account.rounds == 5
    else:
        with pytest.raises(PlanError, match=expected_reason):
            secure_grid.send_and_receive(federation.create_messages())


def test_site_is_excluded_after_crash_in_app(tmp_path):
    def copy_store_during_training(message, context):
        if context.node_id == FIRST_NODE_ID:
            shutil.copy(context.node_config["secagg-store"], crashed_store)
        return train_model(message, context)

    crashed_store = tmp_path / "crashed.db"  # as a process that was killed there leaves it
    federation = Federation(tmp_path, copy_store_during_training, epsilon=100.0)
    federation.run_training_round(clip=1, noise_multiplier=1)
    assert read_overruns(federation.open_store(0)) == Overruns()
    federation.get_node_config(0)["secagg-store"] = str(crashed_store)
    federation.run_training_round(clip=1, noise_multiplier=1)
    assert ["left a study" in reason for reason in federation.get_error_reasons()] == [True]
    assert read_overruns(SqliteStore(crashed_store)) == Overruns(uncovered_count=1, exceeded_seconds=60.0)


def test_late_step_is_recorded_once(tmp_path):
    def train_slowly(message, context):
        clock.get_time = lambda: 61.0
        return train_model(message, context)

    clock = StoppedClock()
    federation = Federation(tmp_path, train_slowly, SecureMod(clock=clock), epsilon=8.0)
    federation.run_training_round(clip=1, noise_multiplier=1)
    overruns = [read_overruns(federation.open_store(index)) for index in range(5)]
    assert [site_overruns for site_overruns in overruns if site_overruns != Overruns()] == [
        Overruns(uncovered_count=1, exceeded_seconds=60.0)
    ]


def test_malformed_upload_request_is_rejected_before_app_runs(tmp_path):
    def truncate_upload_request(message, context, call_next):
        fields = unpack_envelope(message.content)
        if "task" in fields:
            message.content[RECORD_KEY] = pack_envelope(**fields | {"message": fields["message"][:-1]})
        return call_next(message, context)

    app_calls = []
    federation = Federation(
        tmp_path, lambda *call: app_calls.append(call), interceptor=truncate_upload_request, epsilon=8.0
    )
    with pytest.raises(RoundAborted, match="MalformedMessage"):
        federation.run_training_round(clip=1, noise_multiplier=1)
    assert not app_calls


@pytest.mark.parametrize(
    ("epsilon", "metric", "bound", "expected_reason"),
    [
        (8.0, MetricSpec("loss", (), struct.pack("<d", 1)), 1.0, "sends no metrics"),
        (None, MetricSpec("loss", (), struct.pack("<d", 1)), 1e9, "not the announced bound"),
        (None, MetricSpec("loss", (), struct.pack("<d", 0)), 65536.0, "positive, finite bound"),
        (None, MetricSpec("loss", (2,), struct.pack("<d", 1)), 65536.0, "positive, finite bound"),
    ],
)
def test_invalid_metrics_are_rejected_before_app_runs(tmp_path, monkeypatch, epsilon, metric, bound, expected_reason):
    app_calls = []
    federation = Federation(tmp_path, lambda *call: app_calls.append(call), epsilon=epsilon)
    monkeypatch.setattr(aggregator, "AggregationSpec", lambda *fields: AggregationSpec(*fields[:3], (metric,), bound))
    options = {"clip": 1, "noise_multiplier": 1} if epsilon else {}
    with pytest.raises(RoundAborted, match=expected_reason):
        federation.run_training_round(**options)
    assert not app_calls


def run_rounds(federation, model, round_count, **options):
    """Return the last model, and each round's upload in bytes for each value of "w" and included site."""
    secure_grid = federation.create_secure_grid(**options)
    sizes = []
    for _ in range(round_count):
        federation.replies.clear()
        [reply] = secure_grid.send_and_receive(federation.create_messages(model=model))
        model = reply.content["arrays"]
        sizes.append(len(federation.serialize_replies()) / len(secure_grid.included) / model["w"].numpy().size)
    return {name: array.numpy() for name, array in model.items()}, sizes


def create_shifting_app(get_shift, weights=(50, 50, 50, 50, 50_000)):
    def train(message, context):
        model = {name: array.numpy() for name, array in message.content["arrays"].items()}
        site_index = context.node_config["partition-id"]
        model["w"] = model["w"] + get_shift(round(float(model["round"])), site_index)
        model["round"] = model["round"] + 1
        model["variance"] = model["variance"] + 30_000.25
        return create_reply(message, create_record(**model), {"num-examples": weights[site_index]})

    return train


SHIFTED_MODEL = {"w": np.zeros(50_000), "round": 0, "variance": 1.0}


def test_default_uploads_take_four_bytes_from_the_second_round(tmp_path):
    federation = Federation(tmp_path, create_shifting_app(lambda *_: 1e-3 / 3))
    model, sizes = run_rounds(federation, create_record(**SHIFTED_MODEL), 3)
    assert sizes[0] > 8 and max(sizes[1:]) < 4.1
    assert abs(model["w"] - 1e-3).max() < 1e-9 and model["variance"] == 90_001.75


def test_sudden_large_change_is_repeated_in_wide_lanes(tmp_path):
    federation = Federation(tmp_path, create_shifting_app(lambda round_index, _: [1e-4, 5000][round_index]))
    model, sizes = run_rounds(federation, create_record(**SHIFTED_MODEL), 2)
    assert round(sizes[1]) == 4 + 8
    assert abs(model["w"] - 5000.0001).max() < 1e-9


def test_dropout_of_heavy_site_keeps_the_precision(tmp_path):
    def get_shift(round_index, site_index):
        return np.nan if (round_index, site_index) == (1, 4) else 0.1

    model, sizes = run_rounds(Federation(tmp_path, create_shifting_app(get_shift)), create_record(**SHIFTED_MODEL), 2)
    assert round(sizes[1]) == 4 + 8
    assert abs(model["w"] - 0.2).max() < 1e-8


def test_stated_precision_keeps_wide_lanes(tmp_path):
    federation = Federation(tmp_path, create_shifting_app(lambda *_: 0.1, [100] * 5))
    model, sizes = run_rounds(federation, create_record(**SHIFTED_MODEL), 2, precision=1e-12, weight_range=(100, 100))
    assert round(sizes[1]) == 8 and abs(model["w"] - 0.2).max() < 2e-12


def echo_model(message, _):
    return create_reply(message, message.content["arrays"], {"num-examples": 1})


def test_low_precision_halves_the_training_upload_only(tmp_path):
    def return_constants(message, context):
        return create_reply(message, create_record(w=np.full(50_000, 1e-4)), {"num-examples": 100, "loss": 1e-5})

    federation = Federation(tmp_path, return_constants)
    model = create_record(w=np.zeros(50_000))
    traffic_sizes = []
    for low_precision in (False, True):
        federation.replies.clear()
        options = {"bound": 8, "weight_range": (100, 100), "evaluate_metrics": {"loss": 1000}}
        secure_grid = federation.create_secure_grid(low_precision=low_precision, **options)
        [reply] = secure_grid.send_and_receive(federation.create_messages(model=model))
        traffic_sizes.append(len(federation.serialize_replies()))
        assert abs(reply.content["arrays"]["w"].numpy() - 1e-4).max() <= secure_grid.error_bound <= 8 * 2**-22
    assert traffic_sizes[0] - traffic_sizes[1] == pytest.approx(5 * 4 * 50_000, rel=0.01)
    [reply] = secure_grid.send_and_receive(federation.create_messages("evaluate", model))
    assert reply.content["metrics"]["loss"] == pytest.approx(1e-5, rel=1e-6)


@pytest.mark.parametrize(
    "strategy",
    [
        *(getattr(strategies, name)() for name in ("Krum", "MultiKrum", "Bulyan", "FedMedian", "FedTrimmedAvg")),
        strategies.FedXgbBagging(),
        strategies.QFedAvg(0.1),
        strategies.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 5),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_grid_rejects_strategies_that_need_individual_updates(tmp_path, strategy):
    with pytest.raises(InputError, match=f"^{type(strategy).__name__} "):
        Federation(tmp_path).create_secure_grid(strategy)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"clip": 1}, "both clip and noise_multiplier"),
        ({"clip": 1, "noise_multiplier": 1, "train_metrics": {"loss": 1}}, "sites send no metrics"),
        ({"low_precision": True}, "set a lower bound"),
        ({"precision": 1e-9, "clip": 1, "noise_multiplier": 1}, "precision conflicts"),
        ({"precision": 0}, "precision must be"),
        ({"constants": "mask"}, "list of tensor names"),
        ({"train_metrics": ["loss"]}, "maximum absolute value"),
        ({"train_metrics": {"loss": 0}}, "bound of metric 'loss'"),
        ({"evaluate_metrics": {"num-examples": 100}}, "is the weight"),
    ],
)
def test_grid_rejects_invalid_options(tmp_path, options, expected_text):
    with pytest.raises(InputError, match=expected_text):
        Federation(tmp_path).create_secure_grid(**options)


def test_grid_rejects_inconsistent_or_pushed_training_messages(tmp_path):
    federation = Federation(tmp_path)
    with pytest.raises(InputError, match="same type, model and config"):
        federation.create_secure_grid().send_and_receive(
            federation.create_messages()[:4] + federation.create_messages(model=create_record(w=1.0))[4:]
        )
    with pytest.raises(InputError, match="send_and_receive"):
        federation.create_secure_grid().push_messages(federation.create_messages())
    assert not federation.replies


def test_envelope_accepts_only_bytes_of_any_size():
    for data in (b"", b"small", bytes(10**5)):
        assert unpack_envelope(RecordDict({RECORD_KEY: pack_envelope(message=data)})) == {"message": data}
    for invalid_record in (ConfigRecord({"message": "text"}), MetricRecord({"message": 1})):
        with pytest.raises(ProtocolViolation, match="no secagg field 'message'"):
            unpack_envelope(RecordDict({RECORD_KEY: invalid_record}))["message"]


def test_docs_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/flower.md", initial_arrays=create_initial_model())
    page["client_app"].train()(
        lambda message, _: create_reply(message, create_initial_model(), {"num-examples": 5, "loss": 2.5})
    )
    page["client_app"].evaluate()(
        lambda message, _: create_reply(message, create_initial_model(), {"num-examples": 5, "accuracy": 0.75})
    )
    grid = LocalGrid(page["client_app"], create_sites(tmp_path))
    result = page["main"](grid, grid.context)
    assert result.evaluate_metrics_clientapp[3]["accuracy"] == pytest.approx(0.75)
    results = MetricRecord({"histogram": [1, 0, 2], "total": 0.5})
    page["client_app"].query()(lambda message, _: Message(RecordDict({"results": results}), reply_to=message))
    assert dict(page["query_main"](grid, grid.context)) == {
        "histogram": [5, 0, 10],
        "total": pytest.approx(2.5, abs=1e-4),
    }
    with monkeypatch.context() as patches:
        patches.setattr("secagg.fl.adapters.flower.simulation.is_simulation_runtime", lambda: True)
        grid = LocalGrid(page["client_app"], [{}] * 5)
        assert page["simulated_main"](grid, grid.context).train_metrics_clientapp.keys() == {1, 2, 3}
        grid = LocalGrid(create_client_app(echo_model, page["sampling_mod"]), [{}] * 50)
        secure_grid = SecureGrid(grid, grid.context, simulation=True, **page["sampling_options"])
        FedAvg(fraction_train=0.1, fraction_evaluate=0.0).start(secure_grid, create_initial_model(), 1)
        assert len(secure_grid.included) == 5
    grid = LocalGrid(page["client_app"], create_sites(tmp_path / "private", epsilon=8.0))
    monkeypatch.chdir(tmp_path / "private")
    assert 7.9 < page["private_main"](grid, grid.context)["site-0"].epsilon <= 8


def test_adapter_imports_without_torch_and_site_imports_no_server():
    code = """
import sys
sys.modules["torch"] = None
from secagg.fl.adapters.flower import SecureMod
assert "flwr.server" not in sys.modules
from secagg.fl.adapters.flower import SecureGrid, SecureServerApp
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"FLWR_TELEMETRY_ENABLED": "0"})
