"""All use of NVFlare's private API: the hooks that put a site's guard around everything that its job process sends.

NVFlare's filters cannot do that. They miss the executor's errors, federated events and streamed logs, a job's filters
run after the site's, and the simulator ignores a site's scopes.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import nvflare
from nvflare.apis.executor import Executor
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.utils.task_utils import contains_lazy_download_ref, materialize_lazy_download_refs
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.private.aux_runner import AuxRunner
from nvflare.private.fed.client.client_engine_executor_spec import TaskAssignment
from nvflare.private.fed.client.client_run_manager import ClientRunManager
from nvflare.private.fed.client.client_runner import ClientRunner
from nvflare.widgets.widget import WidgetID

from secagg.fl.adapters.host.interface import Host
from secagg.fl.adapters.versions import warn_if_untested

type Execute = Callable[[Shareable], Shareable]

TOPIC = "secagg"
# These requests carry a task ID at most.
_OUTGOING_TOPICS = {ReservedTopic.SYNC_RUNNER, ReservedTopic.JOB_HEART_BEAT, ReservedTopic.TASK_CHECK}
# Not TASK_CHECK, whose reply tells whether the script is still training.
_INCOMING_TOPICS = {ReservedTopic.END_RUN, TOPIC}

logger = logging.getLogger("secagg.nvflare")
HOST = Host(logger, "add_secure_aggregation", "SecureSite")


class TaskGuard(FLComponent, ABC):  # type: ignore[misc]
    """A component that replies to every task of its process. Creating one installs the hooks."""

    def __init__(self) -> None:
        super().__init__()
        install_hooks()

    @abstractmethod
    def _handle_task(self, name: str, data: Shareable, execute: Execute, fl_ctx: FLContext) -> Shareable:
        """Return the reply for the server. `execute` runs the job's filters and executor, and sends nothing."""


def find_guard(engine: Any) -> TaskGuard | None:
    """Return the guard of a site's engine, or None if there are several: a job may bring one with weaker settings."""
    guards = [handler for handler in engine.handlers if isinstance(handler, TaskGuard)]
    return guards[0] if len(guards) == 1 else None


def disable_executors(engine: Any) -> None:
    """Stop sending events to the job's executors. They start the script on `START_RUN`, before any task."""
    engine.handlers = [handler for handler in engine.handlers if not isinstance(handler, Executor)]


@cache
def install_hooks() -> None:
    """Wrap NVFlare's classes, before the process can receive a task. A site without a guard then refuses all tasks."""
    warn_if_untested("nvflare", nvflare.__version__, "2.9", "a site may send data that the adapter does not block")
    ClientRunner._do_process_task = _guard_tasks(ClientRunner._do_process_task)
    ClientRunManager.get_widget = _hide_info_collector(ClientRunManager.get_widget)
    AuxRunner.send_aux_request = _restrict_outgoing_topics(AuxRunner.send_aux_request, topic_index=1)
    AuxRunner.multicast_aux_requests = _restrict_outgoing_topics(AuxRunner.multicast_aux_requests, topic_index=0)
    AuxRunner.dispatch = _restrict_incoming_topics(AuxRunner.dispatch)


def _guard_tasks(process_task: Callable[..., Shareable]) -> Callable[..., Shareable]:
    @wraps(process_task)
    def process_guarded_task(runner: ClientRunner, task: TaskAssignment, fl_ctx: FLContext) -> Shareable:
        peer_context = fl_ctx.get_peer_context()

        def execute(data: Shareable) -> Shareable:
            # A separate context, since NVFlare sends the public properties of `fl_ctx` with the reply.
            with runner.engine.new_context() as task_context:
                task_context.set_peer_context(peer_context)
                return process_task(runner, TaskAssignment(task.name, task.task_id, data), task_context)

        fl_ctx.set_prop(FLContextKey.TASK_NAME, task.name, private=True, sticky=False)
        fl_ctx.set_prop(FLContextKey.TASK_ID, task.task_id, private=True, sticky=False)
        guard = find_guard(runner.engine)
        if guard is None:
            logger.error("secagg: expected one SecureSite, but privacy.json has no `scopes` or the job adds another")
            return make_reply(ReturnCode.TASK_UNSUPPORTED)
        return guard._handle_task(task.name, task.data, execute, fl_ctx)

    return process_guarded_task


def _hide_info_collector(get_widget: Callable[..., Any]) -> Callable[..., Any]:
    """The server's `show_errors` and `show_stats` read the error log and the running tasks from that widget."""

    @wraps(get_widget)
    def get_visible_widget(engine: ClientRunManager, widget_id: str) -> Any:
        return None if widget_id == WidgetID.INFO_COLLECTOR else get_widget(engine, widget_id)

    return get_visible_widget


def _restrict_outgoing_topics(send: Callable[..., Any], topic_index: int) -> Callable[..., Any]:
    @wraps(send)
    def send_if_allowed(runner: AuxRunner, *args: Any, **kwargs: Any) -> Any:
        topic = kwargs["topic"] if "topic" in kwargs else args[topic_index]
        if isinstance(runner.engine, ClientRunManager) and topic not in _OUTGOING_TOPICS:
            _log_blocked_topic(topic)
            return {}
        return send(runner, *args, **kwargs)

    return send_if_allowed


def _restrict_incoming_topics(dispatch: Callable[..., Shareable]) -> Callable[..., Shareable]:
    @wraps(dispatch)
    def dispatch_if_allowed(runner: AuxRunner, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        if isinstance(runner.engine, ClientRunManager) and topic not in _INCOMING_TOPICS:
            logger.warning("secagg: this site rejects requests with topic %.80r", topic)
            return make_reply(ReturnCode.TOPIC_UNKNOWN)
        return dispatch(runner, topic, request, fl_ctx)

    return dispatch_if_allowed


@cache
def _log_blocked_topic(topic: str) -> None:
    logger.warning("secagg: this site does not send messages with topic %r, such as metrics or logs", topic)


def download_tensors(data: Shareable, fl_ctx: FLContext) -> Shareable:
    """Return `data` with its tensors. For a script in another process, NVFlare delivers only references to them."""
    if not contains_lazy_download_ref(data):
        return data
    return materialize_lazy_download_refs(data, fl_ctx.get_engine().get_cell(), fl_ctx.get_run_abort_signal())


def get_job(recipe: Any) -> Any:
    """Return the `FedJob` that `recipe` builds."""
    return recipe._job


def list_controllers(job: Any) -> list[Any]:
    """Return the controllers of the server's workflows."""
    return [workflow.controller for workflow in job._deploy_map["server"].app_config.workflows]


def select_best_model(metrics: dict[str, Any], fl_ctx: FLContext) -> None:
    """Pass the pooled metrics to the job's model selector, which otherwise reads them from each site's reply."""
    for selector in fl_ctx.get_engine().run_manager.components.values():
        if isinstance(selector, IntimeModelSelector) and isinstance(value := metrics.get(selector.key_metric), float):
            selector.raw_validation_metric_weighted_sum = value
            selector.validation_metric_weighted_sum = -value if selector.negate_key_metric else value
            selector.validation_metric_sum_of_weights = 1
            selector.handle_event(AppEventType.BEFORE_AGGREGATION, fl_ctx)
