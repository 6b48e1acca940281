"""Every use of Flower's private API: three hooks, and the simulation check.

Flower enters `@app.lifespan()` before the first mod, and sends the server the text of any uncaught exception.
`Strategy.start` pushes and pulls its messages, which tells a grid neither the timeout nor that a round has ended.
Flower has no public hook for these. tests/fl/adapters/test_flower_internals.py fails if Flower changes these names.
"""

import copy
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import flwr
from flwr.app import Context, Error, Message, RecordDict
from flwr.app.message import make_message
from flwr.clientapp import ClientApp
from flwr.clientapp.client_app import DEFAULT_ACTION
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.supernode.runtime import run_clientapp

from secagg.fl.adapters.host.interface import Host
from secagg.fl.adapters.versions import warn_if_untested

if TYPE_CHECKING:
    from flwr.serverapp import Grid

TESTED_RELEASE = "1.47"
logger = logging.getLogger("flwr.secagg")
FLOWER = Host(logger, "SecureGrid", "SecureMod")

_MOD_ORDER_REASON = "SecureMod must be the first mod of the app itself: write `ClientApp(mods=[SecureMod(), ...])`"
_UNCAUGHT_EXCEPTION_REASON = "the ClientApp failed to load, or failed outside SecureMod; the site's log has the cause"
_SIMULATION_CALLER = ("flwr.simulation.ray_transport.ray_actor", "VirtualClientEngineActor.run")
_original_call_app = ClientApp.__call__
_original_push_message = run_clientapp.push_message
_is_app_wrapped = ContextVar("is_app_wrapped", default=False)


class OutermostMod(ABC):
    """A mod that runs around the whole `ClientApp`, including its lifespan."""

    @abstractmethod
    def handle_message(self, message: Message, context: Context, call_app: ClientAppCallable) -> Message:
        """Return the reply. `call_app` runs the lifespan, the other mods and the registered function."""

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Handle Flower's own call of the mod: continue inside `handle_message`, and return an error elsewhere."""
        if _is_app_wrapped.get():
            return call_next(message, context)
        return create_error_reply(message, _MOD_ORDER_REASON)


def create_error_reply(request: Message, reason: str) -> Message:
    """Log `reason`, and return an error reply that sends it to the server. It must not depend on the data."""
    logger.error("secagg: refused: %s", reason)
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=request)


def copy_with_content(message: Message, content: RecordDict) -> Message:
    """Return `message` with `content` and its own metadata, so that changes to it cannot affect the mod's reply."""
    return make_message(copy.copy(message.metadata), content)


def is_simulation_runtime() -> bool:
    """Return whether Flower's simulation runtime made this call. No message or config can change the call stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any((frame.f_globals.get("__name__"), frame.f_code.co_qualname) == _SIMULATION_CALLER for frame in frames)


@contextmanager
def suppress_flower_log() -> Iterator[None]:
    """Omit Flower's own log records, which would describe synthetic replies as a round."""
    flower_logger = logging.getLogger("flwr")
    was_disabled, flower_logger.disabled = flower_logger.disabled, True
    try:
        yield
    finally:
        flower_logger.disabled = was_disabled


def install_hooks() -> None:
    """Replace the two Flower functions of a site. An app without an `OutermostMod` is called as before."""
    warn_if_untested("flwr", flwr.__version__, TESTED_RELEASE, "the text of an app's exception may reach the server")
    ClientApp.__call__ = _call_app  # type: ignore[method-assign, assignment]
    run_clientapp.push_message = _push_message


def install_strategy_hook(grid_type: type[Grid]) -> None:
    """Make `Strategy.start` call `send_and_receive` on a grid of `grid_type`. Other grids are used as before."""
    from flwr.serverapp.strategy import strategy, strategy_utils  # a site never needs them

    def send_and_receive(grid: Grid, messages: Iterable[Message], timeout: float) -> list[Message]:
        if isinstance(grid, grid_type):
            return list(grid.send_and_receive(messages, timeout=timeout))
        return strategy_utils.send_and_receive(grid, messages, timeout)

    strategy.send_and_receive = send_and_receive  # type: ignore[attr-defined]


@wraps(_original_call_app)
def _call_app(app: ClientApp, message: Message, context: Context) -> Message:
    if not any(isinstance(mod, OutermostMod) for mod in app._mods):
        return _original_call_app(app, message, context)
    first_mod = app._mods[0]
    if not isinstance(first_mod, OutermostMod):
        return create_error_reply(message, _MOD_ORDER_REASON)
    # Under a budget a failing app is charged for a round, so a missing function is rejected here.
    category, _, action = message.metadata.message_type.partition(".")
    if not app._call and f"{category}.{action or DEFAULT_ACTION}" not in app._registered_funcs:
        return create_error_reply(
            message, f"the app has no function for {message.metadata.message_type!r:.80} messages"
        )
    return first_mod.handle_message(message, context, partial(_call_wrapped_app, app))


def _call_wrapped_app(app: ClientApp, message: Message, context: Context) -> Message:
    with _is_app_wrapped.set(True):
        return _original_call_app(app, message, context)


def _push_message(client: Any, message: Message, context: Context) -> None:
    """Remove the text of an uncaught exception, such as one from importing the app. Flower has logged it."""
    if message.has_error() and message.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
        message = make_message(message.metadata, error=Error(message.error.code, _UNCAUGHT_EXCEPTION_REASON))
    _original_push_message(client, message, context)
