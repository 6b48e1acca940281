"""A training site: it answers each round from its own task, within its own policy."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np

from secagg.dp import Clock, NoisyEncoding, PrivatePolicy
from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array
from secagg.errors import InputError, PolicyViolation
from secagg.fl.client.callbacks import SiteCallback
from secagg.fl.client.model_change import compute_change, flatten_variables
from secagg.fl.client.model_sync import ModelQueryClient, SiteModel
from secagg.fl.client.participation import Participation
from secagg.fl.client.private_steps import PrivateSteps, create_private_steps
from secagg.fl.client.round_checks import validate_round_config
from secagg.fl.client.statistic_rounds import create_statistic_update
from secagg.fl.client.task_check import detect_statistics
from secagg.fl.client.training import train_epochs, validate_round_for_task
from secagg.fl.client.training_rounds import TrainingRounds
from secagg.fl.client.untimed_records import UntimedRecords
from secagg.fl.compression.mask import open_trainable_model
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.data import Data, get_record_count, is_indexable, is_split
from secagg.fl.evaluation import compute_sums
from secagg.fl.rounds.plaintext import PlaintextClient
from secagg.fl.rounds.queries import create_poll_reply
from secagg.fl.rounds.requests import (
    ModelRequest,
    PlaintextRequest,
    PollRequest,
    SecureRoundRequest,
    UploadCountRequest,
    parse_request,
)
from secagg.fl.rounds.train import LOSS_UNIT, STEP_UNIT, Context, RoundConfig
from secagg.fl.task import Task
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.policy import TimedStep
from secagg.protocol.session import Session
from secagg.protocol.store import Store
from secagg.transport import ClientMachine, ConnectionOptions, Event, OnEvent, PhaseBegan, PhaseEnded, participate


class Site:
    """One party's side of a training run.

    Args:
        identity: The site's key.
        roster: Everyone's public keys, from a source other than the coordinator.
        store: Holds the round journal and the ledger.
        task: The model, and the site's own data as `train` and optionally `test`.
        policy: What the site allows. It must state `privacy`.
        clock: Times the steps under a budget; by default, the system clock.
        callbacks: Hooks for auditing.

    Raises:
        InputError: `policy` lacks a required setting, or training under its budget could only yield noise.
    """

    def __init__(
        self,
        identity: Identity,
        roster: Roster,
        store: Store,
        task: Task,
        policy: SitePolicy | None = None,
        *,
        clock: Clock | None = None,
        callbacks: Iterable[SiteCallback] = (),
    ) -> None:
        if task.train is None or is_split(task.train):
            raise InputError("a site's task needs `train`: one data set, its own")
        self.identity = identity
        self.roster = roster
        self.store = store
        self.task = task
        self.data: Data = task.train
        self.policy = policy or SitePolicy()
        self.model = SiteModel(task.model, task.statistics)
        self.callbacks = list(callbacks)
        self.training_seconds = 0.0
        self._session = Session()
        self._has_left = False
        self._can_evaluate = self._has_test_set()
        self._steps = self._prepare_privacy(clock or Clock())
        detect_statistics(task, self.data, self.model, self.policy.budget)
        self._training_rounds = TrainingRounds(
            self.model, self._steps, UntimedRecords(task, self.data), self.train_model
        )
        self.round_policy = self.policy.create_round_policy(store)
        self._participation = Participation(store, identity.name, self.round_policy.has_budget)

    async def join(self, url: str, *, on_event: OnEvent | None = None, **options: Unpack[ConnectionOptions]) -> None:
        """Train until the run ends. The task's model then holds the final weights.

        Args:
            url: The coordinator's address.
            on_event: Receives the connection's events and this site's refusals.
            **options: The connection's keywords, as for `participate`.

        Raises:
            NoFinalModel: No round was completed, or this site refused all of its rounds.
            StepOverrun: A step missed its reply time, and the data may be the cause.
            TransportError: The coordinator cannot be reached, or rejects this site.
        """

        def handle_event(event: Event) -> None:
            if isinstance(event, PhaseBegan | PhaseEnded) and isinstance(event.machine, ModelQueryClient):
                return  # not an upload
            self._participation.handle_event(event)
            if on_event:
                on_event(event)

        for callback in self.callbacks:
            callback.on_start()
        self._has_left = False
        has_timed_steps = bool(self._steps.record or self._steps.client)
        try:
            final_message = await participate(
                url,
                self.identity,
                self.roster,
                self.create_client,
                self.compute_update,
                on_event=handle_event,
                step_seconds=None if has_timed_steps else 0,
                dedicated_thread=has_timed_steps,
                **options,
            )
        finally:
            self._has_left = True  # stops training, for which Python would wait at exit
        if self._steps.client:
            await asyncio.to_thread(self._steps.client.wait_until_idle)
        self.model.load(self._participation.read_final_model(final_message))
        for callback in self.callbacks:
            callback.on_finish(self.model)

    def create_client(self, message: bytes) -> ClientMachine:
        """Create the state machine for one round.

        Args:
            message: The round's first request.

        Returns:
            The machine that answers requests of that kind.

        Raises:
            PolicyViolation: The policy forbids that kind of request.
        """
        match parse_request(message):
            case SecureRoundRequest():
                return Client(
                    self.identity,
                    self.roster,
                    self.store,
                    self.round_policy,
                    on_reply=self._handle_reply,
                    session=self._session,
                )
            case UploadCountRequest() as request:
                return self._participation.create_reply(request)
            case ModelRequest() as request:
                return self.model.create_query_client(request, self._can_evaluate)
            case PlaintextRequest() as request:
                if not self.policy.allow_plaintext or self.policy.budget:
                    raise PolicyViolation(
                        "the round is in plaintext, which needs allow_plaintext and no privacy budget"
                    )
                return PlaintextClient(request)
            case PollRequest():
                if not self.policy.allow_reweighting or self.policy.budget:
                    raise PolicyViolation(
                        "the coordinator polls for Power-of-Choice; the policy does not allow_reweighting"
                    )
                return create_poll_reply(self.training_seconds)

    def compute_update(self, client: ClientMachine, context: bytes) -> Update | TimedStep:
        """Compute a round's update. Under a budget, only validate the round, from public values.

        Args:
            client: The round's machine, from `create_client`.
            context: The round's settings and the global model.

        Returns:
            The update or, under a budget, the step that reads the data.

        Raises:
            PolicyViolation: The policy forbids the round's settings.
            InputError: The weights do not fit the task's model.
        """
        if isinstance(client, ModelQueryClient):
            self.model.load_constants(context)
            return Update({})
        unpacked_context = Context.unpack(context)
        round_config = unpacked_context.round_config
        secure_round = client.round if isinstance(client, Client) else None
        variables = self.model.resolve_context(unpacked_context)
        for callback in self.callbacks:
            callback.on_model(secure_round, variables)
        validate_round_config(round_config, self.policy, is_secure=isinstance(client, Client))
        encoding = secure_round.encoding if secure_round else None
        is_noisy = isinstance(encoding, NoisyEncoding) or (isinstance(client, PlaintextClient) and client.is_noisy)
        is_statistic = isinstance(encoding, Statistic) or round_config.normalize
        self._participation.begin_round(round_config, is_noisy and not is_statistic)  # a statistic is no training step
        if secure_round and isinstance(self.round_policy, PrivatePolicy):
            self.round_policy.set_study(secure_round, round_config.study)
        if is_statistic and secure_round:
            self.model.load(variables)
            steps = self._steps.scans
            return create_statistic_update(self.task, self.data, secure_round, round_config, context, steps)
        if round_config.evaluate:
            if self.policy.budget or not self._can_evaluate:
                raise PolicyViolation("the round asks for metrics, and this site has no test set, or has a budget")
            self.model.load(variables)
            return Update(compute_sums(self.task, self.task.test), context=context)
        validate_round_for_task(self.task, round_config)
        return self._training_rounds.create_update(self.data, secure_round, round_config, variables, context, is_noisy)

    def train_model(self, round_config: RoundConfig) -> dict[str, Array]:
        """Run local training on the task's model.

        Args:
            round_config: The round's settings.

        Returns:
            The change of the trainable values as "update", those of the "statistics" and the "counters", and the
            scaled "steps" and "loss".

        Raises:
            InputError: The site has no records.
        """
        if not get_record_count(self.data):
            raise InputError("this site has no examples")
        start_time = time.monotonic()
        initial_values = flatten_variables(self.model.state)

        def should_stop(step_count: int) -> bool:
            is_reply_due = self._steps.client is not None and self._steps.client.should_stop()
            return self._has_left or is_reply_due or self.has_timed_out(round_config, step_count, start_time)

        with open_trainable_model(self.task.model, round_config.compression, round_config.round) as model:
            step_count, loss = train_epochs(replace(self.task, model=model), self.data, round_config, should_stop)
        state = self.model.state
        self.model.validate_shapes(state)
        if not self.policy.budget:  # an error would depend on the data, so there the next round restores the buffers
            self.model.validate_constants(state)
        values = compute_change(initial_values, state)
        if round_config.per_step:
            values["update"] /= step_count
        if factor := round_config.factors.get(self.identity.name):
            values["update"] *= factor
            values["statistics"] *= factor
        self.training_seconds = time.monotonic() - start_time
        return values | {
            "steps": np.array(step_count * STEP_UNIT),
            "loss": np.array(round(float(np.clip(np.nan_to_num(loss), -LOSS_UNIT, LOSS_UNIT)) * LOSS_UNIT)),
        }

    def has_timed_out(self, round_config: RoundConfig, step_count: int, start_time: float) -> bool:
        """Decide whether local training stops after the current step.

        Args:
            round_config: The round's settings.
            step_count: The steps taken so far, for subclasses that simulate a site's speed.
            start_time: When training began, by `time.monotonic`.

        Returns:
            Whether `time_budget_seconds` has elapsed.
        """
        timeout = round_config.training.time_budget_seconds
        return timeout is not None and time.monotonic() - start_time >= timeout

    def _has_test_set(self) -> bool:
        """Under a budget the coordinator sees the result, so it follows from types alone."""
        test, budget = self.task.test, self.policy.budget
        if test is None:
            return False
        return budget.unit == "record" and is_indexable(test) if budget else get_record_count(test) > 0

    def _handle_reply(self, client: Client, phase: Phase, request: Buffer, reply: bytes) -> None:
        for callback in self.callbacks:
            callback.on_reply(client, phase, request, reply)

    def _prepare_privacy(self, clock: Clock) -> PrivateSteps:
        self.policy.require_privacy_statement()
        budget = self.policy.budget
        return create_private_steps(self.task, self.data, budget, self.store, clock) if budget else PrivateSteps()
