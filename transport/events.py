"""The events that the hub and a site report to `on_event`. No event holds a payload or a secret."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from secagg.protocol.messages import Phase


class Reason(StrEnum):
    """Why a site left a round. The hub learns nothing else about the cause.

    Attributes:
        POLICY: The round violates the site's policy or exceeds its limits.
        BUDGET: The round would exceed the site's privacy budget.
        PROTOCOL: One side received an invalid message from the other.
        FAILED: The site has no usable input. All causes share this code, since they depend on its data.
        LOST: The site restarted during the round.
    """

    POLICY = "policy"
    BUDGET = "budget"
    PROTOCOL = "protocol"
    FAILED = "failed"
    LOST = "lost"


@dataclass(frozen=True)
class Connected:
    """A site logged in.

    Attributes:
        site: The site's name.
    """

    site: str


@dataclass(frozen=True)
class Disconnected:
    """A site's connection closed. A site also reports each failed attempt to connect.

    Attributes:
        site: The site's name.
        cause: Why the connection closed or failed.
        is_finished: At the hub, whether the site closed it to confirm the end of the run.
    """

    site: str
    cause: str
    is_finished: bool = False


@dataclass(frozen=True)
class ResponsivenessChanged:
    """At the hub, a connected site missed a deadline and is skipped, or it has answered and is no longer skipped.

    Attributes:
        site: The site's name.
        is_responsive: Whether rounds wait for the site again.
    """

    site: str
    is_responsive: bool


@dataclass(frozen=True)
class Rejected:
    """The hub closed a connection that had not logged in.

    Attributes:
        address: The peer's IP address.
        cause: Why the hub closed it.
    """

    address: str
    cause: str


@dataclass(frozen=True)
class PhaseBegan:
    """A phase started. The hub reports it before it sends any request, and sends none if `on_event` raises.

    Attributes:
        machine: The server or client state machine, which distinguishes concurrent rounds.
        phase: The phase.
        sites: The sites that may be sent a request in this phase. Empty at a site.
    """

    machine: object = field(repr=False)
    phase: Phase
    sites: tuple[str, ...] = ()


@dataclass(frozen=True)
class PhaseEnded:
    """A phase ended. A site reports it just before it sends its reply.

    Attributes:
        machine: The server or client state machine, which distinguishes concurrent rounds.
        phase: The phase.
        seconds: Its duration.
        bytes_in: The bytes received, counting only requests, replies and the context.
        bytes_out: The bytes sent, counted in the same way.
        answered: The sites whose replies were accepted. Empty at a site.
        missing: The sites that had a request and no accepted reply. Empty at a site.
    """

    machine: object = field(repr=False)
    phase: Phase
    seconds: float
    bytes_in: int
    bytes_out: int
    answered: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refused:
    """A site left a round.

    Attributes:
        machine: The server or client state machine, which distinguishes concurrent rounds.
        site: The site's name.
        reason: The code that the hub learns.
        error: The cause, on the side that detected it. It is never sent.
    """

    machine: object = field(repr=False)
    site: str
    reason: Reason
    error: Exception | None = field(default=None, repr=False)


Event = Connected | Disconnected | ResponsivenessChanged | Rejected | PhaseBegan | PhaseEnded | Refused
"""Any event that a hub or a site reports."""

OnEvent = Callable[[Event], object]
"""A callback that receives each event. Its result is ignored."""
