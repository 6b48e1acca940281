"""A site's side: it connects to the hub, reconnects when needed, and takes part in each round that includes it."""

import ssl
from collections.abc import Callable
from functools import partial

from secagg.encoding.base import Update
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.policy import TimedStep
from secagg.transport.events import OnEvent
from secagg.transport.limits import Limits, resolve_limits
from secagg.transport.machines import ClientMachine
from secagg.transport.site.connector import Connector
from secagg.transport.site.loop_thread import LoopThread
from secagg.transport.site.scheduling import compute_with_reply_time
from secagg.transport.site.session import SiteSession
from secagg.validation import validate_float


async def participate[Machine: ClientMachine](
    url: str,
    identity: Identity,
    roster: Roster,
    new_client: Callable[[bytes], Machine],
    compute: Callable[[Machine, bytes], Update | TimedStep],
    *,
    tls: ssl.SSLContext | None = None,
    proxy: str | None = None,
    limits: Limits | None = None,
    on_event: OnEvent | None = None,
    step_seconds: float | None = None,
    dedicated_thread: bool = False,
) -> bytes:
    """Take part in rounds until the hub finishes the run.

    `new_client` and `compute` run in worker threads. An error in either, or in the state machine, refuses that round
    and is reported to `on_event`, or without one as a logged warning. Any error in `on_event` ends the call.

    A client with a privacy budget needs a fixed reply time: pass `step_seconds`, or return a `TimedStep` from
    `compute`.

    Args:
        url: The hub's URL, `wss://host:port`. Plain `ws://` is allowed only on loopback.
        identity: This site's name and key.
        roster: All sites. It must equal the hub's roster.
        new_client: Returns a new state machine for each round, given the round's first request.
        compute: Returns the round's input, given the state machine and the round's context.
        tls: The client's TLS context, as returned by `client_tls`. By default the system's authorities are trusted.
        proxy: The URL of a proxy, `http://host:port`. Proxy variables in the environment are ignored.
        limits: This site's size, rate and time limits.
        on_event: Called with each event, always on the caller's event loop.
        step_seconds: The fixed reply time. `compute` is then called only at the upload request, and the upload is sent
            this many seconds later. 0 disables the fixed reply time, for simulations.
        dedicated_thread: Whether the connection gets its own event loop. Set it if `compute` returns a `TimedStep`,
            which blocks the connection's loop. A positive `step_seconds` implies it.

    Returns:
        The payload that the hub passed to `Hub.finish`.

    Raises:
        InputError: An argument is invalid, or a client with a privacy budget has no fixed reply time.
        LoginRefused: The hub rejected the login.
        ProtocolViolation: The hub violated the framing rules.
        StepOverrun: A timed step exceeded its reply time.
        StorageError: The site's store or log cannot be read or written.
        TransportError: The hub is not trusted, or was unreachable for `limits.give_up_seconds`.
    """
    limits = resolve_limits(limits, len(roster))
    connector = Connector(url, identity, roster, tls, proxy, limits)
    if step_seconds is not None:
        step_seconds = validate_float(step_seconds, "step_seconds", 0)
    compute = partial(compute_with_reply_time, compute, step_seconds)
    if not (dedicated_thread or step_seconds):
        return await SiteSession(identity.name, connector, new_client, compute, limits, on_event).run()
    thread = LoopThread()

    def compute_interruptibly(client: Machine, context: bytes) -> Update | TimedStep:
        update = compute(client, context)
        if isinstance(update, TimedStep):
            thread.set_interrupt(update.cancel)
        return update

    async def run_session() -> bytes:
        forward_event = on_event and partial(thread.call_on_caller_loop, on_event)
        session = SiteSession(identity.name, connector, new_client, compute_interruptibly, limits, forward_event)
        return await session.run()

    return await thread.run(run_session())
