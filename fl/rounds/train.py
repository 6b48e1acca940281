"""A training round's request. Its context holds all that the coordinator tells the sites, and is bound to the round."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import ConfigDict, Field, ValidationError

from secagg.encoding.tensors import Layout
from secagg.errors import ProtocolViolation
from secagg.fl.config.coordinator import Config
from secagg.fl.config.loader import Count, Positive, Section, UnitFraction, format_validation_error
from secagg.fl.config.run_plan import QuantizationParams
from secagg.fl.config.sections import BelowOne, LocalTraining, StudyName
from secagg.protocol.messages import Buffer

if TYPE_CHECKING:
    from secagg.fl.shared_model import SharedModel

MAX_ROUND_CONFIG_BYTES = 1 << 20
MAX_RUN_ID_LENGTH = 128
# Step counts and losses are sent as integers in these units, so that their means keep a fraction.
STEP_UNIT = 1000
LOSS_UNIT = 10**4
_LENGTH_BYTES = 4
_MODEL_ALIGNMENT = 8  # lets a site read the tensors in place


class CompressionParams(Section):
    """How a compressed round reduces the update. It is the same for the whole cohort. Field names are on the wire.

    Attributes:
        keep: The fraction of each weight matrix that is sent.
        pruned: The fraction of each weight matrix that is fixed at zero.
        dropout: The fraction of hidden units that Federated Dropout leaves out.
        threshold: The minimum magnitude of a sent value, in plaintext rounds.
        feedback: Whether sites keep the values that they do not send.
        follows: The context digest of the round whose remainders are added.
    """

    keep: UnitFraction = 1.0
    pruned: BelowOne = 0
    dropout: BelowOne = 0
    threshold: Positive | None = None
    feedback: bool = False
    follows: str | None = None


class RoundConfig(Section):
    """What each site does in one round. Field names are on the wire.

    Attributes:
        round: The training round's number, from 1.
        training: The settings of local training.
        proximal_mu: The weight of FedProx's proximal term.
        per_step: Whether a site divides its change by its step count, as in FedNova.
        factors: The factor by which each site scales its change, under Power-of-Choice.
        compression: The compression, if any. Its wire key is "reduction".
        run_id: The run under which sites count their uploads.
        study: The name under which a site's ledger lists the round. It is untrusted text.
        upload_seconds: The upload deadline. A site whose step is longer refuses before any site is charged.
        statistics: The names of the model's running statistics and counters.
        evaluate: Whether sites evaluate the model on their test sets, and do not train it.
        normalize: Whether sites sum the inputs of the model's `Normalize` layer, and do not train.
        max_loss: In an evaluation with noise, the loss at which each record's is clamped.
        evaluated_model: If the context omits the model, the SHA-256 of the one that the cohort has just evaluated.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    round: Count
    training: LocalTraining
    proximal_mu: Annotated[float, Field(ge=0)] = 0
    per_step: bool = False
    factors: dict[str, UnitFraction] = Field(default_factory=dict)
    compression: Annotated[CompressionParams | None, Field(alias="reduction")] = None
    run_id: Annotated[str, Field(min_length=1, max_length=MAX_RUN_ID_LENGTH)] | None = None
    study: StudyName = ""
    upload_seconds: Positive | None = None
    statistics: tuple[str, ...] = ()
    evaluate: bool = False
    normalize: bool = False
    max_loss: Positive = 5.0
    evaluated_model: str | None = None


def create_statistic_config(config: Config, run_id: str, training_round: int, purpose: str) -> RoundConfig:
    """Return the settings of a round without training. `purpose` is "evaluate" or "normalize"."""
    max_loss = config.security.differential_privacy.max_loss
    return RoundConfig(
        round=training_round,
        training=config.local_training,
        run_id=run_id,
        study=config.study,
        upload_seconds=config.network.upload_seconds,
    ).model_copy(update={purpose: True} | ({"max_loss": max_loss} if max_loss else {}))


@dataclass(frozen=True, repr=False)
class Context:
    """The round's settings, and the global model's variables as `SharedModel.serialize` returns them."""

    round_config: RoundConfig
    model: Buffer

    @classmethod
    def create(cls, round_config: RoundConfig, model: SharedModel) -> Self:
        """Return the context that sends the current values of `model`."""
        return cls(round_config.model_copy(update={"statistics": model.statistic_names}), model.serialize())

    def pack(self) -> bytes:
        """Return the length of the settings, the settings as JSON, and the model."""
        text = self.round_config.model_dump_json().encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _MODEL_ALIGNMENT)
        return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, self.model])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Return the context that `pack` encoded as `data`, or raise `ProtocolViolation`."""
        length = int.from_bytes(data[:_LENGTH_BYTES])
        if length > MAX_ROUND_CONFIG_BYTES:
            raise ProtocolViolation(f"the round's settings exceed the limit of {MAX_ROUND_CONFIG_BYTES} bytes")
        model_start = _LENGTH_BYTES + length
        try:
            round_config = RoundConfig.model_validate_json(data[_LENGTH_BYTES:model_start])
        except ValidationError as error:
            raise ProtocolViolation(format_validation_error(error, "the round's settings")) from None
        return cls(round_config, memoryview(data)[model_start:])


def get_update_length(layout: Layout) -> int:
    """Return the length of the tensor "update", which is the only one that compression changes."""
    return next(tensor.size for tensor in layout.tensors if tensor.name == "update")


@dataclass(frozen=True)
class UploadSpec:
    """What each site uploads in a round: the layout after compression, and how it is encoded."""

    layout: Layout
    compression: CompressionParams | None = None
    quantization: QuantizationParams = field(default_factory=QuantizationParams)


@dataclass(frozen=True, repr=False)
class TrainRequest:
    """All that an aggregator needs in order to run one protocol round.

    With `is_repeat`, no site may drop out. A site in `retained_groups` may be summed only with its whole group.
    """

    run_id: str
    round_number: int
    context: bytes
    upload: UploadSpec
    is_repeat: bool = False
    retained_groups: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class CohortSample:
    """A cohort. If each member scales its change by its factor, their sum over `divisor` estimates all sites' mean.

    `groups` partitions a retained cohort that was summed in the groups of a robust rule.
    """

    cohort: list[str]
    factors: dict[str, float] = field(default_factory=dict)
    divisor: float = 0.0
    groups: list[list[str]] = field(default_factory=list)
