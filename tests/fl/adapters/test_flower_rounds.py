"""One-message rounds, queries, the causes of failures, and hand-written strategies."""

import re
import threading
import time

import pytest

from tests.support.flower_federation import Federation, create_record, create_reply
from tests.support.flower_grid import FIRST_NODE_ID

# isort: split
import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents
from flwr.server import strategy as legacy_strategies
from flwr.serverapp.strategy import FedAdam, FedAvg

from secagg import InputError, RoundAborted, ThreatModel
from secagg.dp import Ledger
from secagg.fl.adapters.flower import SecureMod, SecureServerApp
from secagg.fl.adapters.flower.envelope import unpack_envelope
from secagg.fl.adapters.host.simulation import StoppedClock

ONE_MESSAGE = {"threat": ThreatModel(dropouts=0)}
DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 1.0}


def add_site_index(message, context):
    arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
    arrays["w"] = arrays["w"] + context.node_config["partition-id"] / 10
    return create_reply(message, create_record(**arrays), {"num-examples": 10, "train_loss": 0.5})


class FaultyFederation(Federation):
    """Records the steps that site 4 receives. Site 0 does not reply to the steps in `lost_steps`, once each."""

    def __init__(self, key_directory, epsilon=None):
        super().__init__(key_directory, add_site_index, SecureMod(clock=StoppedClock()), self._intercept, epsilon)
        self.steps = []
        self.lost_steps = []

    def _intercept(self, message, context, call_next):
        step = unpack_envelope(message.content)["step"].decode()
        if context.node_id == FIRST_NODE_ID + 4:
            self.steps.append(step)
        if context.node_id == FIRST_NODE_ID and step in self.lost_steps:
            self.lost_steps.remove(step)
            return None
        return call_next(message, context)

    def compute_mean(self, secure_grid, first_site_index=0):
        messages = self.create_messages(model=create_record(w=0.0))[first_site_index:]
        [reply] = secure_grid.send_and_receive(messages)
        return float(reply.content["arrays"]["w"].numpy())


def test_later_rounds_take_one_message_however_long_they_last(tmp_path, monkeypatch):
    federation = FaultyFederation(tmp_path)
    secure_grid = federation.create_secure_grid(**ONE_MESSAGE)
    assert federation.compute_mean(secure_grid) == pytest.approx(0.2)
    monkeypatch.setattr("secagg.transport.next_round_number", lambda after: after + 60_000)
    assert [federation.compute_mean(secure_grid) for _ in range(2)] == pytest.approx([0.2] * 2)
    assert federation.steps == ["introduce", "advertise", "upload", "upload", "upload"]


def test_site_that_lost_its_state_or_one_upload_stays_in_the_retry(tmp_path):
    federation = FaultyFederation(tmp_path)
    secure_grid = federation.create_secure_grid(**ONE_MESSAGE)
    federation.compute_mean(secure_grid)
    federation.nodes[FIRST_NODE_ID].state = RecordDict()
    assert federation.compute_mean(secure_grid) == pytest.approx(0.2)
    federation.lost_steps = ["upload"]
    assert federation.compute_mean(secure_grid) == pytest.approx(0.2)
    assert not federation.lost_steps


def test_released_sum_without_noise_keeps_its_cohort(tmp_path):
    federation = FaultyFederation(tmp_path)
    secure_grid = federation.create_secure_grid(**ONE_MESSAGE)
    federation.compute_mean(secure_grid)
    federation.lost_steps = ["upload", "advertise", "advertise"]
    with pytest.raises(RoundAborted, match="no reply from 'site-0'"):
        federation.compute_mean(secure_grid)
    with pytest.raises(RoundAborted, match="'site-0' must be retried with the same sites"):
        federation.compute_mean(secure_grid, first_site_index=1)
    assert federation.steps.count("upload") == 2
    assert federation.compute_mean(secure_grid) == pytest.approx(0.2)
    assert federation.compute_mean(secure_grid, first_site_index=1) == pytest.approx(0.25)


def test_round_after_unmask_abort_sums_exactly_its_uploaders(tmp_path):
    def withhold_reply(message, context, call_next):
        step = (context.node_id - FIRST_NODE_ID, unpack_envelope(message.content)["step"].decode())
        if step in lost_steps:
            lost_steps.remove(step)
            return None
        return call_next(message, context)

    def list_included_sites(site_count=5):
        secure_grid.send_and_receive(federation.create_messages(model=create_record(w=0.0))[:site_count])
        return secure_grid.included

    lost_steps = [(0, "upload"), (1, "unmask")]
    federation = Federation(tmp_path, add_site_index, interceptor=withhold_reply)
    secure_grid = federation.create_secure_grid()
    with pytest.raises(RoundAborted, match="in phase unmask"):
        list_included_sites()
    with pytest.raises(RoundAborted, match="'site-4' must be retried with the same sites"):
        list_included_sites(4)
    lost_steps.append((2, "upload"))
    assert list_included_sites() == ["site-1", "site-2", "site-3", "site-4"] and not lost_steps
    assert len(list_included_sites()) == 5


def test_aborted_repeat_of_a_used_sum_does_not_retain_its_cohort(tmp_path, caplog):
    def train(message, context):
        site_index = context.node_config["partition-id"]
        arrays = create_record(w=message.content["arrays"]["w"].numpy() + 0.1)
        upload_counts[site_index] += 1
        if (site_index, upload_counts[site_index]) == (4, 2) or (site_index == 0 and upload_counts[0] > 2):
            raise OSError  # the heavy site misses round 2, whose sum is then coarse, and site 0 fails in the repeat
        return create_reply(message, arrays, {"num-examples": 10**6 if site_index == 4 else 10})

    upload_counts = [0] * 5
    federation = Federation(tmp_path, train)
    secure_grid = federation.create_secure_grid()
    for first_site_index in (0, 0, 1):
        messages = federation.create_messages(model=create_record(w=np.zeros(100)))
        secure_grid.send_and_receive(messages[first_site_index:])
    assert "secagg: retrying" in caplog.text
    assert secure_grid.included == ["site-1", "site-2", "site-3", "site-4"]


def test_site_that_is_absent_before_any_upload_is_left_out(tmp_path):
    federation = FaultyFederation(tmp_path)
    federation.lost_steps = ["advertise"]
    assert federation.compute_mean(federation.create_secure_grid(**ONE_MESSAGE)) == pytest.approx(0.25)


def test_dp_retry_omits_the_missing_site_and_is_charged(tmp_path):
    federation = FaultyFederation(tmp_path, epsilon=100.0)
    federation.lost_steps = ["upload"]
    secure_grid = federation.create_secure_grid(**ONE_MESSAGE, **DP_OPTIONS)
    federation.compute_mean(secure_grid)
    assert secure_grid.included == ["site-1", "site-2", "site-3", "site-4"]
    assert [Ledger.read(federation.open_store(index)).rounds for index in range(5)] == [0, 2, 2, 2, 2]


def test_stale_session_cannot_repeat_an_upload(tmp_path):
    def replay_upload(message, context, call_next):
        stale_state = RecordDict(dict(context.state))
        reply = call_next(message, context)
        if unpack_envelope(message.content)["step"] == b"upload":
            state, context.state = context.state, stale_state
            replays.append(call_next(message, context))
            context.state = state
        return reply

    replays = []
    Federation(tmp_path, interceptor=replay_upload).run_training_round(**ONE_MESSAGE)
    assert [reply.has_error() for reply in replays] == [True] * 5


def test_wrong_shares_are_logged_after_an_abort(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("secagg.Server.wrong_shares", [("site-1", "site-2")])
    with pytest.raises(RoundAborted):
        Federation(tmp_path, add_site_index).run_training_round(train_metrics={"absent": 1})
    assert "wrong shares came from site-1 (a share of site-2)" in caplog.text


def answer_query(message, context):
    site_index = context.node_config["partition-id"]
    record = MetricRecord({"counts": [site_index, 10**9 + 1], "total": site_index / 3, "secret": 0.7182818284590452})
    return Message(RecordDict({"results": record}), reply_to=message)


def test_query_returns_exact_counts_and_only_listed_sums(tmp_path):
    federation = Federation(tmp_path, answer_query)
    secure_grid = federation.create_secure_grid(query_metrics={"results": {"counts": [10, 1e10], "total": 1e3}})
    [reply] = secure_grid.send_and_receive(federation.create_messages("query"))
    assert dict(reply.content["results"]) == {"counts": [10, 5 * 10**9 + 5], "total": pytest.approx(10 / 3, abs=1e-9)}
    assert np.float64(0.7182818284590452).tobytes() not in federation.serialize_replies()


def test_query_without_bounds_names_the_option(tmp_path):
    federation = Federation(tmp_path, answer_query)
    with pytest.raises(InputError, match="with `query_metrics`"):
        federation.create_secure_grid().send_and_receive(federation.create_messages("query"))
    with pytest.raises(InputError, match="key of each MetricRecord"):
        federation.create_secure_grid(query_metrics={"total": 1e3})


def test_site_with_budget_rejects_secure_query(tmp_path):
    federation = Federation(tmp_path, answer_query, epsilon=8.0)
    secure_grid = federation.create_secure_grid(query_metrics={"results": {"total": 1e3}})
    with pytest.raises(RoundAborted, match="has a privacy budget"):
        secure_grid.send_and_receive(federation.create_messages("query"))


def test_mistyped_metric_is_the_stated_cause(tmp_path, caplog):
    federation = Federation(tmp_path, add_site_index)
    with pytest.raises(RoundAborted) as raised:
        federation.run_training_round(train_metrics={"train_los": 10})
    assert re.search(r"5 of the sites reported .*no metric 'train_los'", str(raised.value))
    assert "train_loss" in caplog.text and b"train_loss" not in federation.serialize_replies()


def create_strategy(aggregate, base=FedAvg):
    class CustomStrategy(base):
        def aggregate_train(self, server_round, replies):
            self.round_numbers.append(server_round)
            arrays, metrics = super().aggregate_train(server_round, replies)
            values = np.array([reply.content["arrays"]["w"].numpy() for reply in replies])
            weights = [reply.content["metrics"]["num-examples"] for reply in replies]
            return (create_record(w=aggregate(values, weights)) if aggregate else arrays), metrics

    strategy = CustomStrategy(fraction_evaluate=0.0)
    strategy.round_numbers, strategy.lock = [], threading.Lock()
    return strategy


@pytest.mark.parametrize(
    "aggregate",
    [
        lambda values, _: np.median(values, 0),
        lambda values, _: np.sort(values, 0)[len(values) // 5 : len(values) - len(values) // 5].mean(0),
        lambda values, _: values.mean(0),
    ],
)
def test_strategy_that_needs_individual_updates_is_rejected_before_any_message(tmp_path, aggregate):
    federation = Federation(tmp_path, add_site_index)
    strategy = create_strategy(aggregate)
    with pytest.raises(InputError, match=r"CustomStrategy\.aggregate_train computes another model"):
        strategy.start(federation.create_secure_grid(strategy), create_record(w=np.ones(3, "float32")), 1)
    assert not federation.replies


@pytest.mark.parametrize(
    ("aggregate", "base", "options"),
    [
        (None, FedAdam, {}),
        (lambda values, weights: np.average(values, 0, weights) + np.random.default_rng().normal(size=99), FedAvg, {}),
        (lambda values, _: values.mean(0), FedAvg, {"weight_range": (10, 10)}),
    ],
)
def test_strategy_that_works_from_the_mean_is_accepted_and_unchanged(tmp_path, aggregate, base, options):
    federation = Federation(tmp_path, add_site_index)
    strategy = create_strategy(aggregate, base)
    strategy.start(federation.create_secure_grid(strategy, **options), create_record(w=np.ones(99, "float32")), 2)
    assert strategy.round_numbers == [1, 2]


def create_metric_strategy(argument_name, aggregate):
    """`aggregate` receives each reply's accuracy and weight."""

    def aggregate_records(records, weight_key):
        columns = ([record["metrics"][name] for record in records] for name in ("accuracy", weight_key))
        return MetricRecord({"pooled": float(aggregate(*columns)), "time": time.perf_counter()})

    def aggregate_pairs(pairs):
        return {"pooled": aggregate([metrics["accuracy"] for _, metrics in pairs], [weight for weight, _ in pairs])}

    if argument_name.endswith("aggr_fn"):
        return FedAvg(**{argument_name: aggregate_records})
    return legacy_strategies.FedAvg(**{argument_name: aggregate_pairs})


@pytest.mark.parametrize(
    "argument_name",
    [
        "train_metrics_aggr_fn",
        "evaluate_metrics_aggr_fn",
        "fit_metrics_aggregation_fn",
        "evaluate_metrics_aggregation_fn",
    ],
)
def test_metric_function_must_work_from_the_weighted_mean(tmp_path, argument_name):
    federation = Federation(tmp_path)
    options = {"evaluate_metrics" if "evaluate" in argument_name else "train_metrics": {"accuracy": 1}}
    for aggregate in (lambda values, _: min(values), lambda values, weights: sum(values) / sum(weights)):
        with pytest.raises(InputError, match=f"{argument_name} computes another 'pooled'"):
            federation.create_secure_grid(create_metric_strategy(argument_name, aggregate), **options)
    weighted = create_metric_strategy(argument_name, lambda values, weights: np.average(values, weights=weights))
    federation.create_secure_grid(weighted, **options)
    unweighted = create_metric_strategy(argument_name, lambda values, _: np.mean(values))
    federation.create_secure_grid(unweighted, weight_range=(7, 7), **options)


def test_legacy_median_strategy_is_rejected(tmp_path):
    class Median(legacy_strategies.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            values = [parameters_to_ndarrays(result.parameters)[0] for _, result in results]
            return ndarrays_to_parameters([np.median(values, 0)]), {}

    federation = Federation(tmp_path)
    for strategy_type in (Median, legacy_strategies.FedMedian):
        components = ServerAppComponents(
            strategy=strategy_type(initial_parameters=ndarrays_to_parameters([np.ones(2)]))
        )
        app = SecureServerApp(lambda _, components=components: components, roster=federation.roster_path)
        with pytest.raises(InputError, match="secure aggregation reveals only"):
            app(federation, federation.context)
