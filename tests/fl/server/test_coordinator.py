"""The coordinator's callbacks, and the hub that it creates."""

from contextlib import ExitStack

import pytest

from secagg.fl import CoordinatorCallback
from secagg.fl.audit.log import AuditLogReader
from secagg.transport import Limits
from tests.support.deployment import NAMES
from tests.support.in_process import InProcessDeployment


def count_site_charges(deployment):
    return sum(entry["kind"] == "charge" for name in NAMES for entry in AuditLogReader(deployment.get_log_path(name)))


class RecordingCallback(CoordinatorCallback):
    """Records each call with the coordinator's total of charged rounds, and the total in the sites' logs."""

    def __init__(self, deployment):
        self.calls = []
        self._deployment = deployment

    def on_progress(self, coordinator):
        self._record_call("progress", coordinator)

    def on_charge(self, coordinator, sites):
        self._record_call("charge", coordinator)
        self.charge = (sites, coordinator.epsilon)

    def on_finish(self, coordinator, summary):
        self._record_call("finish", coordinator)
        self.summary = summary

    def _record_call(self, hook, coordinator):
        charged_count = coordinator.progress.charged_round_counts.total()
        self.calls.append((hook, charged_count, count_site_charges(self._deployment)))


def test_callback_receives_charge_before_upload(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    callback = RecordingCallback(deployment)
    summary = deployment.train(
        "aggregation.num_rounds=1",
        prepare=lambda coordinator: coordinator.callbacks.extend([CoordinatorCallback(), callback]),
    )
    assert callback.calls[0] == ("progress", 0, 0)  # after the sites reported their steps
    assert callback.calls[1:] == [("progress", 5, 0), ("charge", 5, 0), ("progress", 5, 5), ("finish", 5, 5)]
    assert callback.charge == (NAMES, summary.epsilon)
    assert callback.summary is summary


def test_callback_error_ends_run_before_upload(tmp_path):
    class FailingCallback(CoordinatorCallback):
        def on_charge(self, coordinator, sites):
            raise OSError("injected fault")

    deployment = InProcessDeployment(tmp_path)
    with pytest.raises(OSError, match="injected fault"):
        deployment.train(prepare=lambda coordinator: coordinator.callbacks.append(FailingCallback()))
    assert count_site_charges(deployment) == 0


@pytest.mark.parametrize("options", [{"limits": Limits()}, {"on_event": print}], ids=["limits", "on_event"])
def test_create_hub_rejects_options_that_it_sets(tmp_path, options):
    with ExitStack() as stack:
        coordinator = InProcessDeployment(tmp_path, private=False).open_coordinator(stack)
        with pytest.raises(TypeError, match="create_hub takes no"):
            coordinator.create_hub("127.0.0.1", 0, **options)
