"""The privacy cost of the discrete noise, which gives both ledgers and coordinators their ε (specs/privacy.md §3)."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from fractions import Fraction
from functools import lru_cache
from typing import ClassVar

from secagg.dp.accounting import accountants
from secagg.dp.accounting.calibration import calibrate
from secagg.dp.accounting.events import GaussianEvent, validate_delta
from secagg.dp.accounting.gaussian import ROUNDING, gdp_epsilon
from secagg.errors import InputError
from secagg.planning.plans import CURIOUS, MALICIOUS
from secagg.validation import validate_float, validate_int

CLIENT = "client"
RECORD = "record"
GROUP = "group"
UNITS = (CLIENT, RECORD, GROUP)
PROTECTED_DATA = {CLIENT: "all of one client's data", RECORD: "each record", GROUP: "each group of records"}
TRUSTED = "trusted"
SERVER_KINDS = (MALICIOUS, CURIOUS, TRUSTED)  # in order of increasing trust

MAX_ROUNDS = 1 << 32
MAX_ROUND_DRAWS = 1 << 48  # honest clients × values
# The total variation distance between all the noise that one ledger can cover and ideal noise.
NOISE_DISTANCE = 2.0**-240 * MAX_ROUND_DRAWS * MAX_ROUNDS
MIN_NOISE_MULTIPLIER = 1e-6
MAX_NOISE_MULTIPLIER = 1e6
LOSS_UNIT = 2.0**-48  # μ² is an integer multiple of this, so that sums are exact in any order
MAX_LOSS = 1 << 62  # represents ∞
# The fraction of δ that is reserved: a half of it for NOISE_DISTANCE, a quarter for samples that exceed their padding.
_RESERVED_DELTA_FRACTION = 2.0**-20
# Runs of ordinary size all pad to this probability, so that one can use the steps that another reserved.
_MAX_OVERFLOW_PROBABILITY = 2.0**-64
# The fraction of δ for the padding of a run that composes with Gaussians. Its cost grows with their total e^ε.
_COMBINED_PADDING_FRACTION = 2.0**-10


@dataclass(frozen=True)
class Guarantee:
    """An (ε, δ)-differential privacy guarantee, and the threat model in which it holds.

    Attributes:
        epsilon: An upper bound on ε.
        delta: The δ at which `epsilon` holds.
        unit: What is protected: "client" for all of one client's data, "record" for each record, or "group" for each
            group of records at one client.
        server: The assumed server: "malicious", "curious" or "trusted".
        colluders: The maximum number of clients that may collude with the server.
    """

    epsilon: float
    delta: float
    unit: str
    server: str
    colluders: int

    @property
    def trust(self) -> str:
        """The threat model, as a sentence."""
        if self.server == TRUSTED:
            return "the server is trusted: it sees every update and adds the noise"
        server_trust = "trusted to follow the protocol" if self.server == CURIOUS else "not trusted"
        if not self.colluders:
            return f"the server is {server_trust}"
        clients = "1 client" if self.colluders == 1 else f"{self.colluders} clients"
        return f"the server is {server_trust}, and {clients} may collude with it"

    def __str__(self) -> str:
        protected = PROTECTED_DATA.get(self.unit, self.unit)
        epsilon = format_upper_bound(self.epsilon)
        delta = format_upper_bound(self.delta)
        return f"ε = {epsilon}, δ = {delta} for {protected}; {self.trust}"


@dataclass(frozen=True)
class RoundCost:
    """The cost of one client-level round."""

    unit: ClassVar[str] = CLIENT

    noise_multiplier: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise_multiplier", validate_noise_multiplier(self.noise_multiplier))

    @property
    def loss(self) -> int:
        """μ² as a multiple of LOSS_UNIT, rounded up."""
        return math.ceil(1 / (Fraction(self.noise_multiplier) ** 2 * Fraction(LOSS_UNIT)))


@dataclass(frozen=True)
class RunCost:
    """The cost of one step of a run at the record or group level. A statistic is one step with a rate of 1."""

    run_id: str
    noise_multiplier: float
    sampling_rate: float
    steps: int
    delta: float
    unit: str = RECORD

    def __post_init__(self) -> None:
        if self.unit not in (RECORD, GROUP):
            raise InputError(f"a run's unit must be {RECORD!r} or {GROUP!r}, not {self.unit!r:.40}")
        if not isinstance(self.run_id, str) or not 0 < len(self.run_id) <= 128 or not self.run_id.isprintable():
            raise InputError(f"run_id must be 1 to 128 printable characters, not {self.run_id!r:.40}")
        object.__setattr__(self, "noise_multiplier", validate_noise_multiplier(self.noise_multiplier))
        object.__setattr__(self, "sampling_rate", validate_float(self.sampling_rate, "sampling_rate", 1e-12, 1))
        object.__setattr__(self, "steps", validate_int(self.steps, "steps", 1, MAX_ROUNDS))
        object.__setattr__(self, "delta", validate_delta(self.delta))

    @property
    def epsilon(self) -> float:
        """An upper bound on the ε of all `steps`, at `delta`."""
        return _compute_run_epsilon(self.noise_multiplier, self.sampling_rate, self.steps, self.delta)

    @property
    def overflow_probability(self) -> float:
        """The probability per step with which a sample may exceed its padding, within the δ reserved for that."""
        return min(compute_overflow_probability(self, self.epsilon), _MAX_OVERFLOW_PROBABILITY)


Cost = RoundCost | RunCost


def compute_overflow_probability(run: RunCost, epsilon: float) -> float:
    """Return the overflow probability per step that the reserved part of `run.delta` covers at `epsilon`."""
    if run.sampling_rate == 1:  # the padded size is the capacity
        return 0.0
    epsilon = epsilon if epsilon <= _compute_max_epsilon(run.delta) else 0.0  # there is no guarantee to preserve
    return run.delta * _RESERVED_DELTA_FRACTION / 4 / ((1 + math.exp(epsilon)) * run.steps)


def validate_noise_multiplier(noise_multiplier: float) -> float:
    """Return `noise_multiplier` as a float, or raise `InputError` if a ledger cannot account for it."""
    return validate_float(noise_multiplier, "noise_multiplier", MIN_NOISE_MULTIPLIER, MAX_NOISE_MULTIPLIER)


def noise_for(*, epsilon: float, delta: float, steps: int, sampling_rate: float = 1.0) -> float:
    """Find a noise multiplier at which a run fits the budget of a `Ledger`, at the client or the record level.

    Unlike `calibrate`, it includes the ledger's margins for the discrete noise and for rounding.

    Args:
        epsilon: The ε of the budget.
        delta: The δ of the budget.
        steps: The number of rounds, including aborted ones.
        sampling_rate: The probability that a record is included in a round. Use 1 at the client level.

    Returns:
        The noise multiplier.

    Raises:
        InputError: An argument is out of range, or the noise multiplier would exceed 500,000.
    """
    delta = validate_delta(delta)
    target = validate_float(epsilon, "the target epsilon", 1e-6, _compute_max_epsilon(delta))
    noise_multiplier = calibrate(
        epsilon=target * (1 - 1e-6),  # another machine's floating point may differ in the last digits
        delta=_get_ideal_delta(delta),
        sampling_rate=validate_float(sampling_rate, "sampling_rate", 1e-12, 1),
        steps=validate_int(steps, "steps", 1, MAX_ROUNDS),
    )
    if noise_multiplier > MAX_NOISE_MULTIPLIER / 2:
        raise InputError(
            f"ε = {epsilon} needs a noise multiplier of {noise_multiplier:.3g}, "
            f"which exceeds the maximum {MAX_NOISE_MULTIPLIER / 2:g}"
        )
    return float((max(noise_multiplier, 2 * MIN_NOISE_MULTIPLIER) ** -2 - LOSS_UNIT) ** -0.5)


@lru_cache(maxsize=256)  # clients that took part in the same rounds have the same loss
def convert_loss_to_epsilon(loss: int, delta: float) -> float:
    """Return an upper bound on the ε of Gaussian releases whose μ² sum to `loss` × LOSS_UNIT."""
    mu = _convert_loss_to_mu(loss)
    return _convert_ideal_epsilon(gdp_epsilon(mu, _get_ideal_delta(delta)), delta) if loss else 0.0


@lru_cache(maxsize=256)  # a round is priced at its announcement, and again in its timed step
def compute_combined_epsilon(event: GaussianEvent, distance: float, loss: int, delta: float) -> float:
    """Return an upper bound on the ε of one run together with Gaussian releases, or ∞ (specs/ledger.md §3).

    Args:
        event: The ideal run. It must have been chosen before the first of these releases.
        distance: The maximum total variation distance between the real run and the ideal one.
        loss: The sum of μ² over the Gaussian releases, in units of LOSS_UNIT.
        delta: The δ of the guarantee.
    """
    accountant = accountants.PldAccountant().compose(event)
    if loss:
        accountant.compose(GaussianEvent(1 / _convert_loss_to_mu(loss), 1.0, 1))
    padding_delta = delta * _COMBINED_PADDING_FRACTION
    epsilon = _convert_ideal_epsilon(accountant.epsilon(_get_ideal_delta(delta) - padding_delta), delta)
    return epsilon if (1 + math.exp(epsilon)) * distance <= padding_delta else math.inf


def format_upper_bound(number: float) -> str:
    """Format `number` with four significant digits, rounded up so that the text is still an upper bound."""
    return "∞" if number == math.inf else f"{float(Context(4, ROUND_CEILING).create_decimal(repr(number))):g}"


@lru_cache(maxsize=64)
def _compute_run_epsilon(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> float:
    ideal_epsilon = accountants.epsilon(
        noise_multiplier=noise_multiplier, sampling_rate=sampling_rate, steps=steps, delta=_get_ideal_delta(delta)
    )
    return _convert_ideal_epsilon(ideal_epsilon, delta)


def _convert_loss_to_mu(loss: int) -> float:
    return math.sqrt(loss * LOSS_UNIT) * (1 + ROUNDING) if loss < MAX_LOSS else math.inf


def _get_ideal_delta(delta: float) -> float:
    """Return the part of `delta` that is available to the analysis of ideal Gaussian noise."""
    return delta * (1 - _RESERVED_DELTA_FRACTION)


def _convert_ideal_epsilon(ideal_epsilon: float, delta: float) -> float:
    """Return the ε of the sampled noise: `ideal_epsilon` if the reserved δ covers the sampler's error, or else ∞."""
    return float(ideal_epsilon) if ideal_epsilon <= _compute_max_epsilon(delta) else math.inf


def _compute_max_epsilon(delta: float) -> float:
    """Return an ε up to which (1 + e^ε) × NOISE_DISTANCE is at most half of the reserved δ."""
    return math.log(delta) + math.log(_RESERVED_DELTA_FRACTION / 4 / NOISE_DISTANCE)
