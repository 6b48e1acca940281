"""With default settings a Flower site reveals nothing outside its privacy statement, and loses no precision."""

import asyncio
import re
import tomllib
from dataclasses import replace

import pytest

from tests.support.flower_federation import Federation, create_record, create_reply
from tests.support.flower_grid import EXAMPLE_DIRECTORY, FIRST_NODE_ID

# isort: split
import numpy as np
from flwr.app import Error, Message

from secagg import Layout, Policy, SecAggError
from secagg.dp import Ledger
from secagg.fl.adapters.flower import SecureMod, mod
from secagg.fl.adapters.flower.envelope import unpack_envelope
from secagg.fl.adapters.host import aggregator
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec

DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 2.0}
STEP_SECONDS = 60.0  # that of the example's node configs
RECORD_TEXT = "Jane Roe"


class VirtualClock:
    def __init__(self):
        self.seconds = 0.0

    def get_time(self):
        return self.seconds

    def wait_until(self, deadline, *jobs):
        self.seconds = max(self.seconds, deadline)


class ObservedFederation(Federation):
    """Records what the server sees of site 0. Like a SuperNode, it sends the text of an uncaught exception."""

    def __init__(self, key_directory, monkeypatch, handler=None, lifespan=None, epsilon=None, **mod_options):
        self.clock = VirtualClock()
        self.observations = []
        self.app_call_count = 0
        monkeypatch.setattr(mod, "Clock", lambda: self.clock, raising=False)
        self._handler = handler or return_model
        super().__init__(key_directory, self._call_handler, SecureMod(**mod_options), epsilon=epsilon)
        if lifespan:
            self.app.lifespan()(lambda context: lifespan(self.clock) if context.node_id == FIRST_NODE_ID else iter([0]))
        self._client_app = self.app
        self.app = self._call_node

    def _call_handler(self, message, context):
        self.app_call_count += 1
        handler = self._handler if context.node_id == FIRST_NODE_ID else return_model
        return handler(message, self.clock)

    def _call_node(self, message, context):
        start_time = self.clock.seconds
        try:
            reply = self._client_app(message, context)
        except BaseException as error:
            reply = Message(Error(2, f"uncaught: {error}"), reply_to=message)
        if context.node_id == FIRST_NODE_ID:
            field_sizes = (
                {} if reply.has_error() else {name: len(data) for name, data in unpack_envelope(reply.content).items()}
            )
            body = reply.error.reason if reply.has_error() else field_sizes
            self.observations.append((self.clock.seconds - start_time, reply.metadata.group_id, body))
        return reply

    def run_round(self, message_type="train", **options):
        """Return the strategy's replies, or the error that ended the round."""
        try:
            return self.create_secure_grid(**options).send_and_receive(self.create_messages(message_type))
        except SecAggError as error:
            return error


def return_model(message, clock):
    return create_reply(message, message.content["arrays"], {"num-examples": 100})


def create_slow_handler(seconds):
    def train_model(message, clock):
        clock.seconds += seconds
        return return_model(message, clock)

    return train_model


def create_failing_lifespan(error_type, is_before_yield):
    def run_lifespan(clock):
        clock.seconds += 7
        if not is_before_yield:
            yield
        raise error_type(RECORD_TEXT)

    return run_lifespan


def run_slow_lifespan(clock):
    clock.seconds += 18.4
    yield
    clock.seconds += 18.5


def raise_after_delay(message, clock):
    clock.seconds += 3
    raise asyncio.CancelledError(RECORD_TEXT)


def modify_metadata(message, clock):
    message.metadata.group_id = RECORD_TEXT
    return return_model(message, clock)


def test_site_without_privacy_statement_rejects_all_messages(tmp_path, monkeypatch):
    federation = ObservedFederation(tmp_path, monkeypatch, plain=["query"])
    for index in range(5):
        federation.get_node_config(index).pop("secagg-privacy", None)
    error = federation.run_round()
    federation.run_round("query")
    assert len(federation.get_error_reasons()) == len(federation.replies) == 10
    assert federation.app_call_count == 0
    for expected in ('secagg-privacy="none"', "secagg-epsilon=8 secagg-delta=1e-5", "and learn how many there are."):
        assert expected in error.__notes__[0]


def test_budget_requires_step_seconds(tmp_path, monkeypatch):
    federation = ObservedFederation(tmp_path, monkeypatch, epsilon=8.0)
    federation.get_node_config(0).pop("secagg-step-seconds", None)
    federation.run_round(**DP_OPTIONS)
    assert ["`secagg-step-seconds=60`" in reason for reason in federation.get_error_reasons()] == [True]
    assert Ledger.read(federation.open_store(0)) is None


@pytest.mark.parametrize("options", [{}, DP_OPTIONS])
def test_grid_without_dp_logs_once_that_the_server_is_trusted(tmp_path, monkeypatch, caplog, options):
    federation = ObservedFederation(tmp_path, monkeypatch, epsilon=8.0 if options else None)
    secure_grid = federation.create_secure_grid(**options)
    for _ in range(2):
        secure_grid.send_and_receive(federation.create_messages())
    assert caplog.text.count("the coordinator is trusted not to attack") == (0 if options else 1)


@pytest.mark.parametrize(
    "app",
    [
        {"handler": create_slow_handler(18.4)},
        {"handler": raise_after_delay},
        {"handler": modify_metadata},
        {"lifespan": run_slow_lifespan},
        {"lifespan": create_failing_lifespan(ValueError, is_before_yield=True)},
        {"lifespan": create_failing_lifespan(SystemExit, is_before_yield=False)},
    ],
)
def test_replies_under_budget_do_not_depend_on_app(tmp_path, monkeypatch, app):
    observations = []
    for name, options in {"baseline": {}, "neighbour": app}.items():
        federation = ObservedFederation(tmp_path / name, monkeypatch, epsilon=8.0, **options)
        federation.run_round(**DP_OPTIONS)
        observations.append([(pytest.approx(seconds), *rest) for seconds, *rest in federation.observations])
    assert federation.observations == observations[0]
    assert [seconds for seconds, *_ in federation.observations] == [0, 0, 0, STEP_SECONDS, 0, 0]


def test_late_site_is_excluded_until_step_seconds_is_raised(tmp_path, monkeypatch):
    federation = ObservedFederation(tmp_path, monkeypatch, create_slow_handler(71.5), epsilon=8.0)
    federation.run_round(**DP_OPTIONS)
    expected_reason = "this site has left the study: it had no upload after secagg-step-seconds"
    assert federation.observations[-1] == (2 * STEP_SECONDS, "", expected_reason)
    federation.run_round(**DP_OPTIONS)
    assert "secagg-step-seconds=240" in federation.observations[-1][-1]
    federation.get_node_config(0)["secagg-step-seconds"] = 240
    federation.observations.clear()
    federation.run_round(**DP_OPTIONS)
    assert [seconds for seconds, *_ in federation.observations] == [0, 0, 0, 240, 0, 0]


@pytest.mark.parametrize("epsilon", [None, 8.0])
def test_mismatched_layout_is_rejected_before_app_runs(tmp_path, monkeypatch, epsilon):
    federation = ObservedFederation(tmp_path, monkeypatch, epsilon=epsilon)

    class OneValueSpec(AggregationSpec):
        def create_layout(self, model):
            return Layout.of({"arrays/w": np.zeros(1)})

    monkeypatch.setattr(aggregator, "AggregationSpec", OneValueSpec)
    federation.run_round(**(DP_OPTIONS if epsilon else {}))
    assert federation.app_call_count == 0
    assert ["announced layout differs" in reason for reason in federation.get_error_reasons()] == [True] * 5


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"tensor_names": ("absent",)}, "'absent' is not in the model"),
        ({"tensor_names": ("w", "w")}, "lists a tensor twice"),
    ],
)
def test_invalid_spec_is_rejected_before_app_runs(tmp_path, monkeypatch, fields, expected_reason):
    federation = ObservedFederation(tmp_path, monkeypatch, epsilon=8.0)

    class UnvalidatedSpec(AggregationSpec):
        def create_layout(self, model):
            return Layout.of({"arrays/w": np.zeros((2, 3))})

    monkeypatch.setattr(
        aggregator, "AggregationSpec", lambda *arguments: replace(UnvalidatedSpec(*arguments), **fields)
    )
    federation.run_round(**DP_OPTIONS)
    assert federation.app_call_count == 0
    assert [expected_reason in reason for reason in federation.get_error_reasons()] == [True] * 5


@pytest.mark.parametrize(
    "options",
    [
        {"weight_range": (100, 1000)},
        {"weight_range": (100, 100)},
        {"weight_range": (100, 100), "bound": 8},
        {"weight_range": (100, 1000), "bound": 1e6},
    ],
)
def test_narrow_weight_range_keeps_small_updates_and_metrics(tmp_path, options):
    def train_model(message, context):
        weights = message.content["arrays"]["w"].numpy() + 1e-4
        return create_reply(message, create_record(w=weights), {"num-examples": 100, "loss": 1e-5})

    federation = Federation(tmp_path, train_model, SecureMod(Policy(**options)))
    model = create_record(w=np.zeros(3))
    secure_grid = federation.create_secure_grid(
        train_metrics={"loss": 1000}, evaluate_metrics={"loss": 1000}, **options
    )
    for _ in range(10):
        [reply] = secure_grid.send_and_receive(federation.create_messages(model=model))
        model = reply.content["arrays"]
    np.testing.assert_allclose(model["w"].numpy(), 0.001, rtol=1e-5)
    [evaluation] = secure_grid.send_and_receive(federation.create_messages("evaluate", model))
    assert [message.content["metrics"]["loss"] for message in (reply, evaluation)] == pytest.approx(
        [1e-5] * 2, rel=1e-5
    )


@pytest.mark.parametrize("message_type", ["train", "query"])
@pytest.mark.parametrize("is_before_yield", [True, False])
@pytest.mark.parametrize("error_type", [ValueError, SystemExit])
def test_lifespan_exception_text_is_not_sent(tmp_path, monkeypatch, caplog, message_type, is_before_yield, error_type):
    lifespan = create_failing_lifespan(error_type, is_before_yield)
    federation = ObservedFederation(tmp_path, monkeypatch, lifespan=lifespan, plain=["query"])
    federation.run_round(message_type)
    assert RECORD_TEXT.encode() not in federation.serialize_replies()
    assert len(federation.get_error_reasons()) == 1
    assert RECORD_TEXT in caplog.text


def test_example_and_docs_install_no_secagg_from_a_registry():
    dependencies = tomllib.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [requirement for requirement in dependencies if requirement.startswith("secagg")] == []
    page = (EXAMPLE_DIRECTORY.parents[1] / "docs" / "flower.md").read_text(encoding="utf-8")
    assert re.findall(r"(?<!/)secagg\[|install ['\"]?secagg", page) == []
