"""Reduces events to the stages that the accountants compute with (specs/accounting.md §1)."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from secagg.dp.accounting.events import GaussianEvent
from secagg.dp.accounting.gaussian import ROUNDING

MAX_STAGES = 512
_MIN_RATE = 1e-30  # Prevents underflow in powers of the sampling rate.


class Stage(NamedTuple):
    """`steps` repetitions of the pair of distributions (1 − rate)·N(0, 1) + rate·N(mu, 1) and N(0, 1)."""

    mu: float
    rate: float
    steps: int


def build_stages(events: Iterable[GaussianEvent]) -> list[Stage]:
    """Return at most MAX_STAGES sampled stages, and one single-step stage for all unsampled events.

    Postcondition: the privacy loss of the stages is at least that of `events`.
    """
    stages = [
        Stage(_compute_mu(event), max(event.sampling_rate, _MIN_RATE), event.steps)
        for event in events
        if event.steps and event.sampling_rate
    ]
    unsampled = [stage for stage in stages if stage.rate == 1]
    sampled = _merge_stages([stage for stage in stages if stage.rate < 1])
    return [*sampled, Stage(compute_unsampled_mu(unsampled), 1.0, 1)] if unsampled else sampled


def compute_unsampled_mu(stages: Iterable[Stage]) -> float:
    """Return the μ of the composition of `stages`, rounded up, without amplification by sampling."""
    return math.hypot(*(stage.mu * math.sqrt(stage.steps) for stage in stages)) * (1 + ROUNDING)


def _compute_mu(event: GaussianEvent) -> float:
    if event.noise_multiplier < 1e-100:  # The square of μ would overflow.
        return math.inf
    return event.adjacency.sensitivity / event.noise_multiplier * (1 + ROUNDING)


def _merge_stages(stages: list[Stage]) -> list[Stage]:
    """Return at most MAX_STAGES stages, by merging each group of similar ones at its maximum μ and rate."""
    if len(stages) <= MAX_STAGES:
        return stages
    log_parameters = [(math.log(min(stage.mu, 1e101)), math.log(stage.rate)) for stage in stages]
    cell_width = 2.0**-12
    while True:
        cells = [(log_mu // cell_width, log_rate // cell_width) for log_mu, log_rate in log_parameters]
        if len(set(cells)) <= MAX_STAGES:
            break
        cell_width *= 2
    groups = defaultdict(list)
    for cell, stage in zip(cells, stages, strict=True):
        groups[cell].append(stage)
    columns = (zip(*group, strict=True) for group in groups.values())
    return [Stage(max(mus), max(rates), sum(steps)) for mus, rates, steps in columns]
