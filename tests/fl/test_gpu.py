"""Models and tensors on a GPU. These tests are skipped without CUDA."""

import subprocess
import sys

import pytest
import torch

import secagg
import secagg.testing
from benchmarks.studies.sensitivity import MODELS, search_max_change
from secagg.fl import SitePolicy, load_config, simulate
from secagg.fl.leakage import audit
from secagg.fl.tasks import digits
from tests.fl.clipping.test_gradients import TASKS
from tests.support.clipping import assert_sum_matches, compute_reference_gradients
from tests.support.docs import ROOT
from tests.support.sites import CLIENT_BUDGET, RECORD_BUDGET, make_data, make_task

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

DP = "security.differential_privacy"
NOISE = (f"{DP}.enabled=true", f"{DP}.noise_multiplier=0.01")
FEATURES = {
    "plain": (),
    "FedProx": ("aggregation.algorithm=FedProx", "local_training.balance_classes=true"),
    "FedAdam": ("aggregation.algorithm=FedAdam",),
    "FedNova": ("aggregation.algorithm=FedNova",),
    "client DP": NOISE,
    "record DP": (*NOISE, f"{DP}.unit=record", f"{DP}.sampling_rate=0.5", "aggregation.num_rounds=40"),
    "sparse": ("compression.bits=8", "compression.keep=0.5"),
    "pruned": ("compression.prune=0.3",),
    "sub-networks": ("compression.federated_dropout=0.25",),
}


def create_gpu_task():
    torch.manual_seed(0)
    task = digits()
    task.model.cuda()
    return task


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_mean_is_returned_on_input_device(dtype):
    inputs = [{"w": torch.full((3, 5), value, dtype=dtype, device="cuda").T} for value in (1.0, 2.0, 6.0)]
    torch.testing.assert_close(secagg.simulate_round(inputs).mean["w"], inputs[0]["w"] * 3)


@pytest.mark.parametrize("feature", FEATURES)
def test_model_trains_and_stays_on_device(feature):
    task = create_gpu_task()
    summary = simulate(load_config(overrides=["aggregation.num_rounds=8", *FEATURES[feature]]), task)
    assert summary.accuracy > 0.6
    assert all(parameter.is_cuda for parameter in task.model.parameters())


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:RNN module weights")
@pytest.mark.parametrize("name", TASKS)
def test_clipped_sum_matches_reference_beside_nan_record(name):
    torch.manual_seed(0)
    task = TASKS[name]()
    gradients = compute_reference_gradients(task)
    inputs = task.train.tensors[0]
    if inputs.is_floating_point():
        inputs[0] = torch.nan
        gradients = gradients[1:]
    task.model.cuda()
    assert_sum_matches(task, gradients)


@pytest.mark.parametrize("model_name", MODELS)
def test_search_does_not_exceed_radius(model_name):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert 0.98 < search_max_change(model_name, 20, "cuda") <= 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_leakage_audit_inverts_plain_update():
    views = audit(create_gpu_task(), steps=80).views
    assert views["plain update"].error.mean() < 0.1 < views["masked upload"].error.mean()


@pytest.mark.parametrize("budget", [RECORD_BUDGET, CLIENT_BUDGET], ids=["record", "client"])
def test_private_site_passes_privacy_check(budget):
    task = make_task(make_data(32))
    task.model.insert(1, torch.nn.Dropout(0.1))
    task.model.cuda()
    secagg.testing.check_site_privacy(task, make_data(33), SitePolicy(privacy=budget), max_examples=2)


def test_device_assertion_ends_step_without_upload():
    script = """if True:
        import pytest, torch, secagg
        from tests.support.sites import *
        task = make_task(loss=lambda outputs, targets: torch.nn.functional.cross_entropy(outputs, targets * scale))
        task.model.cuda()
        scale = 1
        site = make_site(task, RECORD_BUDGET)
        scale = 50  # a class index past the logits, which asserts on the device
        context = make_context(task.model)
        client, request = advance_to_upload(site, make_encoding("record"), context)
        with pytest.raises(secagg.StepOverrun, match="failed"):
            site.compute_update(client, context).run(lambda update: client.receive(request, update))
        assert secagg.dp.Ledger.read(site.store).rounds == 0"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)  # the failure disables CUDA for the process
