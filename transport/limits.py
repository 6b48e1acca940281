"""The size, rate and time limits that the transport enforces."""

from dataclasses import dataclass, fields, replace

from secagg.protocol.messages import PHASES, Phase
from secagg.validation import validate_float, validate_int, validate_type

MIN_MESSAGE_BYTES = 1 << 12
LOGIN_SECONDS_PER_SITE = 0.03


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of one side. The hub and the sites need not use the same values.

    Attributes:
        max_message_bytes: The maximum size of a WebSocket message. Longer bodies are split into chunks.
        login_seconds: The timeout for the handshake and the login. 0.03 s is added for each site of the roster.
        ping_seconds: The interval between pings.
        silence_seconds: The time without any frame after which a connection is aborted. At least twice `ping_seconds`.
        max_stray_frames: The maximum number of frames in 10 s that advance no round.
        max_anonymous: At the hub, the maximum number of connections that have not logged in, beyond the roster's size.
        probe_seconds: At the hub, the timeout for a pong on a site's connection when that site logs in again, and how
            long rounds still wait for a site after it missed a deadline.
        reconnect_seconds: At the hub, how long a round waits for a disconnected site.
        min_upload_rate: At the hub, the minimum rate of an upload, in bytes per second.
        trickle_seconds: At the hub, the window over which the upload rate is measured.
        upload_memory_bytes: At the hub, the memory that uploads share until they are added to the sum.
        spill_seconds: At the hub, how long an upload waits for memory before it is written to a file.
        max_request_bytes: At a site, the maximum size of a request.
        max_context_bytes: At a site, the maximum size of a context or of the final payload.
        backoff_seconds: At a site, the maximum delay between attempts to connect.
        give_up_seconds: At a site, the time without a hub after which `participate` raises.

    Raises:
        InputError: A value is out of range.
    """

    # Both sides
    max_message_bytes: int = 1 << 20
    login_seconds: float = 10.0
    ping_seconds: float = 10.0
    silence_seconds: float = 40.0
    max_stray_frames: int = 1000
    # The hub
    max_anonymous: int = 256
    probe_seconds: float = 2.0
    reconnect_seconds: float = 20.0
    min_upload_rate: int = 1 << 12
    trickle_seconds: float = 10.0
    upload_memory_bytes: int = 32 << 20
    spill_seconds: float = 1.0
    # A site
    max_request_bytes: int = 16 << 20
    max_context_bytes: int = 2 << 30
    backoff_seconds: float = 5.0
    give_up_seconds: float = 600.0

    def __post_init__(self) -> None:
        for field in fields(self):
            validate = validate_int if field.type is int else validate_float
            object.__setattr__(self, field.name, validate(getattr(self, field.name), field.name))
        validate_int(self.max_message_bytes, "max_message_bytes", MIN_MESSAGE_BYTES)
        validate_float(self.silence_seconds, "silence_seconds (at least twice ping_seconds)", 2 * self.ping_seconds)

    def scale_to_roster(self, site_count: int) -> Limits:
        """Extend `login_seconds`: after a restart all sites connect concurrently, and could exceed a fixed timeout.

        Args:
            site_count: The size of the roster.

        Returns:
            A copy with the extended timeout.
        """
        return replace(self, login_seconds=self.login_seconds + site_count * LOGIN_SECONDS_PER_SITE)


@dataclass(frozen=True, kw_only=True)
class Deadlines:
    """The maximum duration of each phase, in seconds.

    Attributes:
        advertise: The limit for advertising keys.
        share: The limit for sharing secrets.
        upload: The limit for the upload, which includes downloading the context and training.
        confirm: The limit for confirming the survivors.
        unmask: The limit for unmasking.

    Raises:
        InputError: A value is not a positive, finite number.
    """

    advertise: float = 60.0
    share: float = 60.0
    upload: float = 600.0
    confirm: float = 60.0
    unmask: float = 60.0

    def __post_init__(self) -> None:
        for phase in PHASES:
            object.__setattr__(self, phase, validate_float(getattr(self, phase), f"the {phase} deadline"))

    @classmethod
    def from_seconds(cls, seconds: float) -> Deadlines:
        """Give every phase the same limit.

        Args:
            seconds: The limit.

        Returns:
            The deadlines.
        """
        return cls(**{phase.value: seconds for phase in PHASES})

    def get_seconds(self, phase: Phase) -> float:
        """Look up the limit of one phase.

        Args:
            phase: The phase.

        Returns:
            Its limit in seconds.
        """
        return float(getattr(self, phase))


def resolve_limits(limits: Limits | None, site_count: int) -> Limits:
    """Validate a caller's `limits`, and return them or the defaults, scaled to a roster of `site_count`."""
    validate_type(limits, "limits", Limits | None, "a Limits")
    return (limits or Limits()).scale_to_roster(site_count)


def resolve_deadlines(deadlines: Deadlines | None) -> Deadlines:
    """Validate a caller's `deadlines`, and return them or the defaults."""
    validate_type(deadlines, "deadlines", Deadlines | None, "a Deadlines, such as Deadlines.from_seconds(60)")
    return deadlines or Deadlines()
