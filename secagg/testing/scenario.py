"""The description of one test round: its clients, their inputs and the expected sum."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from random import Random
from typing import Any, Protocol

import numpy as np

from secagg.crypto.primitives import Primitives
from secagg.encoding.base import Aggregate, Update
from secagg.encoding.fixed_point import FixedPoint, FixedPointCodec
from secagg.encoding.tensors import Array, Layout, Tensor
from secagg.planning.plans import Plan, ThreatModel, plan
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import PHASES, Phase
from secagg.protocol.policy import Policy
from secagg.protocol.server import Server
from secagg.protocol.session import Session
from secagg.protocol.store import Store

CONTEXT = b"the model"
_REFERENCE_SUM_ERROR = 2.0**-44  # The rounding error of the float64 reference sum, relative to `bound`.


class Counterexample(AssertionError):
    """The transport, client or site under test violated a required property."""


class Receiver(Protocol):
    """The interface that a client under test must implement."""

    def receive(self, message: bytes, update: Update | None, /) -> bytes: ...


ClientFactory = Callable[[Identity, Roster, Store, Policy], Receiver]


@dataclass(frozen=True)
class Scenario:
    """A reproducible round for tests.

    Keys and inputs are derived from `seed`, so a failure can be replayed and no key is secret.

    Attributes:
        cohort: The names of the clients in the round.
        threat: The threat model of the round. With no dropouts, it is a one-message round.
        layout: The names, dtypes and shapes of each input.
        bound: The maximum absolute value of a floating-point input.
        weights: The weight of each client. A client that is not listed has weight 1.
        dropouts: For each client that drops out, the first phase in which it does not reply.
        bystanders: The names of clients that are on the roster but not in the cohort.
        seed: The seed of all keys and inputs.
    """

    cohort: tuple[str, ...]
    threat: ThreatModel = field(default_factory=ThreatModel)
    layout: Layout = field(default_factory=lambda: Layout.of(np.zeros(2, np.float32)))
    bound: float = 1.0
    weights: Mapping[str, int] = field(default_factory=dict)
    dropouts: Mapping[str, str] = field(default_factory=dict)
    bystanders: tuple[str, ...] = ()
    seed: int = 0

    @cached_property
    def identities(self) -> dict[str, Identity]:
        """The identity of each client in `cohort` and `bystanders`, by name."""
        names = (*self.cohort, *self.bystanders)
        return {name: Identity.generate(name, self._create_rng("identity", name).randbytes) for name in names}

    @cached_property
    def roster(self) -> Roster:
        """The roster of `identities`."""
        return Roster.of(self.identities.values())

    @cached_property
    def plan(self) -> Plan:
        """The plan for `cohort` under `threat`."""
        return plan(len(self.cohort), self.threat, len(self.roster))

    @cached_property
    def policy(self) -> Policy:
        """A policy that accepts this round and rejects any weaker one."""
        return Policy(server=self.plan.server, colluders=self.plan.colluders, honest=self.plan.honest)

    @cached_property
    def encoding(self) -> FixedPoint:
        """The fixed-point encoding for `layout`, `bound` and the range of the weights."""
        weights = [self.weights.get(name, 1) for name in self.cohort]
        return FixedPoint(self.layout, self.bound, (min(weights), max(weights)))

    @cached_property
    def updates(self) -> dict[str, Update]:
        """The input of each client in `cohort`, by name."""
        integer_bound = FixedPointCodec(self.encoding, len(self.cohort)).integer_bound
        updates = {}
        for name in self.cohort:
            rng = np.random.default_rng(self._create_rng("input", name).getrandbits(64))
            values = {
                tensor.name: _generate_values(tensor, self.bound, integer_bound, rng) for tensor in self.layout.tensors
            }
            updates[name] = Update(values if self.layout.named else values[""], self.weights.get(name, 1), CONTEXT)
        return updates

    def client(
        self, name: str, store: Store, make_client: ClientFactory | None = None, round_number: int = 1
    ) -> Receiver:
        """Create a client for one round.

        Args:
            name: A name in `identities`.
            store: The client's store.
            make_client: Called with the identity, roster, store and policy. The default creates a `secagg.Client`.
            round_number: Seeds the default client's randomness, together with `seed` and `name`.

        Returns:
            A client that has not received a request yet.
        """
        identity = self.identities[name]
        if make_client:
            return make_client(identity, self.roster, store, self.policy)
        primitives = Primitives(self._create_rng(f"round {round_number}", name).randbytes)
        return Client(identity, self.roster, store, self.policy, primitives=primitives)

    def __repr__(self) -> str:
        """Omit fields with default values, to keep a counterexample short."""
        defaults = Scenario(())
        values = {definition.name: getattr(self, definition.name) for definition in fields(self)}
        arguments = [f"{name}={value!r}" for name, value in values.items() if value != getattr(defaults, name)]
        return f"Scenario({', '.join(arguments)})"

    def silent(self, name: str, phase: str) -> bool:
        """Check whether a client has dropped out.

        Args:
            name: A name in `cohort`.
            phase: A phase, or its name.

        Returns:
            True if `dropouts` lists `name` for `phase` or an earlier phase.
        """
        return name in self.dropouts and PHASES.index(Phase(self.dropouts[name])) <= PHASES.index(Phase(phase))

    def check(self, aggregate: Aggregate, included: Collection[str]) -> None:
        """Compare an aggregate with the weighted sum of the inputs, computed in plaintext.

        Args:
            aggregate: The result of the round.
            included: The names of the clients whose inputs the sum must contain.

        Raises:
            Counterexample: The included clients, the total weight or the sum of a tensor differs.
        """
        if sorted(aggregate.included) != sorted(included):
            raise Counterexample(f"aggregate.included is {aggregate.included}; expected {sorted(included)}")
        updates = [self.updates[name] for name in included]
        total_weight = sum(update.weight for update in updates)
        if aggregate.total_weight != total_weight:
            raise Counterexample(f"aggregate.total_weight is {aggregate.total_weight}; expected {total_weight}")
        tolerance = total_weight * (aggregate.error_bound + self.bound * _REFERENCE_SUM_ERROR)
        for tensor in self.layout.tensors:
            actual = self._extract_tensor(aggregate.sum, tensor)
            expected = sum(self._extract_tensor(update.values, tensor) * update.weight for update in updates)
            if not np.all(abs(actual - expected) <= tolerance if tensor.is_floating else actual == expected):
                raise Counterexample(f"the sum of {tensor} is {actual}; expected {expected}")

    def _extract_tensor(self, values: Any, tensor: Tensor) -> Array:
        """Return `tensor` from `values` as float64 or int64."""
        return np.asarray(values[tensor.name] if self.layout.named else values, "f8" if tensor.is_floating else "i8")

    def _create_rng(self, purpose: str, name: str) -> Random:
        return Random(f"{self.seed}/{purpose}/{name}")


class ScenarioServer(Server):
    """A `Server` configured from `scenario`."""

    def __init__(self, scenario: Scenario, round_number: int = 1, session: Session | None = None) -> None:
        self.session = session or Session()
        super().__init__(
            scenario.roster,
            scenario.encoding,
            round_number,
            cohort=scenario.cohort,
            threat=scenario.threat,
            context=CONTEXT,
            session=self.session,
        )
        self.scenario = scenario


def generate_client_names(client_count: int) -> tuple[str, ...]:
    """Return "site0", "site1" and so on, zero-padded so that they sort in numeric order."""
    digit_count = len(str(client_count - 1))
    return tuple(f"site{index:0{digit_count}}" for index in range(client_count))


def _generate_values(tensor: Tensor, bound: float, integer_bound: int, rng: np.random.Generator) -> Array:
    """Generate about half of the values at the limits of their range, where a sum could overflow."""
    if tensor.is_floating:
        values = np.array(rng.uniform(-2 * bound, 2 * bound, tensor.shape).clip(-bound, bound), tensor.storage_dtype)
        if tensor.dtype == "bfloat16":  # Stored as the upper 16 bits of a float32.
            values.view(np.uint32)[...] &= 0xFFFF0000
        return values
    is_boolean = tensor.dtype == "bool"
    min_value = max(0 if is_boolean else np.iinfo(tensor.dtype).min, -integer_bound)
    max_value = min(1 if is_boolean else np.iinfo(tensor.dtype).max, integer_bound)
    candidates = [min_value, max_value, *rng.integers(min_value, max_value, 2)]
    return np.asarray(rng.choice(candidates, tensor.shape), tensor.storage_dtype)
