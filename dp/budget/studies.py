"""What a ledger records about each study, apart from its price (specs/ledger.md §6)."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from secagg.dp.budget.costs import MAX_LOSS, Cost, RoundCost
from secagg.errors import InputError
from secagg.validation import validate_int

MAX_STUDY_NAME_LENGTH = 128
_MAX_TIME = 253_402_300_799  # the last second of the year 9999


def validate_study_name(name: str) -> str:
    """Return `name`, or raise `InputError` unless it is printable text of at most 128 characters."""
    if not isinstance(name, str) or len(name) > MAX_STUDY_NAME_LENGTH or not name.isprintable():
        raise InputError(f"study must be at most {MAX_STUDY_NAME_LENGTH} printable characters, not {name!r:.40}")
    return name


class StudyLabel(NamedTuple):
    """The study that a round belongs to, and the `kind` of its encoding. Either is empty if it is unknown."""

    name: str = ""
    kind: str = ""


NO_LABEL = StudyLabel()


@dataclass(frozen=True)
class StudyRun:
    """The rounds that were charged under one study name, encoding and run ID.

    Attributes:
        name: The study's name, which the coordinator chose. It is empty if the study has none.
        kind: The `kind` of the encoding, or empty if it is unknown.
        run_id: The run's ID. It is empty at the client level.
        noise_multiplier: The minimum noise multiplier of the rounds, or None if it is unknown.
        sampling_rate: The run's sampling rate. It is 1 at the client level.
        planned_steps: The run's `steps`. It is None at the client level.
        delta: The run's δ. It is None at the client level.
        steps_used: The number of charged rounds.
        loss: At the client level, the sum of μ² over the rounds, in units of 2^-48.
        first_time: The Unix time of the first charge, or None if it is unknown.
        last_time: The Unix time of the last charge, or None if it is unknown.

    Raises:
        InputError: A field is out of range.
    """

    name: str
    kind: str
    run_id: str
    noise_multiplier: float | None
    sampling_rate: float = 1.0
    planned_steps: int | None = None
    delta: float | None = None
    steps_used: int = 0
    loss: int = 0
    first_time: int | None = None
    last_time: int | None = None

    def __post_init__(self) -> None:
        validate_study_name(self.name)
        validate_int(self.steps_used, "a study's steps_used")
        validate_int(self.loss, "a study's loss")
        for time in self.first_time, self.last_time:
            validate_int(time or 0, "a study's time", 0, _MAX_TIME)

    @classmethod
    def create(cls, label: StudyLabel, cost: Cost, time: int | None) -> Self:
        """Create the entry of a run that has no rounds yet.

        Args:
            label: The run's study and encoding.
            cost: The cost of its rounds.
            time: The Unix time of its first charge, if known.

        Returns:
            The entry.
        """
        if isinstance(cost, RoundCost):
            return cls(*label, "", cost.noise_multiplier, first_time=time)
        return cls(
            *label, cost.run_id, cost.noise_multiplier, cost.sampling_rate, cost.steps, cost.delta, first_time=time
        )

    def add_rounds(self, cost: Cost, rounds: int, time: int | None) -> Self:
        """Count more rounds. This entry does not change.

        Args:
            cost: The cost of each round.
            rounds: The number of rounds.
            time: The Unix time of the charge, if known.

        Returns:
            The updated entry.
        """
        return replace(
            self,
            noise_multiplier=self.noise_multiplier and min(self.noise_multiplier, cost.noise_multiplier),
            steps_used=self.steps_used + rounds,
            loss=min(self.loss + rounds * cost.loss, MAX_LOSS) if isinstance(cost, RoundCost) else 0,
            last_time=time,
        )
