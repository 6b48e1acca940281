"""Secure aggregation: many clients sum their inputs, and the server learns only the sum."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secagg.crypto.primitives import Primitives
    from secagg.encoding.base import Aggregate, Encoding, Update
    from secagg.encoding.fixed_point import FixedPoint
    from secagg.encoding.quantized import Quantized
    from secagg.encoding.selection import EncodingSelector, RoundAttempt
    from secagg.encoding.tensors import Layout
    from secagg.errors import (
        BudgetExhausted,
        InputError,
        MalformedMessage,
        OutOfTurn,
        PlanError,
        PolicyViolation,
        ProtocolViolation,
        RoundAborted,
        SecAggError,
        StepOverrun,
        StorageError,
    )
    from secagg.executor import Executor, Threads
    from secagg.planning.plans import Plan, ThreatModel, plan
    from secagg.protocol.client import Client
    from secagg.protocol.identity import Identity, Roster
    from secagg.protocol.messages import Phase
    from secagg.protocol.policy import Policy
    from secagg.protocol.server import Server
    from secagg.protocol.server_states import WrongShare
    from secagg.protocol.session import Session
    from secagg.protocol.store import MemoryStore, Store
    from secagg.simulation import RoundResult, run_in_memory, simulate_round

__all__ = [
    "Aggregate",
    "BudgetExhausted",
    "Client",
    "Encoding",
    "EncodingSelector",
    "Executor",
    "FixedPoint",
    "Identity",
    "InputError",
    "Layout",
    "MalformedMessage",
    "MemoryStore",
    "OutOfTurn",
    "Phase",
    "Plan",
    "PlanError",
    "Policy",
    "PolicyViolation",
    "Primitives",
    "ProtocolViolation",
    "Quantized",
    "Roster",
    "RoundAborted",
    "RoundAttempt",
    "RoundResult",
    "SecAggError",
    "Server",
    "Session",
    "StepOverrun",
    "StorageError",
    "Store",
    "Threads",
    "ThreatModel",
    "Update",
    "WrongShare",
    "plan",
    "run_in_memory",
    "simulate_round",
]
_MODULE_BY_NAME = {
    "Aggregate": "encoding.base",
    "BudgetExhausted": "errors",
    "Client": "protocol.client",
    "Encoding": "encoding.base",
    "EncodingSelector": "encoding.selection",
    "Executor": "executor",
    "FixedPoint": "encoding.fixed_point",
    "Identity": "protocol.identity",
    "InputError": "errors",
    "Layout": "encoding.tensors",
    "MalformedMessage": "errors",
    "MemoryStore": "protocol.store",
    "OutOfTurn": "errors",
    "Phase": "protocol.messages",
    "Plan": "planning.plans",
    "PlanError": "errors",
    "Policy": "protocol.policy",
    "PolicyViolation": "errors",
    "Primitives": "crypto.primitives",
    "ProtocolViolation": "errors",
    "Quantized": "encoding.quantized",
    "Roster": "protocol.identity",
    "RoundAborted": "errors",
    "RoundAttempt": "encoding.selection",
    "RoundResult": "simulation",
    "SecAggError": "errors",
    "Server": "protocol.server",
    "Session": "protocol.session",
    "StepOverrun": "errors",
    "StorageError": "errors",
    "Store": "protocol.store",
    "Threads": "executor",
    "ThreatModel": "planning.plans",
    "Update": "encoding.base",
    "WrongShare": "protocol.server_states",
    "plan": "planning.plans",
    "run_in_memory": "simulation",
    "simulate_round": "simulation",
}
_SUBPACKAGES = ("dp", "fl", "testing", "transport")

__version__: str  # provided by `__getattr__`


def __getattr__(name: str) -> object:
    """Import each name on first use, so that a program loads only the modules that it needs."""
    if name == "__version__":
        return str(import_module("importlib.metadata").version("secagg"))
    if name in _SUBPACKAGES:
        return import_module(f"secagg.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'secagg' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"secagg.{_MODULE_BY_NAME[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
