"""The server's side: an aggregator for FedAvg that runs a secure round among the sites that accepted the task."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from secagg import wire
from secagg.dp.budget.timing import MAX_STEP_SECONDS
from secagg.errors import SecAggError
from secagg.fl.adapters.host.aggregator import SecureAggregator
from secagg.fl.adapters.host.interface import Envelope
from secagg.fl.adapters.nvflare.envelope import SECURE_TASK_HEADER, pack_envelope, unpack_reply
from secagg.fl.adapters.nvflare.internals import HOST, TOPIC, select_best_model
from secagg.fl.adapters.nvflare.training_task import WEIGHT_KEY, TrainingTask
from secagg.fl.keyfiles import load_roster
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Phase
from secagg.validation import validate_float

_TASK_STEP = "train"


def create_aggregator(roster: Roster, options: Mapping[str, Any]) -> SecureAggregator:
    """Return the aggregator for `options`, the JSON form of the arguments of `add_secure_aggregation`."""
    threat = options.get("threat") and ThreatModel(**options["threat"])
    return SecureAggregator(HOST, roster, weight_key=WEIGHT_KEY, **{**options, "threat": threat})


class SecureModelAggregator(ModelAggregator):  # type: ignore[misc]
    """The component that `add_secure_aggregation` puts in a job. NVFlare stores its arguments as JSON."""

    def __init__(self, roster: str, timeout: float, options: dict[str, Any]) -> None:
        super().__init__()
        self.roster = roster
        self.timeout = timeout
        self.options = options
        self._aggregator: SecureAggregator | None = None
        self._task_data = Shareable()
        self._task_replies: dict[str, Envelope | str] = {}

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Open the roster when the job starts, and mark each training task as the start of a secure round."""
        super().handle_event(event_type, fl_ctx)
        if event_type == EventType.START_RUN:
            directory = Path(fl_ctx.get_engine().get_workspace().get_site_config_dir())
            try:
                self._aggregator = create_aggregator(load_roster(directory / self.roster), self.options)
            except SecAggError as error:
                self.system_panic(f"secagg: {error}", fl_ctx)
        elif event_type == AppEventType.BEFORE_TRAIN_TASK and self._aggregator:
            self._task_data = fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)
            self._task_data.set_header(SECURE_TASK_HEADER, True)

    def reset_stats(self) -> None:
        """Start a new round."""
        self._task_replies = {}

    def accept_model(self, model: FLModel) -> None:
        """Record a site's reply to the training task, which holds no model."""
        self._task_replies[model.meta["client_name"]] = unpack_reply(model.params)

    def aggregate_model(self) -> FLModel:
        """Run a secure round, and return the new model with the pooled metrics."""
        assert self._aggregator is not None
        task = TrainingTask.parse(self._task_data)
        step_seconds = dict(self._iterate_ready_sites(self._aggregator))
        channel = _AuxChannel(self.fl_ctx, task, self.timeout, step_seconds)
        result = self._aggregator.average_models(channel, sorted(step_seconds), task.model)
        metrics = {name: value for name, value in result.metrics.items() if name != WEIGHT_KEY}
        if task.round_headers[AppConstants.CURRENT_ROUND]:  # the selector skips the initial model
            select_best_model(metrics, self.fl_ctx)
        return FLModel(ParamsType.FULL, task.convert_to_params(result.arrays), metrics=metrics or None)

    def _iterate_ready_sites(self, aggregator: SecureAggregator) -> Iterator[tuple[str, float]]:
        """Yield the name and the fixed reply time of each site that accepted the task, and record the others."""
        driver = aggregator.driver
        for name, reply in self._task_replies.items():
            if isinstance(reply, str):
                driver.record_failure(name, _TASK_STEP, f"{reply!r:.1000}")
            elif name not in driver.roster:
                driver.record_failure(name, _TASK_STEP, "it is not on the server's roster")
            else:
                try:
                    seconds = wire.unpack(float, reply["step_seconds"])
                    yield name, seconds and validate_float(seconds, "step_seconds", 1e-6, MAX_STEP_SECONDS)
                except SecAggError as error:
                    driver.record_failure(name, _TASK_STEP, error)


@dataclass(frozen=True)
class _AuxChannel:
    """The `Channel` of one round, over NVFlare's auxiliary messages."""

    fl_ctx: FLContext
    task: TrainingTask
    timeout: float
    step_seconds: Mapping[str, float]

    def encode_context(self, packed_spec: bytes) -> bytes:
        return self.task.encode_context(self.fl_ctx.get_job_id(), packed_spec)

    def send_requests(self, step: str, requests: Mapping[str, Envelope]) -> Iterator[tuple[str, Envelope | str]]:
        # One thread for each site, since `multicast_aux_requests` raises TypeError in NVFlare 2.9.0.
        with ThreadPoolExecutor(max(len(requests), 1)) as pool:
            for future in as_completed(pool.submit(self._send_request, step, *item) for item in requests.items()):
                name, reply = future.result()
                return_code = ReturnCode.TIMEOUT if reply is None else reply.get_return_code()
                if return_code == ReturnCode.OK:
                    yield name, unpack_reply(reply)
                elif return_code != ReturnCode.TIMEOUT:
                    yield name, f"NVFlare returned {return_code}"

    def _send_request(self, step: str, name: str, request: Envelope) -> tuple[str, Shareable | None]:
        timeout = self.timeout + (self.step_seconds[name] if step == Phase.UPLOAD else 0)
        engine = self.fl_ctx.get_engine()
        with engine.new_context() as fl_ctx:
            replies = engine.send_aux_request([name], TOPIC, pack_envelope(request), timeout, fl_ctx)
        return name, (replies or {}).get(name)
