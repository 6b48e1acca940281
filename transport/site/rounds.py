"""One round at a site. It outlives connections: a repeated request gets the same reply bytes."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any

from secagg.encoding.base import Update
from secagg.errors import (
    BudgetExhausted,
    MalformedMessage,
    PolicyViolation,
    ProtocolViolation,
    StepOverrun,
    StorageError,
)
from secagg.protocol.client import Client
from secagg.protocol.messages import Phase
from secagg.protocol.policy import TimedStep
from secagg.transport.errors import MissingReplyTime
from secagg.transport.events import PhaseBegan, PhaseEnded, Reason, Refused
from secagg.transport.frames import DownloadBuffer, Frame, Kind, pack_milliseconds, unpack_milliseconds
from secagg.transport.limits import Limits
from secagg.transport.machines import ClientMachine
from secagg.transport.site.worker import Worker
from secagg.transport.websocket.client import ClientConnection

_REASONS = {BudgetExhausted: Reason.BUDGET, PolicyViolation: Reason.POLICY, ProtocolViolation: Reason.PROTOCOL}


class SiteRound[Machine: ClientMachine]:
    def __init__(self, round_token: bytes, worker: Worker[Machine], limits: Limits) -> None:
        self.round_token = round_token
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self.context_buffer = DownloadBuffer("max_context_bytes", limits.max_context_bytes)
        self._request_buffer = DownloadBuffer("max_request_bytes", limits.max_request_bytes)
        self._context_queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._has_context = False
        self._context_body = b""  # kept only for a timed step
        self._upload_deadline = math.inf
        self._deadline_connection: ClientConnection | None = None
        self._client: Machine | None = None
        self._update_task: asyncio.Task[Update | TimedStep] | None = None
        self._step = -1
        self._reply_connection: ClientConnection | None = None
        self._reply: bytes | None = None
        self._is_offer_pending = False
        self._may_skip_offer = True  # only for the first attempt to send the first reply
        self._refusal: Reason | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def handle_frame(self, connection: ClientConnection, frame: Frame) -> None:
        if self._refusal:
            self._send_refusal(connection)
            return
        try:
            if frame.kind == Kind.REQUEST:
                self._handle_request(connection, frame)
            elif frame.kind == Kind.CONTEXT and not self._has_context:
                self._handle_context(connection, frame)
            elif frame.kind == Kind.DEADLINE:
                if connection is self._deadline_connection:
                    connection.count_unexpected_frame()
                self._deadline_connection = connection
                self._upload_deadline = self._loop.time() + unpack_milliseconds(frame.chunk)
            elif frame.kind == Kind.PROCEED and self._reply and self._has_pending_offer(connection):
                if not frame.offset < frame.size == len(self._reply):
                    raise MalformedMessage(f"PROCEED has offset {frame.offset} and size {frame.size}, unlike the OFFER")
                self._is_offer_pending = False
                connection.send_body(Kind.REPLY, self._reply, self.round_token, self._step, frame.offset)
            else:
                connection.count_unexpected_frame()
        except PolicyViolation as error:
            self._reply_connection = connection
            self._refuse_round(error)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._reply_connection:
            self._reply_connection.cancel_sends(self.round_token)
        self._reply = None
        self._update_task = None

    def _has_pending_offer(self, connection: ClientConnection) -> bool:
        return self._is_offer_pending and connection is self._reply_connection

    def _handle_context(self, connection: ClientConnection, frame: Frame) -> None:
        if frame.offset < self.context_buffer.received_bytes:
            connection.count_unexpected_frame()
        context = self.context_buffer.add(frame)
        if context is not None:
            self._has_context = True
            self._context_queue.put_nowait(context)

    def _handle_request(self, connection: ClientConnection, frame: Frame) -> None:
        if frame.step < self._step or (frame.step == self._step and connection is self._reply_connection):
            connection.count_unexpected_frame()
            return
        request = self._request_buffer.add(frame)
        if request is None:
            return
        if frame.step > self._step >= 0 and self._reply is None:
            raise ProtocolViolation(f"the hub requested step {frame.step} before the reply to step {self._step}")
        self._reply_connection = connection
        if frame.step > self._step:
            self._step = frame.step
            self._reply = None
            self._is_offer_pending = False
            self._spawn_task(self._process_request(request))
        else:
            self._send_reply()

    async def _process_request(self, request: bytes) -> None:
        worker = self._worker
        is_first_request = self._client is None
        if self._client is None:
            await worker.wait_idle()
            self._client = await worker.call_serialized(self._create_client, request)
        client = self._client
        phase = self._client.phase
        start_time = self._loop.time()
        update = None
        self._emit_event(PhaseBegan(client, phase))
        if phase is Phase.UPLOAD:
            update = await (self._update_task or self._compute_update(client))
            self._update_task = None
        if isinstance(update, TimedStep):
            reply = self._run_timed_step(update, client, request)
        else:
            reply = await worker.call_serialized(client.receive, request, update)
        if is_first_request and update is None and client.phase not in (Phase.DONE, Phase.FAILED):
            self._update_task = self._spawn_task(self._compute_update(client))
        bytes_in = len(request) + (self.context_buffer.received_bytes if update else 0)
        self._emit_event(PhaseEnded(client, phase, self._loop.time() - start_time, bytes_in, len(reply)))
        self._reply = reply
        self._send_reply()

    def _create_client(self, request: bytes) -> Machine:
        """Runs in a worker thread."""
        client = self._client = self._worker.new_client(request)  # set first, so that a refusal can name the machine
        if isinstance(client, Client):  # with a session, the first request may be the upload request
            client.prepare(request)
        return client

    def _run_timed_step(self, step: TimedStep, client: Machine, request: bytes) -> bytes:
        """Block the loop for the whole step. The latency of any pong, read or reconnection would reveal the work.

        Precondition: `request` is the upload request, and the step has not started. Postcondition: the site sends
        nothing between BUSY and the end of the step (specs/privacy.md §8).
        """
        connection = self._reply_connection
        assert connection is not None
        if isinstance(client, Client):
            client.validate_upload(request, self._context_body)
        connection.send_body(Kind.BUSY, pack_milliseconds(step.seconds), self.round_token, self._step)
        remaining = self._upload_deadline - self._loop.time()
        if step.seconds > remaining:  # the budget would be charged for an upload that the hub discards
            raise PolicyViolation(
                f"this site's step takes {step.seconds:g} s, but the hub's upload deadline is in {remaining:.3g} s"
            )
        try:
            return step.run(lambda update: client.receive(request, update))
        finally:
            connection.expect_silence(0)  # the silence timeout restarts now

    async def _compute_update(self, client: Machine) -> Update | TimedStep:
        context = await self._context_queue.get()
        update = await self._worker.call_in_thread(self._worker.compute, client, context)
        if isinstance(update, TimedStep):
            self._context_body = context
        return update

    def _send_reply(self) -> None:
        connection = self._reply_connection
        reply = self._reply
        if connection is None or reply is None:
            return
        self._is_offer_pending = len(reply) > connection.chunk_bytes and not self._may_skip_offer
        self._may_skip_offer = False
        if self._is_offer_pending:
            connection.send_frame(Frame(Kind.OFFER, self.round_token, self._step, len(reply)))
        else:
            connection.send_body(Kind.REPLY, reply, self.round_token, self._step)

    def _spawn_task[Value](self, coroutine: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self._refuse_round(error)

    def _refuse_round(self, error: Exception) -> None:
        if self._refusal:
            return
        self._refusal = next(
            (reason for error_type, reason in _REASONS.items() if isinstance(error, error_type)), Reason.FAILED
        )
        self.stop()
        if connection := self._reply_connection:
            self._reply_connection = None
            self._send_refusal(connection)
        if isinstance(error, StorageError | StepOverrun | MissingReplyTime):
            self._worker.fail_session(error)
        self._worker.emit_event(Refused(self._client, self._worker.name, self._refusal, error))

    def _send_refusal(self, connection: ClientConnection) -> None:
        if self._refusal and connection is not self._reply_connection:
            self._reply_connection = connection
            connection.send_body(Kind.REFUSAL, self._refusal.encode(), self.round_token)

    def _emit_event(self, event: PhaseBegan | PhaseEnded) -> None:
        if not self._worker.emit_event(event):
            raise asyncio.CancelledError  # the session is ending; send no reply that `on_event` failed to log
