"""The exceptions that the library raises deliberately."""

from collections.abc import Sequence

_MAX_LISTED_NAMES = 10


class SecAggError(Exception):
    """The base class of every exception in the library."""


class InputError(SecAggError, ValueError):
    """The caller's own value, argument or file is invalid. Nothing was sent and no state changed."""


class NonFiniteInput(InputError):
    """An input contains NaN or infinity, so it cannot be clipped."""


class PlanError(InputError):
    """No plan satisfies the threat model at this cohort size."""


class StorageError(SecAggError):
    """Durable state could not be read or written, so nothing that depends on it was sent."""


class ProtocolViolation(SecAggError):
    """The peer violated the protocol."""


class MalformedMessage(ProtocolViolation):
    """The bytes are not the canonical encoding of a message."""


class OutOfTurn(ProtocolViolation):
    """The message is a duplicate, or belongs to another phase or round. The state machine is unchanged."""


class PolicyViolation(ProtocolViolation):
    """The server requested a round that this client's policy forbids."""


class BudgetExhausted(SecAggError):
    """The round would exceed this client's privacy budget."""


class StepOverrun(SecAggError):
    """A private step had no reply at its fixed time, and the data may be the cause. The site leaves the study."""


class RoundAborted(SecAggError):
    """The round ended without a sum. Each argument is also an attribute.

    Args:
        phase: The phase in which the round ended.
        answered: The number of clients that replied.
        needed: The number of replies that the phase required.
        cause: The reason, for the message.
        missing: The names of the clients that dropped out.
        keyless: The names of the clients that reported a missing session key. They can take part in a retry.
        is_released: Whether this is a one-message round that a late upload would complete. Under DP it counts as a
            step. Without DP a retry must keep the cohort, or the two sums could differ by one client's input.
    """

    def __init__(
        self,
        phase: str,
        answered: int,
        needed: int,
        cause: str = "too many dropouts",
        missing: tuple[str, ...] = (),
        keyless: tuple[str, ...] = (),
        is_released: bool = False,
    ) -> None:
        super().__init__(phase, answered, needed, cause, missing, keyless, is_released)
        self.phase = phase
        self.answered = answered
        self.needed = needed
        self.cause = cause
        self.missing = missing
        self.keyless = keyless
        self.is_released = is_released

    def __str__(self) -> str:
        text = f"round aborted in phase {self.phase}: {self.cause} ({self.answered} answered, {self.needed} needed)"
        if self.missing:
            text += f"; no reply from {format_names(self.missing)}"
        if self.keyless:
            text += f"; no session key at {format_names(self.keyless)}"
        return text


def format_names(names: Sequence[str]) -> str:
    """Return the first few `names`, quoted, and the count of the others."""
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"{text} and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else text
