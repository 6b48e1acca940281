"""A site's checks of a training round. They read only public values, so a refusal reveals nothing about the data."""

from secagg.dp import FixedTimeStep, NoisyEncoding
from secagg.encoding.tensors import Layout, Tensor
from secagg.errors import PolicyViolation
from secagg.fl.algorithms.selection import MAX_PROBABILITY_RATIO
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.rounds.train import RoundConfig


def validate_round_config(round_config: RoundConfig, policy: SitePolicy, is_secure: bool) -> None:
    """Raise `PolicyViolation` for settings that `policy` forbids, or that could isolate one site's values in a sum."""
    is_permitted = is_secure and (policy.budget is None or policy.budget.unit == "record")
    if (round_config.evaluate or round_config.normalize) and not is_permitted:
        raise PolicyViolation("the round asks for metrics, which need a secure sum, and no budget or `unit: record`")
    if compression := round_config.compression:
        if not policy.allow_compression:
            raise PolicyViolation("the round is compressed; the policy does not allow_compression")
        # A threshold that only one site's values exceed would leave them alone in the sum.
        if compression.threshold and is_secure:
            raise PolicyViolation("the round sets a threshold, which is for plaintext only")
        if compression.follows and (round_config.training.weight_decay or round_config.factors):
            raise PolicyViolation("with weight decay or factors, one site's remainder could be left alone in the sum")
    epochs = round_config.training.epochs
    if epochs > policy.max_epochs:
        raise PolicyViolation(f"the round asks for {epochs} epochs; the policy's max_epochs is {policy.max_epochs}")
    # A coordinator that could scale all sites but one to zero would read that one's update in the sum.
    min_factor = (1 - 1e-9) / MAX_PROBABILITY_RATIO if policy.allow_reweighting else 1
    factor = min(round_config.factors.values(), default=1)
    if factor < min_factor:
        raise PolicyViolation(
            f"scaling factor {factor:.3g} is below the minimum {min_factor:.3g} "
            f"(policy.allow_reweighting={policy.allow_reweighting})"
        )


def validate_layout(encoding: NoisyEncoding, value_count: int) -> None:
    """Compare before any record is read: gradients that do not fit the layout would be computed many times."""
    if encoding.layout != Layout(True, (Tensor("update", "float32", (value_count,)),)):
        raise PolicyViolation(
            f"the announced layout ({encoding.layout.float_count} floating-point values) is not that of this site's "
            f"model, one float32 tensor 'update' of {value_count} values"
        )


def validate_reply_time(step: FixedTimeStep, round_config: RoundConfig) -> None:
    """Raise `PolicyViolation` if the reply would miss the deadline, which would spend budget for no result."""
    if round_config.upload_seconds is not None and step.seconds >= round_config.upload_seconds:
        raise PolicyViolation(
            f"this site replies after {step.seconds:.3g} s, but the coordinator's network.upload_seconds is "
            f"{round_config.upload_seconds:g}: raise that, or lower policy.privacy.step_seconds or max_records"
        )
