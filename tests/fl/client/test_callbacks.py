"""The order and the arguments of a site's hooks, and the effect of an error in one."""

import asyncio

import pytest

import secagg
from secagg.fl import Federation, SiteCallback, load_config
from secagg.fl.model_serialization import serialize_model
from secagg.protocol.messages import PHASES
from tests.support.sites import make_data, make_task


class RecordingCallback(SiteCallback):
    def __init__(self):
        self.calls = []

    def on_start(self):
        self.calls.append(("start",))

    def on_model(self, secure_round, model):
        self.calls.append(("model", secure_round is not None, model))

    def on_reply(self, client, phase, request, reply):
        self.calls.append(("reply", phase))

    def on_finish(self, model):
        self.calls.append(("finish", serialize_model(model.module)))


def run_one_round(task, callback, *overrides):
    """Train with `callback` on the first of five sites, and return the round's record."""
    config = load_config(overrides=["aggregation.num_rounds=1", "simulation={dropout_rate: 0, alpha: 100}", *overrides])
    federation = Federation(config, task)
    federation.sites["site-0"].callbacks.append(callback)
    return asyncio.run(federation.run()).history[-1]


@pytest.mark.parametrize("is_secure", [True, False])
def test_callback_receives_models_and_replies_in_order(is_secure):
    task = make_task(make_data(100))
    initial_model = serialize_model(task.model)
    callback = RecordingCallback()
    run_one_round(task, callback, f"security.secure_aggregation.enabled={is_secure}")
    first_call, *round_calls, last_call = callback.calls
    assert first_call == ("start",)
    assert last_call == ("finish", serialize_model(task.model))
    model_call = ("model", is_secure, initial_model)
    if is_secure:
        assert round_calls.index(model_call) < round_calls.index(("reply", secagg.Phase.UPLOAD))
    round_calls.remove(model_call)
    assert round_calls == ([("reply", phase) for phase in PHASES] if is_secure else [])


@pytest.mark.parametrize("hook", ["on_model", "on_reply"])
def test_error_in_round_hook_withholds_upload(hook):
    def raise_error(*arguments):
        raise OSError("the log is not writable")

    callback = SiteCallback()
    setattr(callback, hook, raise_error)
    record = run_one_round(make_task(make_data(100)), callback)
    assert record.included == ["site-1", "site-2", "site-3", "site-4"]
