"""Run a membership test with canaries against the real client and server state machines.

The adversary drops as many clients as the plan allows and subtracts the colluders' inputs and noise. Its success rate
gives a lower bound on ε, which must be below the claimed ε without a fault, and above it with an injected fault.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from benchmarks.common import print_table
from secagg import Client, Identity, Layout, MemoryStore, Primitives, Roster, Server, ThreatModel, Update, run_in_memory
from secagg.dp import ClientLevel, Ledger, NoisyEncoding, PrivatePolicy, RecordLevel, Records

CANARY_NORM = 4.0  # in clipping norms
CALIBRATION_SCORE_COUNT = 500
SIGNIFICANCE_LEVEL = 0.005  # the probability of underestimating each of the two error rates


def halve_noise(codec: Any) -> None:
    codec.variance //= 4


def disable_clipping(codec: Any) -> None:
    codec.encoding = replace(codec.encoding, clip=codec.encoding.clip * 100)
    codec.radius *= 100


def disable_sampling(codec: Any) -> None:
    codec.encoding = replace(codec.encoding, sampling_rate=1.0)


Fault = Callable[[Any], None] | None
FAULT_LABELS = {
    None: "none",
    halve_noise: "half_noise",
    disable_clipping: "no_clipping",
    disable_sampling: "no_sampling",
}


class AuditResult(NamedTuple):
    claimed: float
    lower_bound: float


class Colluder(Primitives):
    """Records its noisy input before masking, for the adversary to subtract."""

    def add_masks(self, vector: Any, *masking: Any) -> None:
        self.unmasked_input = vector.view(f"<i{vector.itemsize}").copy()
        super().add_masks(vector, *masking)


class Adversary:
    """Runs rounds whose first client is the target, followed by the colluders; the last clients drop out."""

    def __init__(
        self, encoding: NoisyEncoding, delta: float, threat: ThreatModel, client_count: int, seed: int
    ) -> None:
        self.encoding = encoding
        self.threat = threat
        self.round_number = 0
        self.identities = [Identity.generate(f"{index:03}") for index in range(client_count)]
        self.roster = Roster.of(self.identities)
        entropy = np.random.default_rng(seed).bytes
        self.colluders = [Colluder(entropy) for _ in range(threat.colluders or 0)]
        self.client_primitives = [Primitives(entropy), *self.colluders, *[Primitives(entropy)] * client_count]
        ledgers = [
            Ledger(MemoryStore(), unit=encoding.unit, epsilon=math.inf, delta=delta) for _ in range(client_count)
        ]
        self.target_ledger = ledgers[0]
        self.policies = [PrivatePolicy(ledger=ledger, encodings=(type(encoding),), honest=2) for ledger in ledgers]

    def observe_round(self, target: Update, others: Update) -> np.ndarray:
        """Run one round and return its sum minus the colluders' noisy inputs."""
        self.round_number += 1
        server = Server(self.roster, self.encoding, self.round_number, threat=self.threat)
        clients = {
            identity.name: Client(identity, self.roster, policy.ledger.store, policy, primitives=client_primitives)
            for identity, policy, client_primitives in zip(
                self.identities, self.policies, self.client_primitives, strict=False
            )
        }
        names = list(clients)
        dropouts = dict.fromkeys(names[server.round.plan.survivors :], "upload")
        aggregate = run_in_memory(server, clients, dict.fromkeys(names, others) | {names[0]: target}, dropouts)
        return (aggregate.float_steps - sum(colluder.unmasked_input for colluder in self.colluders)) * aggregate.step


def inject_fault(encoding_type: Any, fault: Fault) -> Any:
    """Return a subclass of `encoding_type` that claims the same guarantee but applies `fault` to its codec."""

    class FaultyEncoding(encoding_type):
        def fitted(self, clients: int, honest: int) -> Any:
            codec = super().fitted(clients, honest)
            if fault:
                fault(codec)
            return codec

    return FaultyEncoding


def estimate_lower_bound(
    member_scores: np.ndarray, nonmember_scores: np.ndarray, claimed: float, delta: float
) -> AuditResult:
    """Bound ε from below with a test that predicts membership if a score exceeds a threshold.

    The first `CALIBRATION_SCORE_COUNT` non-member scores set the threshold, and are excluded from the error rates.
    """

    def bound_error_rate(errors: np.ndarray) -> float:  # Clopper-Pearson upper bound
        return 1.0 if errors.all() else float(betaincinv(errors.sum() + 1, (~errors).sum(), 1 - SIGNIFICANCE_LEVEL))

    # This threshold is optimal if a canary shifts a score by one standard deviation.
    threshold = (0.5 + claimed) * nonmember_scores[:CALIBRATION_SCORE_COUNT].std()
    true_positive_rate = 1 - bound_error_rate(member_scores <= threshold)
    false_positive_rate = bound_error_rate(nonmember_scores[CALIBRATION_SCORE_COUNT:] > threshold)
    return AuditResult(claimed, math.log(max((true_positive_rate - delta) / false_positive_rate, 1.0)))


def audit_client_level(fault: Fault, trial_count: int, delta: float, seed: int = 0) -> AuditResult:
    """Run one round per trial with a canary on one coordinate. A single round gives all the non-member scores."""
    value_count = CALIBRATION_SCORE_COUNT + 10 * trial_count
    zero = Update(np.zeros(value_count))
    encoding = inject_fault(ClientLevel, fault)(Layout.of(zero.values), clip=1.0, noise_multiplier=1.0)
    adversary = Adversary(encoding, delta, ThreatModel(colluders=1, dropouts=1), client_count=4, seed=seed)
    nonmember_scores = adversary.observe_round(zero, zero)
    claimed = adversary.target_ledger.spent.epsilon
    canary_indices = np.random.default_rng(seed).integers(CALIBRATION_SCORE_COUNT, value_count, trial_count)
    member_scores = [
        adversary.observe_round(Update(CANARY_NORM * np.eye(1, value_count, index)[0]), zero)[index]
        for index in canary_indices
    ]
    return estimate_lower_bound(np.array(member_scores), nonmember_scores, claimed, delta)


def audit_record_level(fault: Fault, trial_count: int, delta: float, seed: int = 0) -> AuditResult:
    """Audit `Records`, whose function returns a row for each record."""
    value_count = CALIBRATION_SCORE_COUNT + 2 * trial_count

    def compute_gradients(indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), value_count), np.float32)
        rows[np.arange(len(indices)), indices] = CANARY_NORM
        return rows

    records = Records(trial_count, compute_gradients, capacity=trial_count)
    return audit_run(lambda encoding: records, value_count, fault, trial_count, delta, seed)


def audit_linear_layer(fault: Fault, trial_count: int, delta: float, seed: int = 0) -> AuditResult:
    """Audit a site's own clipping, which never forms these gradients. Each is the outer product of two unit vectors."""
    import torch

    from secagg.fl import Task
    from secagg.fl.client.untimed_records import UntimedRecords

    width = math.isqrt(CALIBRATION_SCORE_COUNT + 2 * trial_count) + 1
    rows, columns = np.divmod(np.arange(trial_count), width)
    data = torch.utils.data.TensorDataset(CANARY_NORM * torch.eye(width)[columns], torch.eye(width)[rows])
    task = Task(torch.nn.Linear(width, width, bias=False), data, loss=lambda outputs, units: (outputs * units).sum())
    create_records = partial(UntimedRecords(task, data).create_records, mask=None)
    return audit_run(create_records, width**2, fault, trial_count, delta, seed)


def audit_run(
    create_records: Callable[[RecordLevel], Records],
    value_count: int,
    fault: Fault,
    trial_count: int,
    delta: float,
    seed: int,
) -> AuditResult:
    """Audit one training run. Each canary has its own coordinate, and the target holds half of the canaries."""
    noise_multiplier = 2.0
    sampling_rate = 0.25
    step_count = 64
    layout = Layout.of(np.zeros(value_count))
    encoding = inject_fault(RecordLevel, fault)(
        layout, 1.0, noise_multiplier, sampling_rate, step_count, 100, "audit", delta
    )
    adversary = Adversary(encoding, delta, ThreatModel(colluders=1, dropouts=1), client_count=4, seed=seed)
    target = Update(create_records(encoding))
    empty = Update(encoding.create_zero_input())
    scores = sum(adversary.observe_round(target, empty) for _ in range(step_count))
    return estimate_lower_bound(
        scores[:trial_count], scores[trial_count:], adversary.target_ledger.spent.epsilon, delta
    )


AUDITS = [
    *((audit_client_level, fault) for fault in (None, halve_noise, disable_clipping)),
    *itertools.product((audit_record_level, audit_linear_layer), FAULT_LABELS),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000, help="with the canary, and as many without")
    parser.add_argument("--delta", type=float, default=0.02)
    arguments = parser.parse_args()

    def run_audit(audit: Callable[..., AuditResult], fault: Fault) -> tuple[object, ...]:
        result = audit(fault, arguments.trials, arguments.delta)
        verdict = "refuted" if result.lower_bound > result.claimed else "stands"
        return audit.__name__.removeprefix("audit_"), FAULT_LABELS[fault], *result, verdict

    print_table(
        ["unit", "injected fault", "claimed ε", "ε at least (99%)", "claim"],
        (run_audit(audit, fault) for audit, fault in AUDITS),
    )


if __name__ == "__main__":
    main()
