"""NVFlare's own client runners in one process, with their network replaced by calls that record each message."""

import json
from copy import deepcopy
from types import SimpleNamespace

from nvflare.apis.dxo import from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.workspace import Workspace
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.np.recipes import NumpyFedAvgRecipe
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.utils import fobs
from nvflare.private.fed.client.client_engine_executor_spec import TaskAssignment
from nvflare.private.fed.client.client_run_manager import ClientRunManager
from nvflare.private.fed.client.client_runner import ClientRunner, ClientRunnerConfig, TaskRouter
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize

from secagg import Identity, Roster
from secagg.fl.adapters.nvflare import SecureSite, add_secure_aggregation
from secagg.fl.adapters.nvflare.internals import get_job, list_controllers
from secagg.fl.keyfiles import save_identity, save_roster
from tests.support import nvflare_client
from tests.support.clocks import SkippingClock
from tests.support.nvflare_simulator import SITE_NAMES

JOB_ID = "job"
FILE_SETTINGS = {"secagg-identity": "site.key", "secagg-roster": "roster.yaml", "secagg-store": "site.db"}
NO_PRIVACY = {"secagg-privacy": "none"}
BUDGET = {"secagg-epsilon": 8, "secagg-delta": 1e-5, "secagg-step-seconds": 60}


def create_recipe(**options):
    return NumpyFedAvgRecipe(model=[0.0], train_script=nvflare_client.__file__, min_clients=5, **options)


def create_workspace(directory, roster):
    for name in ("startup", "local", JOB_ID):
        (directory / name).mkdir(parents=True)
    (directory / JOB_ID / "meta.json").write_text("{}")
    (directory / "local/resources.json").write_text(json.dumps({"allow_log_streaming": False}))
    save_roster(directory / "local/roster.yaml", roster)
    return Workspace(str(directory), directory.name)


class ScriptExecutor(Executor):
    """Calls `train(site_name, task)`, which returns an `FLModel`."""

    def __init__(self, train):
        super().__init__()
        self.train = train
        self.call_count = 0

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        self.call_count += 1
        return FLModelUtils.to_shareable(self.train(fl_ctx.get_identity_name(), FLModelUtils.from_shareable(shareable)))


class LocalSite:
    def __init__(self, workspace, train, settings):
        self.clock = SkippingClock()
        self.guard = SecureSite(FILE_SETTINGS | settings, clock=self.clock)
        self.executor = ScriptExecutor(train)
        self.sent_topics = []
        router = TaskRouter()
        router.add_executor(["*"], self.executor)
        client = SimpleNamespace(client_args={}, client_name=workspace.site_name)
        self.engine = ClientRunManager(workspace.site_name, JOB_ID, workspace, client, {}, [self.guard])
        self.engine.cell = SimpleNamespace(
            fire_and_forget=lambda topic, **_: self.sent_topics.append(topic),
            fire_multi_requests_and_forget=lambda messages, **_: self.sent_topics.extend(messages),
        )
        self.runner = ClientRunner({}, ClientRunnerConfig(router, {}, {}), JOB_ID, self.engine)
        with self.engine.new_context() as fl_ctx:
            fl_ctx.set_prop(FLContextKey.WORKSPACE_ROOT, workspace.root_dir)
            self.engine.fire_event(EventType.ABOUT_TO_START_RUN, fl_ctx)
            self.engine.fire_event(EventType.START_RUN, fl_ctx)


class LocalFederation:
    """Five sites, and a server that calls the job's aggregator as FedAvg does.

    Attributes:
        traffic: The serialized replies of all sites.
        intercept: Called with a site's name, the step and the request. It may modify it, or return True to drop it.
    """

    def __init__(self, directory, train, settings=NO_PRIVACY, recipe=None, **options):
        nvflare_fobs_initialize()
        identities = list(map(Identity.generate, SITE_NAMES))
        roster = Roster.of(identities)
        self.sites = {}
        for identity in identities:
            workspace = create_workspace(directory / identity.name, roster)
            save_identity(directory / identity.name / "local/site.key", identity)
            self.sites[identity.name] = LocalSite(workspace, train, settings)
        self.traffic = b""
        self.intercept = lambda name, step, request: False
        self.run_manager = SimpleNamespace(components={})
        self.events = []
        self._workspace = create_workspace(directory / "server", roster)
        self._context_manager = FLContextManager(self, "server", JOB_ID)
        recipe = recipe or create_recipe()
        add_secure_aggregation(recipe, **options)
        self.aggregator = list_controllers(get_job(recipe))[0].aggregator
        self.aggregator.handle_event(EventType.START_RUN, self.new_context())

    def run_round(self, params, round_index=0):
        data = FLModelUtils.to_shareable(FLModel(params=params, current_round=round_index))
        fl_ctx = self.new_context()
        fl_ctx.set_prop(AppConstants.TRAIN_SHAREABLE, data, sticky=False)
        self.aggregator.handle_event(AppEventType.BEFORE_TRAIN_TASK, fl_ctx)
        self.aggregator.reset_stats()
        for name in self.sites:
            reply = self.send_task(name, "train", data)
            self.aggregator.accept_model(FLModel(params=from_shareable(reply).data, meta={"client_name": name}))
        return self.aggregator.aggregate_model()

    def send_task(self, name, task_name, data):
        site = self.sites[name]
        data = deepcopy(data)
        self.intercept(name, task_name, data)
        with site.engine.new_context() as fl_ctx:
            fl_ctx.set_peer_context(self.new_context())
            return self._record(site.runner._process_task(TaskAssignment(task_name, "task", data), fl_ctx), fl_ctx)

    # The methods of NVFlare's server engine that the aggregator calls.

    def send_aux_request(self, targets, topic, request, timeout, fl_ctx):
        [name] = targets
        if self.intercept(name, request.get("secagg", {}).get("step", b"").decode(), request):
            return {}
        request.set_peer_props({ReservedKey.IDENTITY_NAME: "server", ReservedKey.RUN_NUM: JOB_ID})
        engine = self.sites[name].engine
        with engine.new_context() as site_context:
            return {name: self._record(engine.dispatch(topic, request, site_context), site_context)}

    def new_context(self):
        return self._context_manager.new_context()

    def get_workspace(self):
        return self._workspace

    def fire_event(self, event_type, fl_ctx):
        self.events.append(event_type)

    def _record(self, reply, fl_ctx):
        message = fobs.dumps([reply, fl_ctx.get_all_public_props()])
        self.traffic += message
        return fobs.loads(message)[0]
