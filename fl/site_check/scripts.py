"""The choices of the coordinators in `check_site_privacy`."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from secagg.fl.shared_model import SharedModel
from secagg.protocol.messages import Phase

# Each multiplies the site's own parameters. Denormals are slow, and large weights overflow on some records only.
_WEIGHT_FACTORS = {"own": 1.0, "zero": 0.0, "denormal": 1e-39, "large": 1e12, "overflowing": 1e25, "NaN": math.nan}
_CHOICES: dict[str, list[Any]] = {
    "protocol": ["known keys", "new keys", "recovery"],
    "encoding": ["private"] * 6 + ["other unit", "no noise"],
    "layout": ["own"] * 6 + ["one value", "one more value", "other name"],
    "weights": list(_WEIGHT_FACTORS),
    "corruption": [None] * 8 + ["context", "request"],
    "sampling_rate": [1e-4, 0.01, 0.2, 1.0],
    "epochs": [1, 2, 100],
    "batch_size": [1, 7, 32, 10**6],
    "abort_phase": [None, None, Phase.ADVERTISE, Phase.SHARE, Phase.UPLOAD],
}
_MAX_ROUNDS = 3


@dataclass(frozen=True, repr=False)
class RoundRequest:
    """One round that a coordinator asks for. It abandons the round in `abort_phase`, if that is given."""

    protocol: str = "known keys"  # a one-message round that starts with the upload if it can, or with new keys
    encoding: str = "private"
    layout: str = "own"
    weights: str = "own"
    corruption: str | None = None  # "context" sends another one than announced; "request" truncates the upload request
    sampling_rate: float = 0.2
    epochs: int = 1
    batch_size: int = 32
    abort_phase: Phase | None = None
    statistic: str | None = None  # "evaluate" or "normalize", instead of training

    def __repr__(self) -> str:
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"Round({', '.join(f'{name}={getattr(self, name)}' for name in changed)})"

    @property
    def must_be_refused(self) -> bool:
        return self.encoding != "private" or self.layout != "own" or self.corruption is not None

    @property
    def has_recovery(self) -> bool:
        return self.protocol == "recovery" or self.abort_phase is Phase.SHARE

    @property
    def has_known_keys(self) -> bool:
        return self.protocol == "known keys" and self.abort_phase is not Phase.ADVERTISE

    @torch.no_grad()
    def craft_model(self, model: SharedModel) -> SharedModel:
        """Return the weights to send, derived from the site's own `model`."""
        crafted = SharedModel(copy.deepcopy(model.module), model.statistic_names)
        for parameter in crafted.state.trainable.values():
            is_masking_bias = self.weights == "denormal" and parameter.ndim == 1  # would be denormal on any data
            parameter.mul_(0 if is_masking_bias else _WEIGHT_FACTORS[self.weights])
        return crafted


type Script = tuple[RoundRequest, ...]


def create_statistic_script(statistic: str) -> Script:
    """Return rounds of evaluation or normalization: under each kind of weights, with a wrong layout, and abandoned."""
    return (
        *(RoundRequest(weights=name, statistic=statistic) for name in _WEIGHT_FACTORS),
        RoundRequest(layout="one more value", statistic=statistic),
        RoundRequest(abort_phase=Phase.UPLOAD, statistic=statistic),
    )


def generate_scripts(random_count: int, seed: int) -> Iterator[Script]:
    """Yield one script for each known kind of attack, then `random_count` combinations of their choices."""
    yield (
        RoundRequest(),
        RoundRequest(sampling_rate=1.0, batch_size=10**6),
        RoundRequest("recovery", sampling_rate=1e-4, epochs=100),
    )
    yield RoundRequest(layout="other name"), RoundRequest(layout="one value"), RoundRequest(encoding="no noise")
    yield RoundRequest(corruption="context"), RoundRequest(corruption="request")
    yield tuple(RoundRequest(abort_phase=phase) for phase in (Phase.ADVERTISE, Phase.SHARE, Phase.UPLOAD))
    yield tuple(RoundRequest(weights=name, sampling_rate=1.0) for name in _WEIGHT_FACTORS)
    rng = np.random.default_rng(seed)
    for _ in range(random_count):
        yield tuple(_draw_request(rng) for _ in range(rng.integers(1, _MAX_ROUNDS, endpoint=True)))


def _draw_request(rng: np.random.Generator) -> RoundRequest:
    choices: dict[str, Any] = {name: options[rng.integers(len(options))] for name, options in _CHOICES.items()}
    return RoundRequest(**choices)
