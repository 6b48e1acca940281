"""The predicted dropout tolerance, privacy loss, error and traffic of a run. It does not import torch."""

import math
from dataclasses import asdict, replace

import numpy as np

from secagg.crypto.primitives import KEY_BYTES, SEALED_SHARE_BYTES, SIGNATURE_BYTES
from secagg.crypto.shamir import SHARE_BYTES
from secagg.dp.budget.costs import format_upper_bound
from secagg.dp.noisy import NoisyCodec
from secagg.encoding.base import Codec
from secagg.encoding.fixed_point import FixedPoint, FixedPointCodec
from secagg.encoding.formats import PRECISION
from secagg.encoding.tensors import Layout, Tensor
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.results import describe_run_privacy
from secagg.planning.plans import get_default_dropouts
from secagg.protocol.messages import SHARE_DIGEST_BYTES

_FLOAT_BYTES = 4
_OVERHEAD_BYTES = 400  # the approximate size of a round's headers and settings, in each direction
_UPLOAD_BYTES_PER_NEIGHBOUR = 2 * (SEALED_SHARE_BYTES + SHARE_DIGEST_BYTES) + SHARE_BYTES
_DOWNLOAD_BYTES_PER_NEIGHBOUR = 2 * SEALED_SHARE_BYTES + 2 * KEY_BYTES + SIGNATURE_BYTES


class Preview:
    """Predicts a round with every site available, for a model of `value_count` float32 values before pruning."""

    def __init__(self, run_plan: RunPlan, value_count: int) -> None:
        config = run_plan.config
        plan = run_plan.plan
        self.run_plan = run_plan
        self.value_count = value_count
        self.cohort_size = run_plan.get_cohort_size(run_plan.site_count)
        self.max_dropouts = plan.dropouts if plan else min(get_default_dropouts(self.cohort_size), self.cohort_size - 1)
        self.privacy = run_plan.compute_guarantee(run_plan.rounds_per_site) if config.unit else None
        sent_count = math.ceil(value_count * config.compression.keep)
        layout = Layout(True, (Tensor("update", "float32", (sent_count,)),))
        group_size = plan.clients if plan else self.cohort_size
        self.bytes_up = _OVERHEAD_BYTES
        self.bytes_down = _OVERHEAD_BYTES + _FLOAT_BYTES * value_count
        codec: Codec | None = None
        saved_bytes = 0
        if plan:
            encoding = run_plan.create_encoding(layout, "preview", group_size)
            codec = encoding.codec(plan)
            self.bytes_up += _count_vector_bytes(codec)
            if not plan.is_one_message:
                self.bytes_up += plan.neighbours * _UPLOAD_BYTES_PER_NEIGHBOUR
                self.bytes_down += plan.neighbours * _DOWNLOAD_BYTES_PER_NEIGHBOUR + plan.quorum * SIGNATURE_BYTES
            if isinstance(encoding, FixedPoint) and not config.is_robust:  # later rounds know the total weight
                narrow_encoding = replace(encoding, max_total_weight=2 * group_size * encoding.weight_range[0])
                saved_bytes = max(0, _count_vector_bytes(codec) - _count_vector_bytes(narrow_encoding.codec(plan)))
        else:
            self.bytes_up += _FLOAT_BYTES * sent_count
            if config.unit:
                codec = run_plan.create_noisy_encoding(layout, "preview", group_size).fitted(group_size, honest=1)
        self.later_bytes_up = self.bytes_up - saved_bytes
        self.error_bound = self._compute_error_bound(codec, group_size)

    def as_json(self) -> dict[str, object]:
        """Return the fields that `secagg plan --json` prints."""
        run_plan = self.run_plan
        privacy = self.privacy
        return {
            "sites": run_plan.site_count,
            "least_available": run_plan.min_available,
            "rounds": self._max_site_rounds,
            "secure": run_plan.config.is_secure,
            "exposure": run_plan.exposure,
            "colluders": run_plan.plan.colluders if run_plan.plan else None,
            "noise_multiplier": run_plan.noise_multiplier if privacy else None,
            "sampling_rate": run_plan.config.sampling_rate,
            "clip_norm": run_plan.clip_norm,
            "privacy": describe_run_privacy(privacy),
            "values": self.value_count,
            "cohort": self.cohort_size,
            "dropouts": self.max_dropouts,
            "error_bound": self.error_bound,
            "bytes_up": self.bytes_up,
            "later_bytes_up": self.later_bytes_up,
            "bytes_down": self.bytes_down,
            **({**asdict(privacy), "trust": privacy.trust} if privacy else {"epsilon": None}),
        }

    def __str__(self) -> str:
        run_plan = self.run_plan
        plan = run_plan.plan
        groups = f" in each group of {plan.clients}" if plan and run_plan.config.is_robust else ""
        lines = [
            f"sites     {run_plan.site_count}, of which {self.cohort_size} in a round; "
            f"a round waits for {run_plan.min_available}",
            f"rounds    {run_plan.config.aggregation.num_rounds}, with {run_plan.config.aggregation.algorithm}",
            f"dropouts  {self.max_dropouts}{groups}; with more, the round aborts and is tried again",
            f"secrecy   {run_plan.exposure}",
            f"privacy   {describe_run_privacy(self.privacy)}",
        ]
        if self.privacy:
            noise = format_upper_bound(run_plan.noise_multiplier)  # Rounded up, so a copy of it stays within ε.
            lines.append(f"noise     multiplier {noise}; ε is for a site in {self._max_site_rounds} rounds")
        if sampling_rate := run_plan.config.sampling_rate:
            epochs = sampling_rate * run_plan.config.aggregation.num_rounds
            lines.append(f"sampling  rate {sampling_rate:.4g} for each {run_plan.config.unit}; {epochs:.4g} epochs")
        error = self._describe_error()
        first_round = f" ({self.bytes_up:,} in the first round)" if self.bytes_up > self.later_bytes_up else ""
        traffic = f"about {self.later_bytes_up:,} up{first_round} and {self.bytes_down:,} down for each site and round"
        return "\n".join([*lines, f"error     {error}", f"bytes     {traffic}, at {self.value_count:,} values"])

    def _describe_error(self) -> str:
        config = self.run_plan.config
        clip_norm = self.run_plan.clip_norm
        if self.error_bound is None:
            return "depends on the size of the updates"
        value = "sent value" if config.compression.is_enabled else "value"
        mean = "a group's mean" if config.is_robust and config.is_secure else "a mean"
        text = f"at most {format_upper_bound(self.error_bound)} in each {value} of {mean}"
        if clip_norm is None:
            return text
        inputs = "sampled gradients" if config.is_dp_sgd else "updates"
        return f"{text} of {inputs} clipped to norm {clip_norm:g}: noise is included, the effect of clipping is not"

    @property
    def _max_site_rounds(self) -> int:
        """The maximum number of rounds in which one site participates."""
        return self.run_plan.rounds_per_site if self.privacy else self.run_plan.config.aggregation.num_rounds

    def _compute_error_bound(self, codec: Codec | None, group_size: int) -> float | None:
        if isinstance(codec, FixedPointCodec):
            bound = codec.get_error_bound(1, codec.encoding.weight_range[0])
            # Narrow lanes guarantee only the encoding's precision.
            precision = self.run_plan.config.security.secure_aggregation.bound * PRECISION
            return max(bound, precision) if self.later_bytes_up < self.bytes_up else bound
        if isinstance(codec, NoisyCodec):
            zeros = np.zeros(codec.length, f"<u{codec.bits // 8}")
            included_counts = (group_size - self.max_dropouts, group_size)
            return max(codec.decode(zeros, [""] * count).error_bound for count in included_counts)
        return None if codec else 0.0


def _count_vector_bytes(codec: Codec) -> int:
    return codec.length * codec.bits // 8
