"""The `policy` section of a site's settings: which rounds the site accepts."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, field_validator

from secagg.dp import ClientLevel, CompactClientLevel, GroupLevel, Ledger, PrivatePolicy, RecordLevel
from secagg.dp.budget.timing import MAX_STEP_SECONDS
from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Encoding
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.quantized import Quantized
from secagg.errors import InputError
from secagg.fl.config.loader import Count, Positive, Section, make_case_insensitive_validator
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.config.sections import Capacity, NonNegativeInt, ServerKind, Unit
from secagg.fl.disclosure import NO_PRIVACY_PERMITS
from secagg.protocol.policy import Policy
from secagg.protocol.store import Store


class BudgetSettings(Section):
    """A site's privacy budget, under `policy.privacy`.

    Attributes:
        unit: What the guarantee protects: one "record", one "group" of records such as a patient's, or all
            data of the "client".
        epsilon: The maximum ε over all runs that use the site's store.
        delta: The δ at which `epsilon` holds.
        min_noise_multiplier: The minimum noise multiplier that the site accepts.
        max_records: A public upper bound on the site's record count. Required to train with `unit="record"`.
        max_groups: A public upper bound on its group count. Required to train with `unit="group"`.
        step_seconds: The fixed duration of a training step. Required to train with `unit="client"`.
        variable_shapes: Whether the records may differ in shape. Their gradients are then computed one at a time.
    """

    unit: Annotated[Unit, make_case_insensitive_validator(Unit)]
    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    min_noise_multiplier: Annotated[float, Field(ge=0)] = 0
    max_records: Capacity | None = None
    max_groups: Capacity | None = None
    step_seconds: Annotated[float, Field(gt=0, le=MAX_STEP_SECONDS)] | None = None
    variable_shapes: bool = False

    @property
    def capacity(self) -> int | None:
        """`max_groups` with `unit="group"`, and otherwise `max_records`."""
        return self.max_groups if self.unit == "group" else self.max_records


class SitePolicy(Section):
    """The rounds that a site accepts. The defaults allow the default threat model and nothing weaker.

    Attributes:
        server: The weakest assumption about the coordinator that the site accepts: "malicious" or "curious".
        colluders: The minimum number of colluding sites that a round must tolerate. None selects the default.
        honest: The minimum number of honest sites in a sum. None selects the default.
        max_values: The maximum number of values in an upload.
        bound: Without a budget, the `bound` of each round's `Policy`.
        weight_range: Without a budget, the `weight_range` of each round's `Policy`.
        max_epochs: The maximum number of local epochs in a round.
        allow_plaintext: Whether the site may upload without secure aggregation.
        allow_reweighting: Whether the coordinator may scale the updates of sites unequally.
        allow_compression: Whether the site accepts compressed rounds.
        privacy: A privacy budget, or "none" to trust the coordinator not to attack. A site must set it.
    """

    server: Annotated[ServerKind, make_case_insensitive_validator(ServerKind)] = "malicious"
    colluders: NonNegativeInt | None = None
    honest: NonNegativeInt | None = None
    max_values: Count = Policy.max_values
    bound: Positive | None = None
    weight_range: tuple[Count, Count] | None = None
    max_epochs: Count = 100
    allow_plaintext: bool = False
    allow_reweighting: bool = False
    allow_compression: bool = False
    privacy: BudgetSettings | Literal["none"] | None = None

    @field_validator("privacy", mode="plain")
    @classmethod
    def _parse_privacy(cls, value: object) -> BudgetSettings | Literal["none"] | None:
        """Validate only the matching member of the union, so that an error does not list the others."""
        if not isinstance(value, str):
            return None if value is None else BudgetSettings.model_validate(value)
        if value.strip().lower() != "none":
            raise ValueError(f"expected `none`, or a budget with `unit` and `epsilon`, not {value!r:.40}")
        return "none"

    @property
    def budget(self) -> BudgetSettings | None:
        """The site's privacy budget, if it has one."""
        return self.privacy if isinstance(self.privacy, BudgetSettings) else None

    def require_privacy_statement(self) -> None:
        """Check that `privacy` is a budget or "none".

        Raises:
            InputError: `privacy` is not set. The message lists the lines to add.
        """
        if self.privacy is None:
            raise InputError(
                "this site does not state its privacy. Under `policy:` in its settings, add one of\n"
                "    privacy: {unit: record, epsilon: 3, max_records: 10000}\n"
                "    privacy: {unit: client, epsilon: 3, step_seconds: 60}\n"
                "    privacy: none\n"
                'In Python, pass SitePolicy(privacy={"unit": ..., "epsilon": ...}) or SitePolicy(privacy="none").\n'
                f"{NO_PRIVACY_PERMITS}"
            )

    def validate_store(self, store: Store) -> None:
        """Check that uploads under this policy cannot invalidate the ε of a ledger in `store`.

        Args:
            store: The site's durable state.

        Raises:
            InputError: `store` holds a ledger, and this policy has no budget.
        """
        if self.budget is None and Ledger.read(store):
            raise InputError(
                f"{getattr(store, 'path', 'the store')} holds a privacy ledger, but site.policy.privacy is `none`"
            )

    def create_round_policy(self, store: Store) -> Policy:
        """Create the policy for the site's secure rounds.

        Precondition: `store` is the one store of the site's data. Postcondition: with a budget, the result accepts
        only noisy encodings of the budget's unit, and charges each upload (specs/ledger.md §1).

        Args:
            store: The site's durable state. With a budget, the ledger in it is opened or created.

        Returns:
            A `PrivatePolicy` with a budget, and otherwise a `Policy`.

        Raises:
            InputError: `store` holds a ledger, and this policy has no budget.
        """
        policy = Policy(server=self.server, colluders=self.colluders, honest=self.honest, max_values=self.max_values)
        encodings: tuple[type[Encoding], ...] = (FixedPoint, ClientLevel, RecordLevel, GroupLevel, Statistic)
        if self.allow_compression:
            encodings += (Quantized, CompactClientLevel)
        budget = self.budget
        if budget is None:
            self.validate_store(store)
            return replace(policy, bound=self.bound, weight_range=self.weight_range, encodings=encodings)
        noisy_encodings = tuple(encoding for encoding in encodings if getattr(encoding, "unit", None) == budget.unit)
        ledger = Ledger(store, unit=budget.unit, epsilon=budget.epsilon, delta=budget.delta)
        return PrivatePolicy.from_policy(
            policy,
            ledger,
            least_noise_multiplier=budget.min_noise_multiplier,
            encodings=noisy_encodings,
        )


def build_simulation_policy(run_plan: RunPlan) -> SitePolicy:
    """Return the strictest policy under which a site can participate in every round of `run_plan`."""
    config = run_plan.config
    secure = config.security.secure_aggregation
    guarantee = run_plan.compute_guarantee(run_plan.rounds_per_site) if config.is_secure and config.unit else None
    budget = None
    if config.unit and guarantee:
        epsilon = guarantee.epsilon * (1 + 1e-9) + 1e-9
        # Skip validation: a simulation may use so little noise that ε is infinite.
        budget = BudgetSettings.model_construct(unit=config.unit, epsilon=epsilon, delta=guarantee.delta)
    return SitePolicy(
        server=secure.server,
        colluders=secure.colluders,
        honest=run_plan.min_honest,
        max_epochs=config.local_training.epochs,
        allow_plaintext=not config.is_secure,
        allow_reweighting=config.aggregation.selection == "PowerOfChoice",
        allow_compression=config.compression.is_enabled,
        privacy=budget or "none",
    )
