"""The final payload of a one-off sum."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SumOutcome:
    """How the sum ended. The last three fields are those of `RoundAborted`, and are set only if it did not finish."""

    included: bytes  # a bitmap over the roster
    aborted_phase: str = ""
    answered: int = 0
    needed: int = 0
