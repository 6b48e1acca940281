"""A site's answer to a training round: its change or its records' gradients, compressed as the round asks."""

import math
from collections.abc import Callable

import numpy as np

from secagg.dp import FixedTimeStep, NoisyEncoding, RecordLevel
from secagg.encoding.base import Update
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.quantized import Quantized
from secagg.encoding.tensors import Array
from secagg.fl.client.client_steps import train_or_return_none
from secagg.fl.client.model_change import validate_change
from secagg.fl.client.private_steps import PrivateSteps
from secagg.fl.client.round_checks import validate_layout, validate_reply_time
from secagg.fl.client.untimed_records import UntimedRecords
from secagg.fl.compression.feedback import ErrorFeedback
from secagg.fl.compression.mask import compute_mask
from secagg.fl.data import Data, get_record_count
from secagg.fl.rounds.train import STEP_UNIT, RoundConfig
from secagg.fl.shared_model import SharedModel
from secagg.protocol.messages import Buffer
from secagg.protocol.rounds import Round


class TrainingRounds:
    """Creates the update of each training round.

    Args:
        model: The task's model.
        steps: The site's timed steps.
        untimed_records: Its records, for DP-SGD without those steps.
        train_model: Runs local training, as `Site.train_model` does.
    """

    def __init__(
        self,
        model: SharedModel,
        steps: PrivateSteps,
        untimed_records: UntimedRecords,
        train_model: Callable[[RoundConfig], dict[str, Array]],
    ) -> None:
        self._model = model
        self._steps = steps
        self._train_model = train_model
        self._feedback = ErrorFeedback()
        self._untimed_records = untimed_records

    def create_update(
        self,
        data: Data,
        secure_round: Round | None,
        round_config: RoundConfig,
        variables: Buffer,
        context: bytes,
        is_noisy: bool,
    ) -> Update | FixedTimeStep:
        """Load the round's `variables`, and return the update or, under a budget, the step that reads the data.

        Raises:
            InputError: The weights do not fit the model or, without DP, training fails.
            PolicyViolation: The round's layout, remainder or deadline does not suit this site.
        """
        is_model_busy = self._steps.is_training
        if is_model_busy:
            self._model.parse(variables)  # raises what `load` would
        else:
            self._model.load(variables)
        module, template = self._model.module, self._model.template
        compression = round_config.compression
        encoding = secure_round.encoding if secure_round else None
        # Client-level DP clips the statistics together with the trainable values.
        statistic_count = template.statistic_count if is_noisy and not isinstance(encoding, RecordLevel) else 0
        value_count = template.trainable_count + statistic_count
        mask = compute_mask(module, compression, round_config.round, statistic_count) if compression else None
        if isinstance(encoding, NoisyEncoding):
            validate_layout(encoding, value_count if mask is None else int(mask.sum()))
        remainder = self._feedback.take_remainder(compression)

        def train_model() -> dict[str, Array]:
            if remainder and compression:
                remainder.add_to_model(module, bool(compression.pruned))
            values = self._train_model(round_config)
            if statistic_count:
                values["update"] = np.concatenate([values["update"], values["statistics"]], dtype=np.float32)
            return values

        def compress_change(change: Array, step_count: float = 1) -> Array:
            if compression is None or mask is None:
                return change
            if remainder:
                change = change + remainder.values
            divisor = step_count if round_config.per_step else 1
            return self._feedback.split_change(change, mask, compression, context, divisor)

        def create_noisy_update(change: Array | None) -> Update:
            """Omits counters, steps and loss: the noise does not cover them."""
            change = np.zeros(value_count, np.float32) if change is None else change
            return Update({"update": np.nan_to_num(compress_change(change))}, context=context)

        step: FixedTimeStep | None = None
        if self._steps.record and secure_round:
            step = self._steps.record.create_step(secure_round, mask, context)
        elif self._steps.client and secure_round:
            train = None if is_model_busy else train_model
            step = self._steps.client.create_step(secure_round, train, create_noisy_update)
        if step:
            validate_reply_time(step, round_config)
            return step
        record_count = get_record_count(data)
        if isinstance(encoding, RecordLevel):
            return Update(self._untimed_records.create_records(encoding, mask), context=context)
        if is_noisy:
            return create_noisy_update(train_or_return_none(train_model))
        values = train_model()
        values["update"] = compress_change(values["update"], int(values["steps"]) / STEP_UNIT)
        validate_change(values, template, mask, encoding.bound if isinstance(encoding, FixedPoint) else math.inf)
        has_equal_weights = isinstance(encoding, Quantized) and encoding.weight_range == (1, 1)
        weight = 1 if has_equal_weights else record_count
        if isinstance(encoding, Quantized) and encoding.probe:
            return _create_probe_update(values, weight, encoding.weight_range, context)
        return Update(values, weight, context)


def _create_probe_update(
    values: dict[str, Array], weight: int, weight_range: tuple[int, int], context: bytes
) -> Update:
    """Keep only the weighted norm. The next sum may lack this site, and the difference would reveal any other value."""
    min_weight, max_weight = weight_range
    sent_weight = min_weight if min_weight <= weight <= max_weight else weight  # the encoding rejects the latter
    zeros = {name: np.zeros_like(array) for name, array in values.items() if name != "update"}
    return Update({"update": values["update"] * (weight / sent_weight)} | zeros, sent_weight, context)
