"""A scripted coordinator for one real site, over a WebSocket on loopback. It records all that it can observe."""

import asyncio
import copy
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import numpy as np

from secagg.dp import ClientLevel, GroupLevel, RecordLevel
from secagg.dp.mechanisms.statistic import Statistic, compute_clip
from secagg.encoding.base import Encoding
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.tensors import Layout
from secagg.errors import RoundAborted
from secagg.fl.client.site import Site
from secagg.fl.config.sections import LocalTraining
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.normalization import count_normalization_terms, find_normalization
from secagg.fl.private_evaluation import EVALUATION_TERM_COUNT
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.fl.shared_model import SharedModel
from secagg.fl.site_check.clock import WorkClock
from secagg.fl.site_check.probes import REACTION_SECONDS, SITE_NAME, RecordingServer
from secagg.fl.site_check.scripts import RoundRequest, Script
from secagg.fl.task import Task
from secagg.planning.plans import ThreatModel
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import Phase
from secagg.protocol.policy import Policy
from secagg.protocol.server import Server
from secagg.protocol.session import Session
from secagg.protocol.store import MemoryStore
from secagg.transport import Deadlines, Hub

type Observation = dict[str, Any]

_NOISE_MULTIPLIER = 1000.0  # so that any budget pays for all the rounds
_RUNS_PER_BUDGET = 16
_MAX_GROUP_SIZE = 3
_CALLS_PER_STEP = 50  # of the slowest kind, so that long training reaches the reply time
_LOGIN_SECONDS = 60.0
_DEADLINES = Deadlines(upload=1e6)  # above any reply time on the injected clock


async def observe_site(
    make_site: Callable[..., Site], task: Task, policy: SitePolicy, script: Script
) -> list[Observation]:
    """Start a site, and return an observation of each round in `script`, up to the one in which the site leaves."""
    coordinator = _ScriptedCoordinator(task, policy)
    site = make_site(coordinator.identity, coordinator.roster, MemoryStore(), task, policy, clock=coordinator.clock)
    site.model.load_constants(coordinator.serialize_constants())
    async with coordinator.hub as hub:
        site_task = asyncio.create_task(site.join(hub.url))
        try:
            await hub.wait_for(1, _LOGIN_SECONDS)
            observations = []
            for request in script:
                observations.append(await coordinator.run_round(request))
                if not observations[-1]["connected"]:
                    break
            return observations
        finally:
            site_task.cancel()
            await asyncio.gather(site_task, return_exceptions=True)


class _ScriptedCoordinator:
    def __init__(self, task: Task, policy: SitePolicy) -> None:
        assert policy.budget is not None
        self._budget = policy.budget
        self._max_epochs = policy.max_epochs
        self._model = SharedModel(copy.deepcopy(task.model), task.statistics)
        self._colluder_count = policy.colluders or 1
        self.identity = Identity.generate(SITE_NAME)
        peer_count = self._colluder_count + max(policy.honest or 0, 2)  # so that one may drop out
        self._peers = [Identity.generate(f"peer-{index}") for index in range(peer_count)]
        self.roster = Roster.of([self.identity, *self._peers])
        self._session = Session()
        self._has_all_keys = False
        self._peer_states = {peer.name: (MemoryStore(), Session()) for peer in self._peers}
        self.hub = Hub(self.roster)
        # A site may call its model once for each record.
        record_count = (self._budget.capacity or 0) * (_MAX_GROUP_SIZE if self._budget.unit == "group" else 1)
        call_count = _CALLS_PER_STEP + (0 if self._budget.unit == "client" else record_count)
        self.clock = WorkClock(task.model, (self._budget.step_seconds or 1.0) / call_count)
        self._loop = asyncio.get_running_loop()
        self._round_number = 0
        self._observation: Observation = {}
        self._work_started = threading.Event()
        self._abandoned_exchange: asyncio.Task[None] | None = None  # is cancelled when the work starts
        self._ping: futures.Future[None] | None = None

    def serialize_constants(self) -> bytes:
        """Return the constants that a site needs before its first round."""
        return self._model.serialize_constants()

    async def run_round(self, request: RoundRequest) -> Observation:
        """Run one round, then announce another: its first reply shows when the site is free again."""
        observation = self._observation = {}
        self._work_started.clear()
        self.clock.on_call = self._observe_call
        self._ping = None
        start_time = self.clock.get_time()

        def record_reply(phase: Phase, size: int) -> None:
            observation[f"{phase} reply"] = f"{size} bytes at {self.clock.get_time() - start_time:.9g} s"

        def record_next_reply(phase: Phase, size: int) -> None:
            observation["the next round's first reply"] = f"at {self.clock.get_time() - start_time:.9g} s"

        exchange = asyncio.create_task(self._run_exchange(request, request.abort_phase or Phase.UPLOAD, record_reply))
        self._abandoned_exchange = exchange if request.abort_phase is Phase.UPLOAD else None
        await asyncio.wait([exchange])
        if not exchange.cancelled():
            exchange.result()
        refusal = self.hub.refusals.get(SITE_NAME)
        # These race with the abort or the refusal, on any data.
        if request.abort_phase is Phase.UPLOAD:
            observation.pop(f"{Phase.UPLOAD} reply", None)
        if refusal and not request.abort_phase:
            observation["refusal"] = f"{refusal} at {self.clock.get_time() - start_time:.9g} s"
        if refusal or request.must_be_refused or request.abort_phase:
            observation.pop(f"{Phase.SHARE} reply", None)
            observation.pop(f"{Phase.ADVERTISE} reply", None)
        # The wrong layout keeps the site from starting any work for this announcement.
        await self._run_exchange(RoundRequest("recovery", layout="one value"), Phase.ADVERTISE, record_next_reply)
        observation["connected"] = SITE_NAME in self.hub.connected
        may_vary = self._budget.unit == "client" or (request.statistic and self._budget.step_seconds)
        if may_vary and not request.must_be_refused:
            observation.pop("model calls", None)  # these are not padded, so only their time could show
        return observation

    async def _run_exchange(
        self, request: RoundRequest, last_phase: Phase, record: Callable[[Phase, int], None]
    ) -> None:
        self._round_number += 1
        training = LocalTraining(epochs=min(request.epochs, self._max_epochs), batch_size=request.batch_size)
        model = request.craft_model(self._model)
        purposes = {"evaluate": request.statistic == "evaluate", "normalize": request.statistic == "normalize"}
        context = Context.create(RoundConfig(round=1, training=training).model_copy(update=purposes), model).pack()
        encoding = self._create_encoding(request)
        if not request.has_recovery and not (request.has_known_keys and self._has_all_keys):
            self._session = Session()
        threat = ThreatModel(self._colluder_count, dropouts=int(request.has_recovery))
        server = Server(
            self.roster, encoding, self._round_number, threat=threat, context=context, session=self._session
        )
        peer_policy = Policy(colluders=self._colluder_count, honest=0, encodings=(type(encoding),))
        peers = {}
        for peer in self._peers:
            store, session = self._peer_states[peer.name]
            peers[peer.name] = Client(peer, self.roster, store, peer_policy, session=session)
        machine = RecordingServer(server, peers, last_phase, record, self._work_started)
        machine.truncates_upload_request = request.corruption == "request"
        if request.corruption == "context":
            context = Context.create(RoundConfig(round=2, training=training), model).pack()
        try:
            with suppress(RoundAborted):
                await self.hub.run_round(machine, context, _DEADLINES)
        finally:
            if not request.has_recovery:
                self._has_all_keys = server.phase is Phase.UPLOAD

    def _create_encoding(self, request: RoundRequest) -> Encoding:
        is_record_level = (self._budget.unit != "client") != (request.encoding == "other unit")
        state = self._model.state
        count = state.trainable_count if is_record_level else state.float_count
        if request.statistic:
            layer = find_normalization(self._model.module) if request.statistic == "normalize" else None
            count = count_normalization_terms(layer) if layer else EVALUATION_TERM_COUNT
        count = {"one value": 1 + (count == 1), "one more value": count + 1}.get(request.layout, count)
        layout = Layout.of({"other" if request.layout == "other name" else "update": np.empty(count, np.float32)})
        noise = max(_NOISE_MULTIPLIER, self._budget.min_noise_multiplier)
        if request.encoding == "no noise":
            return FixedPoint(layout)
        if not is_record_level:
            return ClientLevel(layout, 1.0, noise)
        delta = self._budget.delta / _RUNS_PER_BUDGET
        if request.statistic:
            return Statistic(layout, compute_clip(count), noise, "", "", f"run-{self._round_number}", delta)
        fields = (layout, 1.0, noise, request.sampling_rate, 1, 32, f"run-{self._round_number}", delta)
        is_grouped = self._budget.unit == "group"
        return GroupLevel(*fields, max_group_size=_MAX_GROUP_SIZE) if is_grouped else RecordLevel(*fields)

    def _observe_call(self, shape: tuple[int, ...]) -> None:
        """Called on the site's thread, at the start of each call of its model."""
        self._observation.setdefault("model calls", []).append(shape)
        self._work_started.set()
        if self._abandoned_exchange:
            self._loop.call_soon_threadsafe(self._abandoned_exchange.cancel)
        if self._ping is None or self._ping.done():
            self._ping = asyncio.run_coroutine_threadsafe(self.hub.ping(SITE_NAME), self._loop)
            if futures.wait([self._ping], REACTION_SECONDS).done:
                self._observation["pongs during the work"] = self._observation.get("pongs during the work", 0) + 1
