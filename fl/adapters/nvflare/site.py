"""The site's side: a component that keeps the script's results at the site, and answers each phase of a round."""

import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.logging.constants import is_log_streaming_allowed

from secagg import wire
from secagg.dp import Clock, PrivatePolicy
from secagg.dp.budget.overruns import update_overruns
from secagg.errors import InputError, ProtocolViolation, SecAggError
from secagg.fl.adapters.host.interface import AppResult, Envelope, ModelArrays
from secagg.fl.adapters.host.site import PATH_KEYS, PrivacySettingsError, Site, open_site
from secagg.fl.adapters.host.upload import describe_failure, handle_request
from secagg.fl.adapters.nvflare.envelope import (
    SECURE_TASK_HEADER,
    create_refusal,
    pack_envelope,
    pack_task_reply,
    unpack_envelope,
)
from secagg.fl.adapters.nvflare.internals import (
    HOST,
    TOPIC,
    Execute,
    TaskGuard,
    disable_executors,
    download_tensors,
    find_guard,
    logger,
)
from secagg.fl.adapters.nvflare.training_task import TrainingTask
from secagg.protocol.policy import Policy

_MAX_SHUTDOWN_SECONDS = 40.0  # NVFlare waits up to 30 seconds for the script's thread


class SecureSite(TaskGuard):
    """A component for a site's `privacy.json`. The site's jobs then send results only as masked inputs.

    It refuses every task but `train`, and blocks federated events, streamed logs and the text of errors.

    Args:
        settings: The `secagg-*` settings: the site's files, relative to its `local` directory, and its privacy.
        policy: What the site requires of a round, or the arguments of that `Policy`.
        clock: Measures and waits for `secagg-step-seconds`; by default, the real clock.

    Raises:
        InputError: `policy` has an unknown or invalid argument.
    """

    def __init__(
        self,
        settings: Mapping[str, object],
        policy: Policy | Mapping[str, object] | None = None,
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        self._settings = dict(settings)
        try:
            self._policy = policy if isinstance(policy, Policy) else Policy(**(policy or {}))  # type: ignore[arg-type]
        except TypeError as error:
            raise InputError(f"the policy of SecureSite is invalid: {error}") from None
        self._clock = clock or Clock()
        self._site: Site | None = None
        self._script: _ScriptRun | None = None
        self._state = Envelope()
        self._roster_cache = Envelope()
        self._exit_time: float | None = None
        self._lock = threading.Lock()  # held during a fixed-time step, so that nothing is answered earlier

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """React to the start and the end of a job. NVFlare calls this method.

        Args:
            event_type: The event's name.
            fl_ctx: The event's context.
        """
        if event_type == EventType.ABOUT_TO_START_RUN:
            engine = fl_ctx.get_engine()
            if find_guard(engine) is not self or self._allows_log_streaming(fl_ctx):
                disable_executors(engine)  # the site will refuse to train, so the script must not read its data
            engine.register_aux_message_handler(TOPIC, self._handle_phase)
        elif event_type == EventType.ABOUT_TO_END_RUN:
            with self._lock:  # the time at which the job ends must not reveal the script's duration
                self._script = None
                if self._site and self._site.step_seconds:
                    self._exit_time = self._clock.get_time() + min(self._site.step_seconds, _MAX_SHUTDOWN_SECONDS)
        elif event_type == EventType.END_RUN and self._exit_time is not None:
            self._clock.wait_until(self._exit_time)  # a script that has failed stops sooner than a running one
        elif event_type == EventType.FATAL_SYSTEM_ERROR and find_guard(fl_ctx.get_engine()) is self:
            self._record_fatal_error(fl_ctx)

    def requires_materialized_task_result(self, task_name: str) -> bool:
        """Tell NVFlare to fetch the tensors from a script in another process, rather than refer the server to them.

        Args:
            task_name: The task that the script runs.

        Returns:
            True.
        """
        return True

    def _record_fatal_error(self, fl_ctx: FLContext) -> None:
        """The server sees the job end early, and the data may be the cause, even before the first task."""
        try:
            policy = (self._site or self._open_site(fl_ctx)).policy
        except SecAggError as error:
            logger.error("secagg: cannot record the job's fatal error in the site's store: %s", error)
            return
        if isinstance(policy, PrivatePolicy):
            update_overruns(policy.ledger.store, lambda overruns: overruns.add_uncovered(1, 0))

    def _handle_task(self, name: str, data: Shareable, execute: Execute, fl_ctx: FLContext) -> Shareable:
        if name != AppConstants.TASK_TRAIN or not (isinstance(data, Shareable) and data.get_header(SECURE_TASK_HEADER)):
            logger.warning("secagg: refused task %.80r: this site only trains, with add_secure_aggregation", name)
            return make_reply(ReturnCode.TASK_UNSUPPORTED)
        with self._lock:
            self._script = None
            try:
                return pack_task_reply(self._accept_training_task(data, execute, fl_ctx))
            except Exception as error:
                return pack_task_reply(create_refusal(describe_failure(HOST, error, self._site)))

    def _accept_training_task(self, data: Shareable, execute: Execute, fl_ctx: FLContext) -> Envelope:
        site = self._reopen_site(fl_ctx)
        try:
            task = TrainingTask.parse(download_tensors(data, fl_ctx))
        except InputError as error:
            raise ProtocolViolation(str(error)) from None
        script = _ScriptRun(task, execute, fl_ctx.get_job_id())
        if site.step_seconds is None:
            # Without a budget the script runs now, as in plain NVFlare, so that no phase's timeout has to cover it.
            script.compute_result()
        self._script = script
        return Envelope(step_seconds=wire.pack(site.step_seconds or 0.0))

    def _reopen_site(self, fl_ctx: FLContext) -> Site:
        """Called for every message, since opening checks the store for an overrun, after which the site has left."""
        self._site = None
        self._site = self._open_site(fl_ctx)
        return self._site

    def _allows_log_streaming(self, fl_ctx: FLContext) -> bool:
        return bool(is_log_streaming_allowed(fl_ctx))

    def _open_site(self, fl_ctx: FLContext) -> Site:
        if self._allows_log_streaming(fl_ctx):
            # The site's parent process uploads the error log after the job, out of this component's reach.
            raise PrivacySettingsError('logs can quote data: set "allow_log_streaming": false in resources.json')
        return self._open_files(self._settings, fl_ctx)

    def _open_files(self, settings: Mapping[str, object], fl_ctx: FLContext) -> Site:
        directory = Path(fl_ctx.get_engine().get_workspace().get_site_config_dir())
        paths = {key: str(directory / path) for key in PATH_KEYS if isinstance(path := settings.get(key), str)}
        site = open_site({**settings, **paths}, self._policy, self._roster_cache)
        if site.identity.name != (client_name := fl_ctx.get_identity_name()):
            raise InputError(
                f"secagg-identity is named {site.identity.name!r}; expected {client_name!r}, as in NVFlare"
            )
        return site

    def _handle_phase(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        with self._lock:
            try:
                if self._script is None:
                    raise ProtocolViolation("this site has no training task; it may have restarted")
                site, fields = self._reopen_site(fl_ctx), unpack_envelope(request)
                return pack_envelope(handle_request(HOST, site, self._state, fields, self._script, self._clock))
            except Exception as error:
                return pack_envelope(create_refusal(describe_failure(HOST, error, self._site)))


class _ScriptRun:
    """The `App` of one training task. The script runs at most once, even if the round is retried."""

    def __init__(self, task: TrainingTask, execute: Execute, job_id: str) -> None:
        self._task = task
        self._execute = execute
        self._job_id = job_id

    def encode_context(self, packed_spec: bytes) -> bytes:
        return self._task.encode_context(self._job_id, packed_spec)

    def read_model(self, model_key: str) -> ModelArrays:
        return self._task.model

    def compute_result(self) -> AppResult:
        return self._task.read_result(self._reply)

    @cached_property
    def _reply(self) -> Shareable:
        return self._execute(self._task.create_script_input())
