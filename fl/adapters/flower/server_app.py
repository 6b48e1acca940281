"""The server's side of an app with `NumPyClient` and `server_fn`, whose own loop sends each client's message alone."""

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, TypedDict, Unpack

from flwr.app import Context, Message
from flwr.server import LegacyContext, ServerAppComponents
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp

from secagg.errors import InputError
from secagg.fl.adapters.flower.grid import SecureGrid
from secagg.fl.adapters.host.aggregation_spec import MetricBounds
from secagg.fl.adapters.host.ties import TiedNames
from secagg.fl.storage.files import FilePath
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Roster

if TYPE_CHECKING:
    from torch import nn


class GridOptions(TypedDict, total=False):
    """The arguments of `SecureGrid` that apply to a `NumPyClient` app."""

    roster: Roster | FilePath | None
    simulation: bool
    train_metrics: MetricBounds | None
    evaluate_metrics: MetricBounds | None
    bound: float
    weight_range: tuple[int, int]
    low_precision: bool
    precision: float | None
    constants: Collection[str] | nn.Module | None
    tied: TiedNames | nn.Module | None
    threat: ThreatModel | None
    clip: float | None
    noise_multiplier: float | None


class SecureServerApp(ServerApp):
    """A replacement for `ServerApp(server_fn=...)` that runs the strategy over a `SecureGrid`.

    Args:
        server_fn: Returns the strategy, config and client manager. The strategy must have `initial_parameters`.
        **options: The arguments of `SecureGrid` after `strategy`, such as `roster` or `simulation`.

    Raises:
        InputError: When the app runs, an option is invalid or `server_fn` returns a `server`.
    """

    def __init__(self, server_fn: Callable[[Context], ServerAppComponents], **options: Unpack[GridOptions]) -> None:
        super().__init__()

        @self.main()
        def run_workflow(grid: Grid, context: Context) -> None:
            components = server_fn(context)
            if components.server is not None:
                raise InputError(
                    "server_fn returned a `server`, whose loop cannot run secure rounds: return `strategy`"
                )
            strategy = components.strategy or FedAvg()
            legacy_context = LegacyContext(context, components.config, strategy, components.client_manager)
            secure_grid = _DefaultTimeoutGrid(grid, context, strategy, **options)
            secure_grid.default_timeout = legacy_context.config.round_timeout
            DefaultWorkflow()(secure_grid, legacy_context)


class _DefaultTimeoutGrid(SecureGrid):
    """Applies `round_timeout`, which `DefaultWorkflow` ignores."""

    default_timeout: float | None = None

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return super().send_and_receive(messages, timeout=self.default_timeout if timeout is None else timeout)
