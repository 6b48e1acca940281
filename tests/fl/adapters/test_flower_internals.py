"""The hooks in Flower's private API, through Flower's own ClientApp process. They fail if Flower changes it."""

import sys
from unittest import mock

import pytest

from tests.support.flower_grid import FIRST_NODE_ID, transfer_messages

# isort: split
import flwr
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.object_ref import load_app
from flwr.supernode.runtime import run_clientapp

from secagg import RoundAborted
from secagg.fl.adapters.flower import SecureMod, internals
from tests.support.flower_federation import Federation, create_initial_model, train_model

_MOCKED_SETUP_NAMES = "event register_signal_handlers HeartbeatSender install_from_fab get_project_dir flwr_exit"


def run_client_process(federation, load_client_app, message_type="query"):
    """Run Flower's `run_clientapp` on one message, with a mock SuperNode, and return all that it pushes there."""
    task_input = (
        next(transfer_messages(federation.create_messages(message_type))),
        federation.nodes[FIRST_NODE_ID],
        mock.Mock(),
        mock.Mock(),
    )
    client_type = mock.MagicMock()
    with mock.patch.multiple(
        run_clientapp,
        **dict.fromkeys(_MOCKED_SETUP_NAMES.split(), mock.DEFAULT),
        RuntimeHttpClient=client_type,
        pull_task_input=lambda _: task_input,
        get_load_client_app_fn=lambda **_: lambda *_: load_client_app(),
    ):
        run_clientapp.run_clientapp("127.0.0.1:0", "token", insecure=True, runtime_dependency_install=False)
    [push_call] = client_type.from_server_address.return_value.PushMessages.call_args_list
    return str(push_call.args[0])


def test_untested_flower_release_warns(monkeypatch):
    assert flwr.__version__.startswith(f"{internals.TESTED_RELEASE}.")
    monkeypatch.setattr(flwr, "__version__", "1.470.0")
    with pytest.warns(RuntimeWarning, match=r"flwr .* 1\.470\.0 is installed"):
        internals.install_hooks()


def test_timeout_of_the_strategy_applies_to_a_secure_round(tmp_path):
    def drop_uploads(message, context, call_next):
        return None if "arrays" in message.content else call_next(message, context)

    federation = Federation(tmp_path, interceptor=drop_uploads)
    federation.get_node_ids = lambda: list(federation.nodes)  # as after a crash of the ClientApp's process
    with pytest.raises(RoundAborted, match="failed at step upload: no reply"):
        FedAvg().start(federation.create_secure_grid(), create_initial_model(), timeout=0.01)


def test_import_error_text_is_not_sent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "failing_app.py").write_text("from secagg.fl.adapters.flower import SecureMod\nfloat('Jane Roe')\n")
    pushed_text = run_client_process(Federation(tmp_path), lambda: load_app("failing_app:app", ImportError, tmp_path))
    assert "failed to load" in pushed_text
    assert "Jane Roe" not in pushed_text
    assert "Jane Roe" in caplog.text


@pytest.mark.parametrize("is_mod_on_app", [True, False])
def test_lifespan_error_text_is_not_sent(tmp_path, caplog, is_mod_on_app):
    mods = [SecureMod(plain=["query"])]
    app = ClientApp(mods=mods if is_mod_on_app else [])
    app.query(mods=[] if is_mod_on_app else mods)(train_model)
    app.lifespan()(lambda _: float("Jane Roe"))
    pushed_text = run_client_process(Federation(tmp_path), lambda: app)
    assert ("the app failed" if is_mod_on_app else "outside SecureMod") in pushed_text
    assert "Jane Roe" not in pushed_text
    assert "Jane Roe" in caplog.text


def test_lifespan_and_later_mods_run_once_per_round(tmp_path):
    def record_mod_call(message, context, call_next):
        events.append("mod")
        return call_next(message, context)

    def run_lifespan(context):
        events.append("enter")
        yield
        events.append("exit")

    federation = Federation(tmp_path)
    events = []
    federation.app = ClientApp(mods=[SecureMod(), record_mod_call])
    federation.app.train()(train_model)
    federation.app.lifespan()(run_lifespan)
    federation.run_training_round()
    assert events == ["enter", "mod", "exit"] * 5


@pytest.mark.parametrize("is_second_mod", [True, False])
def test_mod_that_is_not_first_replies_with_correct_usage(tmp_path, is_second_mod):
    federation = Federation(tmp_path)
    other_mod = mock.Mock()
    handler = mock.Mock()
    federation.app = ClientApp(mods=[other_mod, SecureMod()] if is_second_mod else [])
    federation.app.train(mods=[] if is_second_mod else [SecureMod()])(handler)
    federation.send_and_receive(federation.create_messages())
    assert ["`ClientApp(mods=[SecureMod(), ...])`" in reason for reason in federation.get_error_reasons()] == [True] * 5
    assert not other_mod.called and not handler.called


def test_message_without_registered_function_is_rejected(tmp_path):
    federation = Federation(tmp_path, epsilon=8.0)
    federation.send_and_receive(federation.create_messages("train.absent"))
    assert federation.get_error_reasons() == ["the app has no function for 'train.absent' messages"] * 5
