"""The adapter against NVFlare's own client runner, without a network."""

import json
import re
import runpy
import sys
import threading
from types import ModuleType

import numpy as np
import pytest

pytest.importorskip("nvflare")

import torch
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReservedTopic, ReturnCode
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.app_opt.pt.recipes import FedAvgRecipe
from nvflare.private.fed.app.fl_conf import create_privacy_manager
from nvflare.private.fed.client.admin_commands import ShowErrorsCommand

from secagg import InputError, PlanError, RoundAborted, ThreatModel
from secagg.dp import Ledger, SqliteStore, noise_for
from secagg.dp.budget.overruns import read_overruns
from secagg.fl.adapters.nvflare import SecureSimEnv, SecureSite, add_secure_aggregation
from secagg.fl.adapters.nvflare.aggregator import SecureModelAggregator
from secagg.fl.adapters.nvflare.recipe import SecureSiteFilter
from secagg.fl.adapters.nvflare.training_task import WEIGHT_KEY
from secagg.protocol.messages import PHASES
from tests.support import nvflare_client
from tests.support.docs import ROOT
from tests.support.nvflare_simulator import SITE_NAMES, find_markers
from tests.support.nvflare_sites import BUDGET, FILE_SETTINGS, NO_PRIVACY, LocalFederation, create_recipe

MODEL = {"weight": np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)}
DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 2.0, "constants": []}


def train_with_markers(site_name, task):
    markers = nvflare_client.create_markers(site_name)
    params = {name: nvflare_client.train(site_name, array) for name, array in task.params.items()}
    meta = {"NUM_STEPS_CURRENT_ROUND": markers["count"], "note": markers["log"]}
    return FLModel(params=params, metrics={"accuracy": markers["metric"]}, meta=meta)


def fail_at_first_site(site_name, task):
    if site_name == "site-1":
        raise ValueError(nvflare_client.create_markers(site_name)["log"])
    return train_with_markers(site_name, task)


def assert_matches_fedavg(result, site_names):
    replies = [train_with_markers(name, FLModel(params=MODEL)) for name in site_names]
    weights = [reply.meta["NUM_STEPS_CURRENT_ROUND"] for reply in replies]
    expected = np.average([reply.params["weight"] for reply in replies], axis=0, weights=weights)
    np.testing.assert_allclose(result.params["weight"], expected, rtol=0, atol=1e-7)


def open_store(directory, site_name):
    return SqliteStore(directory / site_name / "local/site.db")


def count_script_runs(federation):
    return [site.executor.call_count for site in federation.sites.values()]


@pytest.mark.parametrize("phase", PHASES)
def test_round_matches_fedavg_with_dropout(tmp_path, phase):
    federation = LocalFederation(tmp_path, train_with_markers)
    absent_phases = PHASES[PHASES.index(phase) :]
    federation.intercept = lambda name, step, _: name == "site-1" and step in absent_phases
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES[1:] if "upload" in absent_phases else SITE_NAMES)
    assert find_markers(federation.traffic) == set()


def test_one_message_retry_does_not_run_script_again(tmp_path):
    federation = LocalFederation(tmp_path, train_with_markers, threat=ThreatModel(dropouts=0))
    lost_requests = [("site-1", "upload")]
    federation.intercept = lambda name, step, _: (name, step) in lost_requests and bool(lost_requests.pop())
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES)
    assert not lost_requests and count_script_runs(federation) == [1] * 5


def test_failed_script_is_dropout_and_its_error_is_not_sent(tmp_path):
    federation = LocalFederation(tmp_path, fail_at_first_site)
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES[1:])
    site = federation.sites["site-1"]
    with site.engine.new_context() as fl_ctx:
        site.executor.log_error(fl_ctx, "patient-1-marker")
        assert "marker" not in str(ShowErrorsCommand().process(Shareable(), fl_ctx))
    assert find_markers(federation.traffic) == set()


def test_torch_differences_and_in_place_training_keep_types(tmp_path):
    def train_in_place(site_name, task):
        task.params["weight"] += 1
        changes = {name: torch.full_like(tensor, int(site_name[-1])) for name, tensor in task.params.items()}
        return FLModel(ParamsType.DIFF, changes)

    model = {"weight": torch.ones(2), "half": torch.ones(2, dtype=torch.bfloat16), "batch_count": torch.tensor(7)}
    params = LocalFederation(tmp_path, train_in_place).run_round(model).params
    assert list(params) == list(model)
    torch.testing.assert_close(params["weight"], model["weight"] + 3)
    torch.testing.assert_close(params["half"], model["half"] + 3)
    assert params["batch_count"].item() == pytest.approx(10)


def test_round_runs_while_script_thread_imports_torch(tmp_path, monkeypatch):
    federation = LocalFederation(tmp_path / "plain", train_with_markers)
    private_federation = LocalFederation(tmp_path / "private", train_with_markers, BUDGET, **DP_OPTIONS)
    monkeypatch.setitem(sys.modules, "torch", ModuleType("torch"))
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES)
    private_federation.run_round(MODEL)
    assert count_script_runs(private_federation) == [1] * 5


def test_pooled_metric_selects_best_model(tmp_path):
    def report_accuracy(site_name, task):
        accuracy = [0.9, 0.5, 0.3, 0.6][task.current_round] + int(site_name[-1]) / 100
        return FLModel(params=task.params, metrics={"accuracy": accuracy, "unlisted": 1})

    federation = LocalFederation(tmp_path, report_accuracy, metrics={"accuracy": 1})
    federation.run_manager.components["selector"] = IntimeModelSelector(key_metric="accuracy")
    best_rounds = []
    for round_index in range(4):
        federation.events.clear()
        metrics = federation.run_round(MODEL, round_index).metrics
        if AppEventType.GLOBAL_BEST_MODEL_AVAILABLE in federation.events:
            best_rounds.append(round_index)
    assert best_rounds == [1, 3] and metrics == {"accuracy": pytest.approx(0.63)}


@pytest.mark.parametrize(
    "modify_task",
    [
        lambda data: data["DXO"]["data"]["weight"].fill(0),
        lambda data: data["DXO"]["meta"].update(learning_rate=0),
        lambda data: data.set_header("current_round", 9),
    ],
    ids=["model", "meta", "round"],
)
def test_site_with_another_task_uploads_nothing(tmp_path, modify_task, caplog):
    federation = LocalFederation(tmp_path, train_with_markers)
    federation.intercept = lambda name, step, data: (name, step) == ("site-1", "train") and modify_task(data) and False
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES[1:])
    assert "another context" in caplog.text


@pytest.mark.parametrize(
    ("task_name", "is_marked"), [("train", False), ("submit_model", True), ("validate", True), ("statistics", True)]
)
def test_other_task_is_refused_before_script_runs(tmp_path, task_name, is_marked):
    federation = LocalFederation(tmp_path, train_with_markers)
    data = FLModelUtils.to_shareable(FLModel(params=MODEL))
    data.set_header("secagg", is_marked)
    assert federation.send_task("site-1", task_name, data).get_return_code() == ReturnCode.TASK_UNSUPPORTED
    assert count_script_runs(federation) == [0] * 5


def test_site_sends_and_answers_only_listed_topics(tmp_path):
    federation = LocalFederation(tmp_path, train_with_markers)
    site = federation.sites["site-1"]
    with site.engine.new_context() as fl_ctx:
        site.executor.fire_fed_event("fed.analytix_log_stats", Shareable(), fl_ctx)
        for topic in ("custom", ReservedTopic.JOB_HEART_BEAT):
            site.engine.fire_and_forget_aux_request(topic, Shareable(), fl_ctx)
        site.engine.multicast_aux_requests("custom", {"server": Shareable()}, 0, fl_ctx)
    assert site.sent_topics == [ReservedTopic.JOB_HEART_BEAT]
    reply = federation.send_aux_request(["site-1"], ReservedTopic.DO_TASK, Shareable(), 1, None)["site-1"]
    assert reply.get_return_code() == ReturnCode.TOPIC_UNKNOWN


def test_job_cannot_replace_the_sites_component(tmp_path):
    federation = LocalFederation(tmp_path, train_with_markers, BUDGET)
    for site in federation.sites.values():
        job_component = SecureSite(FILE_SETTINGS | NO_PRIVACY | {"secagg-store": "other.db"})
        site.engine.handlers.insert(0, job_component)  # NVFlare lists a job's components before the site's
        del site.engine.aux_runner.topic_table["secagg"]
        job_component.handle_event(EventType.ABOUT_TO_START_RUN, site.engine.new_context())
    data = FLModelUtils.to_shareable(FLModel(params=MODEL))
    data.set_header("secagg", True)
    assert federation.send_task("site-1", "train", data).get_return_code() == ReturnCode.TASK_UNSUPPORTED
    assert count_script_runs(federation) == [0] * 5


@pytest.mark.parametrize("allows_log_streaming", [False, True])
def test_script_does_not_start_if_its_error_log_would_be_uploaded(tmp_path, allows_log_streaming):
    site = LocalFederation(tmp_path, train_with_markers).sites["site-1"]
    (tmp_path / "site-1/local/resources.json").write_text(json.dumps({"allow_log_streaming": allows_log_streaming}))
    events = []
    site.executor.handle_event = lambda event_type, _: events.append(event_type)
    site.engine.handlers.insert(0, site.executor)
    del site.engine.aux_runner.topic_table["secagg"]
    for event_type in (EventType.ABOUT_TO_START_RUN, EventType.START_RUN):
        site.engine.fire_event(event_type, site.engine.new_context())
    assert (EventType.START_RUN in events) != allows_log_streaming


def test_fatal_error_before_first_task_is_recorded_under_budget(tmp_path):
    site = LocalFederation(tmp_path, train_with_markers, BUDGET, **DP_OPTIONS).sites["site-1"]
    site.executor.system_panic("the script died while it loaded its data", site.engine.new_context())
    assert read_overruns(open_store(tmp_path, "site-1")).uncovered_count == 1


@pytest.mark.parametrize("convert_count", [np.float32, torch.tensor])
def test_step_count_may_be_an_array_scalar(tmp_path, convert_count):
    def train(site_name, task):
        site_number = int(site_name[-1])
        return FLModel(params={"w": np.full(1, site_number)}, meta={WEIGHT_KEY: convert_count(float(site_number))})

    assert LocalFederation(tmp_path, train).run_round({"w": np.zeros(1)}).params["w"] == pytest.approx(55 / 15)


def test_guide_allow_list_has_only_the_jobs_own_classes():
    guide = (ROOT / "docs/nvflare.md").read_text(encoding="utf-8")
    [item] = [item for item in guide.split("\n- ") if "class_allow_list" in item]
    assert set(re.findall(r"`(secagg\.[\w.]*)`", item.split("\n\n")[0])) == {
        f"{component.__module__}.{component.__name__}" for component in (SecureSiteFilter, SecureModelAggregator)
    }


def test_site_without_component_runs_no_task(tmp_path):
    federation = LocalFederation(tmp_path, train_with_markers)
    site = federation.sites["site-1"]
    site.engine.handlers.remove(site.guard)
    data = FLModelUtils.to_shareable(FLModel(params=MODEL))
    assert federation.send_task("site-1", "train", data).get_return_code() == ReturnCode.TASK_UNSUPPORTED
    with pytest.raises(InputError, match="needs SecureSite"):
        SecureSiteFilter().process(data, site.engine.new_context())


@pytest.mark.parametrize("reason", ["does not state its privacy", "allow_log_streaming", "files are unusable"])
def test_misconfigured_sites_do_not_train_and_server_reports_why(tmp_path, reason):
    federation = LocalFederation(tmp_path, train_with_markers, {} if "privacy" in reason else BUDGET)
    key_paths = [tmp_path / name / "local/site.key" for name in SITE_NAMES]
    keys = [path.read_bytes() for path in key_paths]
    for index, path in enumerate(key_paths):
        if "streaming" in reason:
            path.with_name("resources.json").unlink()
        elif "files" in reason:
            path.write_bytes(keys[index - 1])
    with pytest.raises(PlanError) as failure:
        federation.run_round(MODEL)
    assert reason in failure.value.__notes__[0] and count_script_runs(federation) == [0] * 5


def test_ledger_is_charged_and_exhausted_budget_stops_before_training(tmp_path):
    noise_multiplier = noise_for(epsilon=8, delta=1e-5, steps=2)
    federation = LocalFederation(
        tmp_path, train_with_markers, BUDGET, **DP_OPTIONS | {"noise_multiplier": noise_multiplier}
    )
    for _ in range(2):
        assert federation.run_round(MODEL).metrics is None
    with pytest.raises(RoundAborted, match="BudgetExhausted"):
        federation.run_round(MODEL)
    assert count_script_runs(federation) == [2] * 5 and find_markers(federation.traffic) == set()
    for name in SITE_NAMES:
        ledger = Ledger(open_store(tmp_path, name), unit="client", epsilon=8, delta=1e-5)
        assert ledger.spent.epsilon == pytest.approx(8, abs=0.05)


def test_budget_fixes_reply_time_and_hides_failure(tmp_path):
    def train_slowly(site_name, task):
        federation.sites[site_name].clock.skipped_seconds += 5 * int(site_name[-1])
        return fail_at_first_site(site_name, task)

    federation = LocalFederation(tmp_path, train_slowly, BUDGET, **DP_OPTIONS)
    times = {}
    federation.intercept = lambda name, step, _: times.update({(name, step): federation.sites[name].clock.get_time()})
    federation.run_round(MODEL)
    for name, site in federation.sites.items():
        assert times[name, "confirm"] - times[name, "upload"] >= 60 >= site.clock.skipped_seconds
    assert find_markers(federation.traffic) == set()


def test_job_ends_at_fixed_time_after_step(tmp_path):
    was_ending_blocked = []

    def end_job_during_training(site_name, task):
        if site_name == "site-1":
            ending.start()
            ending.join(0.1)
            was_ending_blocked.append(ending.is_alive())
        return train_with_markers(site_name, task)

    federation = LocalFederation(tmp_path, end_job_during_training, BUDGET, **DP_OPTIONS)
    engine = federation.sites["site-1"].engine
    start_time = federation.sites["site-1"].clock.get_time()
    ending = threading.Thread(target=engine.fire_event, args=(EventType.ABOUT_TO_END_RUN, engine.new_context()))
    federation.run_round(MODEL)
    ending.join()
    assert was_ending_blocked == [True]
    engine.fire_event(EventType.END_RUN, engine.new_context())
    assert federation.sites["site-1"].clock.get_time() >= start_time + 60 + 40


@pytest.mark.parametrize("cause", ["late", "fatal error"])
def test_visible_failure_under_budget_is_recorded(tmp_path, cause):
    def train(site_name, task):
        site = federation.sites[site_name]
        if site_name == "site-1" and cause == "late":
            site.clock.skipped_seconds += 61
        elif site_name == "site-1":
            site.executor.system_panic("the script's process died", site.engine.new_context())
        return train_with_markers(site_name, task)

    federation = LocalFederation(tmp_path, train, BUDGET, **DP_OPTIONS)
    federation.run_round(MODEL)
    assert [read_overruns(open_store(tmp_path, name)).uncovered_count for name in SITE_NAMES] == [1, 0, 0, 0, 0]
    if cause == "late":  # the site has left the study
        federation.run_round(MODEL)
        assert count_script_runs(federation) == [1, 2, 2, 2, 2]


def test_dp_does_not_noise_listed_constants(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    network.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    recipe = FedAvgRecipe(model=network, train_script=nvflare_client.__file__, min_clients=5)
    model = {name: tensor.numpy() + 1 for name, tensor in network.state_dict().items()}
    options = DP_OPTIONS | {"constants": ["mask", "0.w*"]}
    federation = LocalFederation(tmp_path, lambda _, task: task, BUDGET, recipe, **options)
    params = federation.run_round(model).params
    unchanged_names = {name for name in model if np.array_equal(params[name], model[name])}
    assert unchanged_names - {"1.running_var"} == {"mask", "0.weight", "1.num_batches_tracked"}


def test_dp_reads_ties_from_module_and_keeps_the_names_identical(tmp_path):
    network = torch.nn.Sequential(*[torch.nn.Linear(2, 2, bias=False)] * 2)
    model = dict(network.state_dict())
    federation = LocalFederation(tmp_path, lambda _, task: task, BUDGET, **DP_OPTIONS | {"constants": network})
    params = federation.run_round(model).params
    assert torch.equal(params["0.weight"], params["1.weight"])
    assert not torch.equal(params["0.weight"], model["0.weight"])


@pytest.mark.parametrize(
    ("recipe_options", "options", "message"),
    [
        ({"exclude_vars": "bias"}, {}, "exclude_vars"),
        ({"aggregation_weights": {"site-1": 2.0}}, {}, "aggregation_weights"),
        ({"stop_cond": "accuracy >= 1"}, {}, "list it in `metrics`"),
        ({}, {"clip": 1.0}, "noise_multiplier"),
        ({}, {"clip": 1.0, "noise_multiplier": 1.0}, "Pass add_secure_aggregation `constants="),
        ({}, {"tied": ["a", "b"]}, "tied must be"),
        ({}, {"timeout": 0}, "timeout"),
    ],
)
def test_unsupported_option_is_rejected_when_job_is_built(recipe_options, options, message):
    with pytest.raises(InputError, match=message):
        add_secure_aggregation(create_recipe(**recipe_options), **options)


def test_simulation_rejects_job_that_does_not_match_it(tmp_path):
    recipe = create_recipe()
    environment = SecureSimEnv(num_clients=5, workspace_root=str(tmp_path), epsilon=8)
    with pytest.raises(InputError, match="needs a recipe with add_secure_aggregation"):
        recipe.run(environment)
    add_secure_aggregation(recipe)
    with pytest.raises(InputError, match="`clip`"):
        recipe.run(environment)


def test_guide_privacy_file_loads_and_joins_round(tmp_path):
    guide = (ROOT / "docs/nvflare.md").read_text(encoding="utf-8")
    privacy_text, budget_text = re.findall(r"```json\n(.*?)```", guide, re.DOTALL)
    assert json.loads(budget_text) == BUDGET
    federation = LocalFederation(tmp_path, train_with_markers)
    site = federation.sites["site-1"]
    (tmp_path / "site-1/local/privacy.json").write_text(privacy_text)
    manager = create_privacy_manager(site.engine.get_workspace(), names_only=False)
    assert manager.is_policy_defined() and type(manager.components["secagg"]) is SecureSite
    site.engine.handlers[0] = manager.components["secagg"]
    del site.engine.aux_runner.topic_table["secagg"]
    manager.components["secagg"].handle_event(EventType.ABOUT_TO_START_RUN, site.engine.new_context())
    assert_matches_fedavg(federation.run_round(MODEL), SITE_NAMES)


def test_example_exports_job_without_library_source(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/nvflare")
    monkeypatch.syspath_prepend(ROOT / "examples/nvflare")
    recipe = runpy.run_path("job.py")["create_recipe"]()
    add_secure_aggregation(recipe, **DP_OPTIONS | {"constants": recipe.model})
    recipe.export(str(tmp_path))
    assert {path.name for path in tmp_path.glob("**/*.py")} == {"client.py", "model.py"}
    server_config = json.loads(next(tmp_path.glob("**/config_fed_server.json")).read_text())
    assert server_config["workflows"][0]["args"]["aggregator"]["args"]["options"]["constants"] == ["0.bias", "0.weight"]
    assert "SecureSiteFilter" in next(tmp_path.glob("**/config_fed_client.json")).read_text()
