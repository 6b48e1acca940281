"""Checks that a transport delivers each message unmodified to its recipient, and tolerates faulty clients."""

import contextvars
import inspect
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg.encoding.base import Aggregate
from secagg.encoding.tensors import Layout, Tensor
from secagg.errors import InputError, RoundAborted
from secagg.planning.plans import MAX_DEFAULT_COMPLETE_CLIENTS, ThreatModel
from secagg.protocol.messages import Phase
from secagg.protocol.server import Server
from secagg.testing.client_attacks import CHEATS, Cheat
from secagg.testing.endpoints import Delay, RecordingServer, SimulatedSite
from secagg.testing.scenario import ClientFactory, Counterexample, Scenario, generate_client_names
from secagg.testing.strategies import SETTINGS, scenarios
from secagg.validation import validate_float, validate_int
from secagg.wire import MAX_RECORD_BYTES

TransportFunction = Callable[[Server, Mapping[str, SimulatedSite]], Aggregate | None]
_MIB = 1 << 20
_COMMON_SIZE_LIMITS = (_MIB, 4 * _MIB, 16 * _MIB)  # Such as those of websockets, gRPC and RabbitMQ.
_MAX_HEADER_BYTES = 1 << 14  # Exceeds what a message below holds beside its vector or its tensor names.
_TENSOR_NAME_BYTES = 1 << 13
_DELAYS = (Delay("site0", Phase.SHARE, is_late=False), Delay("site0", Phase.UPLOAD, is_late=True))


class _TransportStalled(BaseException):
    """Not an `Exception`, so that Hypothesis does not shrink it: each attempt would take `max_timeout`."""


def check_transport(
    carry: TransportFunction,
    *,
    make_client: ClientFactory | None = None,
    max_examples: int = 100,
    max_message_bytes: int = 20 * _MIB,
    max_timeout: float = 60.0,
) -> None:
    """Check that a transport runs generated rounds as the protocol requires.

    Args:
        carry: Called as `carry(server, sites)` for each round, on a new thread, where `sites` maps names to
            `SimulatedSite` objects. It exchanges messages between them over the transport until the round ends, and
            returns the aggregate or propagates `RoundAborted`.
        make_client: Creates the client of each site. Defaults to `secagg.Client`.
        max_examples: The number of generated rounds.
        max_message_bytes: The size up to which the transport must deliver a message, at least 1 MiB.
        max_timeout: The seconds within which the transport must stop waiting for a site that does not reply. It must
            exceed the transport's own timeout, which expires twice in a passing check.

    Raises:
        Counterexample: A message was modified, lost or misattributed, the sum is wrong, a round failed although its
            plan tolerates the dropouts, or a phase did not end. The message names the size or the delay that caused
            the failure. For a generated round, the exception's notes show the shrunk scenario.
        InputError: `max_message_bytes` or `max_timeout` is out of range, or `carry` is a coroutine function.
    """
    if inspect.iscoroutinefunction(carry):
        raise InputError("carry must block: pass `lambda server, sites: asyncio.run(carry(server, sites))`")
    max_message_bytes = validate_int(max_message_bytes, "max_message_bytes", minimum=_MIB)
    checker = TransportChecker(carry, make_client, validate_float(max_timeout, "max_timeout"))
    try:
        checker.check_generated_rounds(max_examples)
        checker.check_message_sizes(max_message_bytes)
        checker.check_ring()
        checker.check_delays()
    except _TransportStalled as error:
        raise Counterexample(*error.args) from None


@dataclass(frozen=True)
class TransportChecker:
    """The steps of `check_transport`."""

    carry: TransportFunction
    make_client: ClientFactory | None
    max_timeout: float

    def check_generated_rounds(self, max_examples: int) -> None:
        @settings(SETTINGS, max_examples=max_examples)
        @given(scenarios(excess_dropouts=1), st.none() | st.sampled_from(CHEATS))
        def check_scenario(scenario: Scenario, cheat: Cheat | None) -> None:
            self._check_round(RecordingServer(scenario, {scenario.cohort[0]: cheat} if cheat else {}, None))

        check_scenario()

    def check_message_sizes(self, max_message_bytes: int) -> None:
        for layout in _iterate_large_layouts(max_message_bytes):
            server = RecordingServer(Scenario(generate_client_names(2), ThreatModel(0, 0), layout), {}, None)
            try:
                self._check_round(server)
            except Counterexample as error:
                raise Counterexample(f"with {_describe_largest_message(server)}: {error}") from error.__cause__

    def check_ring(self) -> None:
        """Run a ring on which most clients skip the confirm phase. It is too slow to generate often."""
        self._check_round(
            RecordingServer(
                Scenario(generate_client_names(MAX_DEFAULT_COMPLETE_CLIENTS + 1), ThreatModel(1, 1)), {}, None
            )
        )

    def check_delays(self) -> None:
        for delay in _DELAYS:
            server = RecordingServer(Scenario(generate_client_names(4), ThreatModel(1, 1)), {}, delay)
            try:
                self._check_round(server)
            except Counterexample as error:
                reply = f"the {delay.phase} reply from {delay.name!r}"
                cause = f"delayed by {server.delay_seconds:.2f} s, past its phase" if delay.is_late else "never sent"
                raise Counterexample(f"with {reply} {cause}: {error}") from error.__cause__

    def _check_round(self, server: RecordingServer) -> None:
        outcome = self._run_round(server)
        scenario = server.scenario
        if server.faults:
            raise Counterexample(server.faults[0]) from (outcome if isinstance(outcome, BaseException) else None)
        if isinstance(outcome, Aggregate):
            scenario.check(outcome, server.uploader_names)
            return
        if not isinstance(outcome, BaseException):
            raise Counterexample(f"carry returned {outcome!r:.80}; expected the Aggregate, or RoundAborted")
        faulty_count = len({*scenario.dropouts, *server.cheats}) + bool(server.delay)
        may_abort = faulty_count > scenario.plan.dropouts or any(cheat.may_abort for cheat in server.cheats.values())
        if not (isinstance(outcome, RoundAborted) and may_abort):
            raise Counterexample(
                f"{faulty_count} of {len(scenario.cohort)} clients dropped out or cheated, "
                f"and the round ended with {outcome!r}"
            ) from outcome

    def _run_round(self, server: RecordingServer) -> Aggregate | BaseException | None:
        """Return the result or the exception of `carry`. It runs on a daemon thread, since it may never return."""
        sites = {name: SimulatedSite(name, server, self.make_client) for name in server.scenario.cohort}
        outcomes: list[Aggregate | BaseException | None] = []

        def run_transport() -> None:
            try:
                outcomes.append(self.carry(server, sites))
            except BaseException as error:
                outcomes.append(error)

        thread = threading.Thread(target=run_transport, daemon=True, context=contextvars.copy_context())
        server.progress_time = time.monotonic()
        thread.start()
        try:
            while thread.is_alive():
                remaining_seconds = server.progress_time + self.max_timeout - time.monotonic()
                if remaining_seconds <= 0:
                    raise _TransportStalled(_describe_stall(server, self.max_timeout))
                thread.join(remaining_seconds)
        finally:
            server.close()
        return outcomes[0]


def _iterate_large_layouts(max_message_bytes: int) -> Iterator[Layout]:
    """Yield layouts whose upload or announcement just exceeds each common limit, and then one at the maximum."""
    max_payload_bytes = max_message_bytes - _MAX_HEADER_BYTES
    for size in (*(limit for limit in _COMMON_SIZE_LIMITS if limit < max_payload_bytes), max_payload_bytes):
        yield Layout.of(np.zeros(size // 4, np.float32))
        if size < MAX_RECORD_BYTES - _MAX_HEADER_BYTES:
            names = (str(index).zfill(_TENSOR_NAME_BYTES) for index in range(size // _TENSOR_NAME_BYTES))
            yield Layout(True, tuple(Tensor(name, "float32", ()) for name in names))


def _describe_largest_message(server: RecordingServer) -> str:
    size, kind = max(
        (
            (len(message), kind)
            for kind, messages_by_name in (("request", server.sent_requests), ("reply", server.sent_replies))
            for messages in messages_by_name.values()
            for message in messages
        ),
        default=(0, "request"),
    )
    exceeded_limits = [limit for limit in _COMMON_SIZE_LIMITS if limit < size]
    suffix = f", which exceeds {exceeded_limits[-1] // _MIB} MiB" if exceeded_limits else ""
    return f"a {kind} of {size} bytes{suffix}"


def _describe_stall(server: RecordingServer, max_timeout: float) -> str:
    if not server.waiting:
        return f"in phase {server.phase}, no reply is due, but the transport made no progress for {max_timeout:g} s"
    if unresponsive_names := [name for name in server.waiting if server.is_unresponsive(name)]:
        cause = f"{unresponsive_names[0]!r} did not reply"
    else:
        cause = f"with {_describe_largest_message(server)}, no reply arrived from {server.waiting[0]!r}"
    return (
        f"in phase {server.phase}, {cause}, and the transport was still waiting after a delay of {max_timeout:g} s. "
        "End each phase after a timeout, and pass a max_timeout that exceeds it"
    )
