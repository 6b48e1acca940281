"""Property-based tests for your own transport, client or site. Needs the `testing` extra."""

from collections.abc import Callable
from importlib import import_module

from secagg.testing.client_attacks import CHEATS, Cheat, CheatingClient
from secagg.testing.endpoints import SimulatedSite
from secagg.testing.lying_server import Lie, LyingServer
from secagg.testing.scenario import Counterexample, Scenario
from secagg.testing.server_attacks import LIES
from secagg.testing.stateful import ClientMachine, check_client
from secagg.testing.strategies import cohorts, dropouts, dtypes, layouts, scenarios, threat_models, weights
from secagg.testing.transports import check_transport

__all__ = [
    "CHEATS",
    "LIES",
    "Cheat",
    "CheatingClient",
    "ClientMachine",
    "Counterexample",
    "Lie",
    "LyingServer",
    "Scenario",
    "SimulatedSite",
    "check_client",
    "check_transport",
    "cohorts",
    "dropouts",
    "dtypes",
    "layouts",
    "scenarios",
    "threat_models",
    "weights",
]


def __getattr__(name: str) -> Callable[..., None]:
    """Import `check_site_privacy` on first use. It needs torch and sockets, so `secagg.fl` defines it."""
    if name == "check_site_privacy":
        check_site_privacy: Callable[..., None] = import_module("secagg.fl.site_check").check_site_privacy
        return check_site_privacy
    raise AttributeError(f"module 'secagg.testing' has no attribute {name!r}")
