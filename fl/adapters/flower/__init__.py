"""Secure aggregation in Flower: `SecureMod` in the ClientApp, and `SecureGrid` or `SecureServerApp` on the server."""

from importlib import import_module
from typing import TYPE_CHECKING

from secagg.fl.adapters.flower.mod import SecureMod

if TYPE_CHECKING:
    from secagg.fl.adapters.flower.grid import SecureGrid
    from secagg.fl.adapters.flower.server_app import SecureServerApp

__all__ = ["SecureGrid", "SecureMod", "SecureServerApp"]
_MODULE_BY_NAME = {"SecureGrid": "grid", "SecureServerApp": "server_app"}


def __getattr__(name: str) -> object:
    """Import the server's side on first use, since a SuperNode imports this package again for every message."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
