"""A client's requirements for a round. They are configured locally, and no server can weaken them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, TypedDict, Unpack, runtime_checkable

from secagg.encoding.base import Encoding, Update
from secagg.encoding.fixed_point import FixedPoint, validate_pinned_limits, validate_weight_range
from secagg.errors import PolicyViolation
from secagg.planning.plans import (
    CURIOUS,
    MALICIOUS,
    Plan,
    get_default_colluders,
    get_default_dropouts,
    validate_server_kind,
)
from secagg.protocol.identity import Roster
from secagg.protocol.messages import PROTOCOL_VERSION, Announcement
from secagg.protocol.rounds import Round, derive_round
from secagg.validation import validate_float, validate_int


@runtime_checkable
class TimedStep(Protocol):
    """An upload with a fixed reply time, such as `secagg.dp.FixedTimeStep`. No data is read before `run`."""

    @property
    def seconds(self) -> float:
        """The time from the call of `run` to its return."""

    def run(self, encode: Callable[[Update], bytes]) -> bytes:
        """Compute and encode the update. The host must send nothing until this returns.

        Args:
            encode: Converts the update to the upload.

        Returns:
            The result of `encode(update)`.
        """

    def cancel(self) -> None:
        """Make `run` raise soon. Any thread may call it."""


class EncodingLimits(TypedDict, total=False):
    """The fields of `Policy` that restrict the encoding, and so do not follow from a `Plan`."""

    max_values: int
    bound: float | None
    weight_range: tuple[int, int] | None
    encodings: tuple[type[Encoding], ...]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rounds that a client accepts. The default accepts the default threat model, or a stronger one.

    Attributes:
        server: "malicious", or "curious" to also accept rounds that trust the server to follow the protocol.
        colluders: The minimum number of colluders that a round must tolerate. None means a tenth of the roster.
        honest: The minimum number of honest inputs in a sum. None allows a fifth of the cohort to drop out and,
            unless `colluders` is lowered to allow small cohorts, requires a third of the roster.
        max_values: The maximum number of values in an input.
        bound: If set, the only `bound` accepted. A server that may choose it learns from a refusal that the input
            exceeded it. A tensor may have a larger bound, but no coarser precision than `bound` × 2⁻²².
        weight_range: If set, the only `weight_range` accepted, for the same reason. Either limit also caps
            `max_total_weight`, at 2²⁴.
        encodings: The encoding types accepted.
    """

    has_budget: ClassVar[bool] = False  # whether a ledger is charged for every upload

    server: str = MALICIOUS
    colluders: int | None = None
    honest: int | None = None
    max_values: int = 1 << 28
    bound: float | None = None
    weight_range: tuple[int, int] | None = None
    encodings: tuple[type[Encoding], ...] = (FixedPoint,)

    def __post_init__(self) -> None:
        validate_server_kind(self.server)
        validate_int(self.max_values, "max_values", minimum=1)
        for name in ("colluders", "honest"):
            if getattr(self, name) is not None:
                validate_int(getattr(self, name), name)
        if self.bound is not None:
            object.__setattr__(self, "bound", validate_float(self.bound, "bound"))
        if self.weight_range is not None:
            object.__setattr__(self, "weight_range", validate_weight_range(self.weight_range))

    @classmethod
    def from_plan(cls, plan: Plan, **limits: Unpack[EncodingLimits]) -> Self:
        """Return the policy that accepts rounds with `plan`, and none with a weaker threat model.

        A client must not take `plan` from a server that it does not trust.

        Args:
            plan: The source of `server`, `colluders` and `honest`.
            **limits: The other fields: `max_values`, `bound`, `weight_range` and `encodings`.

        Returns:
            The policy.
        """
        return cls(server=plan.server, colluders=plan.colluders, honest=plan.honest, **limits)

    def admit(self, announcement: Announcement, roster: Roster) -> Round:
        """Validate an announcement against this policy (specs/protocol.md §8).

        Postcondition: the round's sizes were derived locally, from a threat model at least as strong as this policy's.

        Args:
            announcement: The server's announcement, which is untrusted.
            roster: This client's roster, which must not come from the server.

        Returns:
            The announced round.

        Raises:
            PolicyViolation: This policy forbids the round.
            ProtocolViolation: The announcement is invalid or inconsistent.
        """
        if announcement.version != PROTOCOL_VERSION:
            advice = (
                "which is no longer supported: upgrade secagg on the server"
                if announcement.version < PROTOCOL_VERSION
                else f"and this client uses {PROTOCOL_VERSION}: upgrade secagg on the client"
            )
            raise PolicyViolation(f"the server uses protocol version {announcement.version}, {advice}")
        if announcement.roster_digest != roster.digest:
            raise PolicyViolation("the server has another roster than this client")
        self._validate_threat_model(announcement, len(roster))
        secure_round = derive_round(announcement, roster, self.get_encoding_type(announcement))
        layout = secure_round.encoding.layout
        value_count = layout.float_count + layout.integer_count
        if value_count > self.max_values:
            raise PolicyViolation(f"the round has {value_count} values; the policy's max_values is {self.max_values}")
        for name in ("bound", "weight_range"):
            expected = getattr(self, name)
            announced = getattr(secure_round.encoding, name, None)
            if expected not in (None, announced):
                raise PolicyViolation(f"the round's {name} is {announced}; the policy's is {expected}")
        if isinstance(secure_round.encoding, FixedPoint) and (self.bound or self.weight_range):
            validate_pinned_limits(secure_round.encoding, secure_round.plan.clients, self.bound is not None)
        return secure_round

    def charge(self, secure_round: Round) -> None:
        """Charge a privacy budget; the default does nothing. It runs before the upload, which an exception prevents.

        Args:
            secure_round: The round that the upload belongs to.
        """

    def schedule_upload(self, secure_round: Round, update: Update) -> Update | TimedStep:
        """Choose what a transport uploads for a precomputed update.

        Args:
            secure_round: The current round.
            update: This client's input.

        Returns:
            `update` or, under a budget, a step with a fixed reply time.
        """
        return update

    def schedule_computation(
        self, secure_round: Round, seconds: float, compute: Callable[[], Update | TimedStep], context: bytes
    ) -> Update | TimedStep:
        """Choose what a transport uploads for an update that is still to be computed.

        Args:
            secure_round: The current round.
            seconds: The duration of the step, under a budget.
            compute: Computes this client's input.
            context: The server's context for this round.

        Returns:
            `compute()` or, under a budget, a step of `seconds` that calls it.
        """
        return compute()

    def get_encoding_type(self, announcement: Announcement) -> type[Encoding]:
        """Look up the announced encoding among `encodings`.

        Args:
            announcement: The server's announcement.

        Returns:
            The type whose `kind` was announced.

        Raises:
            PolicyViolation: No type in `encodings` has that kind.
        """
        accepted = {encoding.kind: encoding for encoding in self.encodings}
        if announcement.encoding_kind not in accepted:
            raise PolicyViolation(
                f"the round's encoding is {announcement.encoding_kind!r:.40}; the policy accepts {', '.join(accepted)}"
            )
        return accepted[announcement.encoding_kind]

    def _validate_threat_model(self, announcement: Announcement, roster_size: int) -> None:
        plan = announcement.plan
        if plan.server == CURIOUS and self.server != CURIOUS:
            raise PolicyViolation("the round trusts the server to follow the protocol; the policy does not")
        colluders = get_default_colluders(roster_size) if self.colluders is None else self.colluders
        if plan.colluders < colluders:
            raise PolicyViolation(f"the round tolerates {plan.colluders} colluders; the policy requires {colluders}")
        max_dropouts = get_default_dropouts(plan.clients)
        if self.honest is None and plan.dropouts > max_dropouts:
            raise PolicyViolation(f"the round tolerates {plan.dropouts} dropouts; the policy allows {max_dropouts}")
        default_honest = roster_size // 3 if colluders >= get_default_colluders(roster_size) else 0
        honest = default_honest if self.honest is None else self.honest
        if plan.honest < honest:
            raise PolicyViolation(f"the sum may have only {plan.honest} honest inputs; the policy requires {honest}")
