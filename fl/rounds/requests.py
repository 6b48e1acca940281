"""The kinds of request with which a coordinator starts a round, and the message that ends a run."""

from dataclasses import dataclass

from secagg import wire
from secagg.dp.budget.costs import MAX_ROUNDS
from secagg.errors import MalformedMessage
from secagg.fl.rounds.train import MAX_RUN_ID_LENGTH

# No message of the secure protocol, and no safetensors file, starts with one of these.
_PLAINTEXT_TAG = b"\x80plaintext"
_POLL_TAG = b"\x81poll"
_UPLOAD_COUNT_TAG = b"\x82upload count"
_FINAL_TAG = b"\x83final model"
_MODEL_TAG = b"\x84model"
_LENGTH_BYTES = 2


@dataclass(frozen=True)
class SecureRoundRequest:
    """The announcement of a secure round, which `secagg.Client` validates."""


@dataclass(frozen=True)
class PlaintextRequest:
    """Asks for an unmasked update. With `is_noisy`, the coordinator adds central DP, and no weight is sent."""

    is_noisy: bool

    def encode(self) -> bytes:
        return _PLAINTEXT_TAG + (b" for central DP" if self.is_noisy else b" with weights")


@dataclass(frozen=True)
class PollRequest:
    """Asks for the duration of the site's last training, for Power-of-Choice."""

    def encode(self) -> bytes:
        return _POLL_TAG


@dataclass(frozen=True)
class RunSchedule:
    """What determines the privacy cost of a run. `sampling_rate` is 1 at the client level."""

    unit: str
    noise_multiplier: float
    sampling_rate: float
    steps: int
    delta: float

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_ROUNDS:
            raise MalformedMessage(f"steps is {self.steps}; expected 1 to {MAX_ROUNDS}")


@dataclass(frozen=True)
class UploadCountRequest:
    """Asks for the site's DP uploads to `run_id`, and its steps left. `known_count` is the coordinator's own count."""

    run_id: str
    known_count: int
    schedule: RunSchedule

    def __post_init__(self) -> None:
        if not 0 <= self.known_count <= MAX_ROUNDS:
            raise MalformedMessage(f"known_count is {self.known_count}; expected 0 to {MAX_ROUNDS}")
        _validate_run_id(self.run_id)

    def encode(self) -> bytes:
        return _UPLOAD_COUNT_TAG + wire.pack(self)


@dataclass(frozen=True)
class ModelRequest:
    """Asks for a `ModelReply`. With `has_constants`, the context holds some of the constants, to load first."""

    statistic_names: tuple[str, ...]
    constant_names: tuple[str, ...]
    has_constants: bool

    def encode(self) -> bytes:
        return _MODEL_TAG + wire.pack(self)


@dataclass(frozen=True)
class ModelReply:
    """Public properties of a site's task.

    Attributes:
        statistic_names: The untrained tensors that the site's training changes.
        tensor_digests: The digest of each of the request's constants, in its order. It is empty for one that the
            site needs in any case.
        can_evaluate: Whether the site joins evaluation rounds.
    """

    statistic_names: tuple[str, ...]
    tensor_digests: tuple[bytes, ...]
    can_evaluate: bool


type Request = SecureRoundRequest | PlaintextRequest | PollRequest | UploadCountRequest | ModelRequest

_CONSTANT_REQUESTS: dict[bytes, Request] = {
    request.encode(): request for request in (PlaintextRequest(False), PlaintextRequest(True), PollRequest())
}


def parse_request(message: bytes) -> Request:
    """Return the request that a round's first `message` holds, or raise `MalformedMessage`."""
    if message.startswith(_UPLOAD_COUNT_TAG):
        return wire.unpack(UploadCountRequest, message.removeprefix(_UPLOAD_COUNT_TAG))
    if message.startswith(_MODEL_TAG):
        return wire.unpack(ModelRequest, message.removeprefix(_MODEL_TAG))
    return _CONSTANT_REQUESTS.get(message, SecureRoundRequest())


def pack_final_message(run_id: str, model: bytes) -> bytes:
    """Return the payload that ends the run `run_id`. `model` is empty if no round was completed."""
    encoded_id = run_id.encode()
    return b"".join([_FINAL_TAG, len(encoded_id).to_bytes(_LENGTH_BYTES), encoded_id, model])


def unpack_final_message(payload: bytes) -> tuple[str | None, bytes]:
    """Return the run's id and the model. A payload without the tag is a model from a hub that names no run."""
    if not payload.startswith(_FINAL_TAG):
        return None, payload
    start = len(_FINAL_TAG) + _LENGTH_BYTES
    end = start + int.from_bytes(payload[len(_FINAL_TAG) : start])
    run_id = payload[start:end].decode(errors="replace")
    _validate_run_id(run_id)
    return run_id, payload[end:]


def _validate_run_id(run_id: str) -> None:
    if not 0 < len(run_id) <= MAX_RUN_ID_LENGTH:
        raise MalformedMessage(f"run_id has {len(run_id)} characters; expected 1 to {MAX_RUN_ID_LENGTH}")
