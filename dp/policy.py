"""The policy of a client that uploads only with noise, and only within its budget."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import ClassVar, Self

from secagg.dp.budget.costs import Cost
from secagg.dp.budget.ledger import Ledger
from secagg.dp.budget.overruns import validate_step_seconds
from secagg.dp.budget.studies import StudyLabel, validate_study_name
from secagg.dp.budget.timing import FixedTimeStep, estimate_upload_seconds
from secagg.dp.mechanisms.client_level import ClientLevel
from secagg.dp.mechanisms.record_level import GroupLevel, RecordLevel
from secagg.dp.noisy import NoisyEncoding
from secagg.encoding.base import Encoding, Update
from secagg.errors import InputError, PolicyViolation
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Announcement
from secagg.protocol.policy import Policy, TimedStep
from secagg.protocol.rounds import Round
from secagg.validation import validate_float

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PrivatePolicy(Policy):
    """A `secagg.Policy` that accepts only noisy rounds within a privacy budget (specs/ledger.md §1).

    It rejects the announcement of a round that exceeds the budget, and charges the ledger before the upload is sent.

    Attributes:
        ledger: The ledger that is charged for each upload.
        least_noise_multiplier: The minimum noise multiplier of a round. It prevents a server from spending the entire
            budget on one round with little noise.
        encodings: The accepted noisy encodings. By default, the full-width encoding of the ledger's unit.
        study: The name under which the ledger lists the rounds, unless `set_study` gives another.

    Raises:
        InputError: A field is invalid, `colluders` is 0, or an encoding does not protect the ledger's unit.
    """

    has_budget: ClassVar[bool] = True

    ledger: Ledger
    least_noise_multiplier: float = 0.0
    encodings: tuple[type[Encoding], ...] = ()
    study: str = ""
    _study_by_round_id: dict[bytes, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.ledger, Ledger):
            raise InputError(f"ledger must be a secagg.dp.Ledger, not {type(self.ledger).__name__}")
        validate_float(self.least_noise_multiplier, "least_noise_multiplier", minimum=0)
        validate_study_name(self.study)
        if self.colluders == 0:
            raise InputError("DP needs colluders ≥ 1, not 0, since each client knows its own noise")
        unit = self.ledger.unit
        defaults = tuple(encoding for encoding in (ClientLevel, RecordLevel, GroupLevel) if encoding.unit == unit)
        object.__setattr__(self, "encodings", self.encodings or defaults)
        for encoding in self.encodings:
            if not issubclass(encoding, NoisyEncoding) or encoding.unit != unit:
                raise InputError(f"{encoding.__name__} does not protect the ledger's unit {unit!r}")

    @classmethod
    def from_policy(
        cls,
        policy: Policy,
        ledger: Ledger,
        *,
        least_noise_multiplier: float = 0.0,
        encodings: tuple[type[Encoding], ...] = (),
    ) -> Self:
        """Create a private policy with the limits of `policy`.

        Args:
            policy: Supplies every field of `Policy` except `encodings`. Noisy encodings have no `bound` or
                `weight_range`, so the result rejects every round if `policy` sets either.
            ledger: The ledger that is charged for each upload.
            least_noise_multiplier: The minimum noise multiplier of a round.
            encodings: The accepted noisy encodings. By default, the full-width encoding of the ledger's unit.

        Returns:
            The new policy.

        Raises:
            InputError: An argument is invalid, or `policy.colluders` is 0.
        """
        limits = {item.name: getattr(policy, item.name) for item in fields(Policy) if item.name != "encodings"}
        return cls(**limits, ledger=ledger, least_noise_multiplier=least_noise_multiplier, encodings=encodings)

    def admit(self, announcement: Announcement, roster: Roster) -> Round:
        """Validate an announcement against this policy and the budget, without charging the ledger.

        Args:
            announcement: The server's description of the round.
            roster: This client's roster.

        Returns:
            The announced round.

        Raises:
            BudgetExhausted: The round would exceed the budget.
            ProtocolViolation: The announcement is invalid, or violates this policy.
        """
        secure_round = super().admit(announcement, roster)
        self.ledger.check(self._get_cost(secure_round), secure_round.plan, self._get_label(secure_round))
        return secure_round

    def set_study(self, secure_round: Round, name: str) -> None:
        """Name the study of the round that is charged next. The name has no effect on the price.

        Args:
            secure_round: The round, which `admit` has accepted.
            name: The study's name.

        Raises:
            InputError: `name` is not printable text of at most 128 characters.
        """
        self._study_by_round_id.clear()
        self._study_by_round_id[secure_round.id] = validate_study_name(name)

    def charge(self, secure_round: Round) -> None:
        """Charge the ledger for one upload.

        Precondition: no byte of the upload has been sent. Postcondition: the charge is durable (specs/ledger.md §1).

        Args:
            secure_round: The round of the upload.

        Raises:
            BudgetExhausted: The round would exceed the budget. The upload must not be sent.
        """
        self.ledger.charge(self._get_cost(secure_round), secure_round.plan, self._get_label(secure_round))

    def schedule_upload(self, secure_round: Round, update: Update) -> FixedTimeStep:
        """Give the upload of a precomputed update a fixed reply time.

        Args:
            secure_round: The round, whose public sizes determine the reply time.
            update: The update to upload.

        Returns:
            The step that the transport runs.
        """
        seconds = estimate_upload_seconds(secure_round.codec.length, secure_round.plan.neighbours)
        return FixedTimeStep(self.ledger.store, seconds, lambda _: update, data_dependent=False)

    def schedule_computation(
        self, secure_round: Round, seconds: float, compute: Callable[[], Update | TimedStep], context: bytes
    ) -> FixedTimeStep:
        """Give the computation and upload of an update a fixed reply time.

        Args:
            secure_round: The round of the upload.
            seconds: The reply time.
            compute: Returns the update. If it fails or its result is invalid, the client sends only noise.
            context: The context of the zero update that replaces a failed one.

        Returns:
            The step that the transport runs.

        Raises:
            InputError: This client left a study after exceeding a reply time of `seconds` or more.
        """
        validate_step_seconds(self.ledger.store, seconds, "step_seconds={}")
        encoding = secure_round.encoding
        assert isinstance(encoding, NoisyEncoding)

        def compute_or_return_zero(step: FixedTimeStep) -> Update:
            try:
                return encoding.validate_update(compute())
            except (Exception, SystemExit) as error:  # the server can choose a context that fails on some data only
                _logger.warning("`compute` returned no valid update (%r), so this client sends only noise", error)
                return Update(encoding.create_zero_input(), context=context)

        return FixedTimeStep(self.ledger.store, seconds, compute_or_return_zero)

    def _get_label(self, secure_round: Round) -> StudyLabel:
        return StudyLabel(self._study_by_round_id.get(secure_round.id, self.study), secure_round.encoding.kind)

    def _get_cost(self, secure_round: Round) -> Cost:
        encoding = secure_round.encoding
        if not isinstance(encoding, NoisyEncoding):
            raise PolicyViolation(f"the round adds no noise: its encoding is {encoding.kind!r}")
        if encoding.noise_multiplier < self.least_noise_multiplier:
            raise PolicyViolation(
                f"the round's noise multiplier is {encoding.noise_multiplier}; "
                f"the policy's least_noise_multiplier is {self.least_noise_multiplier} "
                "(in a site's settings, policy.privacy.min_noise_multiplier)"
            )
        return encoding.cost
