"""Secure rounds over WebSockets: a `Hub` at the coordinator, and `participate` at each site."""

from secagg.transport.errors import LoginRefused, TransportError
from secagg.transport.events import (
    Connected,
    Disconnected,
    Event,
    OnEvent,
    PhaseBegan,
    PhaseEnded,
    Reason,
    Refused,
    Rejected,
    ResponsivenessChanged,
)
from secagg.transport.hub import Hub
from secagg.transport.limits import Deadlines, Limits
from secagg.transport.machines import ClientMachine, ServerMachine
from secagg.transport.options import ConnectionOptions, HubOptions
from secagg.transport.site import participate
from secagg.transport.sums.collection import collect_sum, collect_sum_async, next_round_number
from secagg.transport.sums.contribution import contribute, contribute_async
from secagg.transport.tls import client_tls, server_tls

__all__ = [
    "ClientMachine",
    "Connected",
    "ConnectionOptions",
    "Deadlines",
    "Disconnected",
    "Event",
    "Hub",
    "HubOptions",
    "Limits",
    "LoginRefused",
    "OnEvent",
    "PhaseBegan",
    "PhaseEnded",
    "Reason",
    "Refused",
    "Rejected",
    "ResponsivenessChanged",
    "ServerMachine",
    "TransportError",
    "client_tls",
    "collect_sum",
    "collect_sum_async",
    "contribute",
    "contribute_async",
    "next_round_number",
    "participate",
    "server_tls",
]
