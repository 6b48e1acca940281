"""The state of a run, apart from the model."""

import secrets
from collections import Counter
from dataclasses import dataclass, field

from secagg.encoding.tensors import Array
from secagg.fl.rounds.results import RoundRecord
from secagg.fl.rounds.train import CohortSample
from secagg.transport import next_round_number


@dataclass
class Progress:
    """With the model, all that a run needs in order to resume.

    Attributes:
        run_id: Identifies the run to the sites and their ledgers.
        completed_rounds: The number of rounds that changed the model.
        last_round_number: The highest protocol round number used.
        last_record: The record of the current or latest attempt.
        charged_round_counts: Under DP, the number of rounds that each site may have been charged for.
        unverified_sites: Sites whose count may be too low, until they report it.
        exhausted_sites: Sites that refused a round because of their own budget.
        calibration: Under DP, the noise multiplier and the rounds per site with which the run began.
        mean_example_count: The mean number of examples at a site, by which Power-of-Choice divides.
        arrays: The state of the algorithm and of compression.
        statistic_names: The model's running statistics and counters, with those that sites reported.
        best_round: The round whose model has the best value of the monitored metric, or 0.
        best_value: That value.
        best_model: That model's variables, from `SharedModel.serialize`.
        min_colluders: The minimum number of colluders that the run has tolerated, over all of its rosters.
        min_honest: The minimum number of honest inputs in a sum, over all of its rosters.
        retained_sample: The cohort of a sum without noise that may have been seen but was not used. The next attempt
            has exactly these sites or, under a robust rule, sums them only in the same groups.
    """

    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    completed_rounds: int = 0
    last_round_number: int = 0
    last_record: RoundRecord = field(default_factory=lambda: RoundRecord(0, 0))
    charged_round_counts: Counter[str] = field(default_factory=Counter)
    unverified_sites: list[str] = field(default_factory=list)
    exhausted_sites: set[str] = field(default_factory=set)
    calibration: tuple[float, int] | None = None
    mean_example_count: float = 0.0
    arrays: dict[str, Array] = field(default_factory=dict, repr=False)
    statistic_names: list[str] = field(default_factory=list)
    best_round: int = 0
    best_value: float | None = None
    best_model: bytes = field(default=b"", repr=False)
    min_colluders: int | None = None
    min_honest: int | None = None
    retained_sample: CohortSample | None = None

    def allocate_round_number(self) -> int:
        """Return a protocol round number above all that this run has used."""
        self.last_round_number = next_round_number(self.last_round_number)
        return self.last_round_number
