"""The coordinator's side of compression: each round's mask and quantization scale, and the full-length result."""

from dataclasses import replace

import numpy as np
from torch import nn

from secagg.crypto.primitives import sha256
from secagg.encoding.quantized import NORM_RANGE_FACTOR
from secagg.encoding.tensors import Array, Layout
from secagg.errors import RoundAborted
from secagg.fl.compression.mask import compute_mask, prune_model
from secagg.fl.config.coordinator import Config
from secagg.fl.config.run_plan import QuantizationParams
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.train import CohortSample, CompressionParams, UploadSpec, get_update_length
from secagg.protocol.messages import Phase

_CLIP_KEY = "clip"  # in `Progress.arrays`, and so in checkpoints
_CLIP_HEADROOM = 1.25
_MIN_CLIP_DECAY = 0.8  # a cohort with small updates may be followed by one with large updates
# A sum is unusable if its measured norm is outside these multiples of the clip.
_MIN_NORM_TO_CLIP_RATIO = 0.1
_MAX_NORM_TO_CLIP_RATIO = 2
_MIN_CLIP = 1e-9
_MAX_CLIP = 1e29
_MAX_ATTEMPTS = 12


class Compressor:
    """Call `begin_round`, then aggregate with `upload_spec` until `accept_result` returns a result.

    Args:
        config: The coordinator's settings.
        model: The global model.
        state: Holds the quantization scale between rounds.
    """

    def __init__(self, config: Config, model: nn.Module, state: dict[str, Array]) -> None:
        self._config = config
        self._model = model
        self._state = state
        self._adapts_clip = bool(config.compression.bits) and not config.unit
        self._previous_sites: set[str] = set()  # in the previous round's sum, if that round was completed
        self._previous_digest: str | None = None

    def begin_round(self, training_round: int, sample: CohortSample, layout: Layout) -> None:
        """Set `upload_spec` from the uncompressed `layout`, or raise `InputError` if the model does not suit it."""
        self.upload_spec = UploadSpec(layout)
        settings = self._config.compression
        if not settings.is_enabled:
            return
        has_remainders = self._config.has_error_feedback and self._previous_sites.issuperset(sample.cohort)
        compression = CompressionParams(
            keep=settings.keep,
            pruned=self._get_pruned_fraction(training_round),
            dropout=settings.federated_dropout,
            threshold=settings.threshold,
            feedback=self._config.has_error_feedback,
            follows=self._previous_digest if has_remainders else None,
        )
        self._previous_digest = None
        statistic_count = get_update_length(layout) - ModelState.from_module(self._model).trainable_count
        self._mask = compute_mask(self._model, compression, training_round, statistic_count)
        shape = (int(self._mask.sum()),)
        tensors = [replace(tensor, shape=shape) if tensor.name == "update" else tensor for tensor in layout.tensors]
        self._attempt_count = 0
        self._max_factor = max(sample.factors.values(), default=1)
        quantization = QuantizationParams(seed=training_round)
        if self._adapts_clip and _CLIP_KEY in self._state:
            quantization = replace(
                quantization, clip=max(float(self._state[_CLIP_KEY][0]) * self._max_factor, _MIN_CLIP)
            )
        elif self._adapts_clip:
            quantization = replace(quantization, probe=True)
        self.upload_spec = UploadSpec(Layout(True, tuple(tensors)), compression, quantization)

    def accept_result(self, result: AggregationResult, context: bytes) -> AggregationResult | None:
        """Return `result` at full length, or None if the round must be repeated with the new `upload_spec`.

        Raises:
            RoundAborted: No quantization scale was usable within the maximum number of attempts.
        """
        if not self._config.compression.is_enabled:
            return result
        if self._adapts_clip and not self._update_clip(result):
            return None
        if self._config.has_error_feedback:
            self._previous_sites = set(result.included)
            self._previous_digest = sha256(context).hex()
        change = np.zeros(len(self._mask), np.float32)
        change[self._mask] = result.mean["update"]
        return replace(result, mean=result.mean | {"update": change})

    def discard_remainders(self) -> None:
        """Prepare to repeat the round. The sites have used their remainders in the discarded attempt."""
        if compression := self.upload_spec.compression:
            self.upload_spec = replace(self.upload_spec, compression=compression.model_copy(update={"follows": None}))

    def prune_for_round(self, training_round: int) -> None:
        """Zero the weights that `training_round` does not train."""
        if fraction := self._get_pruned_fraction(training_round):
            prune_model(self._model, fraction)

    def _get_pruned_fraction(self, training_round: int) -> float:
        """Follow the cubic schedule of Zhu and Gupta (2017) over the first half of the run."""
        remaining = max(0, 1 - 2 * (training_round - 1) / self._config.aggregation.num_rounds)
        return self._config.compression.prune * (1 - remaining**3)

    def _update_clip(self, result: AggregationResult) -> bool:
        """Adapt the clip to the measured norm, and return whether `result` is usable."""
        spec = self.upload_spec
        clip = spec.quantization.clip
        norm_to_clip_ratio = result.norm / clip
        if clip == _MIN_CLIP:
            norm_to_clip_ratio = max(norm_to_clip_ratio, _MIN_NORM_TO_CLIP_RATIO)
        next_clip = min(max(_CLIP_HEADROOM * result.norm, _MIN_CLIP), _MAX_CLIP)
        if not spec.quantization.probe and _MIN_NORM_TO_CLIP_RATIO <= norm_to_clip_ratio <= _MAX_NORM_TO_CLIP_RATIO:
            self._state[_CLIP_KEY] = np.array([max(next_clip, _MIN_CLIP_DECAY * clip) / self._max_factor])
            return True
        self._attempt_count += 1
        if self._attempt_count == _MAX_ATTEMPTS:
            count = len(result.included)
            raise RoundAborted(Phase.UNMASK, count, count, "the size of the updates keeps changing, so no scale fits")
        is_measured = 2 / NORM_RANGE_FACTOR < norm_to_clip_ratio < NORM_RANGE_FACTOR
        self.upload_spec = replace(spec, quantization=replace(spec.quantization, clip=next_clip, probe=not is_measured))
        return False
