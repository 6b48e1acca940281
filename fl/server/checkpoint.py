"""The schema of a coordinator's checkpoint. No stored key may change.

Version 1 holds the whole `state_dict`. Version 2 holds the variables, and names a second file with the constants,
which is written once, so that a round's cost does not depend on the frozen part of the model. A third, small file holds
the cohort of a sum that is newer than the checkpoint.
"""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError, with_config
from torch import nn

from secagg.crypto.primitives import sha256
from secagg.encoding.tensors import Array
from secagg.errors import InputError, StorageError
from secagg.fl.audit.schema import ROUND_RECORD_KEYS
from secagg.fl.config.coordinator import Config
from secagg.fl.config.loader import format_validation_error
from secagg.fl.model_serialization import copy_to_cpu
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.results import RoundRecord
from secagg.fl.rounds.train import CohortSample
from secagg.fl.shared_model import SharedModel
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.fl.storage.files import format_json_line, write_atomically
from secagg.planning.plans import MIN_HONEST, get_default_colluders
from secagg.protocol.identity import Roster

_RECORD_ADAPTER = TypeAdapter(RoundRecord)
_DIGEST_LENGTH = 32
_CONSTANTS_FILE_TEMPLATE = "constants-{}.safetensors"
_PENDING_SUM_FILE_NAME = "pending-sum.json"
_V1_ROSTER_KEY = "the roster"

type _Count = Annotated[int, Field(ge=0, le=1 << 62)]


class _StoredSample(TypedDict):
    cohort: list[str]
    factors: dict[str, float]
    divisor: float
    groups: NotRequired[list[list[str]]]


class _PendingSum(TypedDict):
    number: _Count
    sample: _StoredSample


@with_config(extra="allow")
class _StoredProgress(TypedDict):
    run_id: str
    rounds: _Count
    last_number: _Count
    asked: dict[str, _Count]
    mean_examples: float
    unverified_sites: NotRequired[list[str]]
    best_round: NotRequired[_Count]
    best_value: NotRequired[float | None]
    min_colluders: NotRequired[_Count | None]
    min_honest: NotRequired[_Count | None]
    retained_sample: NotRequired[_StoredSample | None]


@with_config(extra="allow")
class _Metadata(TypedDict):
    setup: dict[str, Any]
    progress: _StoredProgress
    noise: tuple[float, _Count] | None
    exhausted: list[str]
    record: dict[str, Any]
    statistics: NotRequired[list[str]]
    constants: NotRequired[Annotated[str, Field(pattern="^[0-9a-f]*$")]]


_METADATA_ADAPTER = TypeAdapter(_Metadata)
_PENDING_SUM_ADAPTER = TypeAdapter(_PendingSum)


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`, or raise `StorageError` if it is damaged or its metadata is invalid."""
    checkpoint = Checkpoint.read(path)
    try:
        return replace(checkpoint, metadata=dict(_METADATA_ADAPTER.validate_python(checkpoint.metadata)))
    except ValidationError as error:
        raise StorageError(f"{path} is damaged: {format_validation_error(error, 'its metadata')!r:.300}") from None


def pack_round_record(record: RoundRecord) -> dict[str, Any]:
    """Return `record` as it is stored."""
    return {key: getattr(record, key) for key in ROUND_RECORD_KEYS}


def unpack_round_record(stored: dict[str, Any]) -> RoundRecord:
    """Return the record that `pack_round_record` stored, or raise `StorageError`."""
    try:
        return _RECORD_ADAPTER.validate_python(stored)
    except ValidationError as error:
        cause = format_validation_error(error, "record")
        raise StorageError(f"a round's record in the checkpoint or the log is damaged: {cause!r:.300}") from None


def describe_setup(config: Config, model: nn.Module) -> dict[str, Any]:
    """Return the settings that give the saved counts and arrays their meaning, which a resume must not change."""
    security = config.security.model_dump(mode="json")
    shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in model.state_dict().items()]
    layout = repr((shapes, [name for name, parameter in model.named_parameters() if parameter.requires_grad]))
    setup: dict[str, Any] = {"the model's layout": sha256(layout.encode()).hex()[:_DIGEST_LENGTH]}
    for key, value in security["differential_privacy"].items():
        setup[f"security.differential_privacy.{key}"] = value
    for key in ("enabled", "server", "colluders"):
        setup[f"security.secure_aggregation.{key}"] = security["secure_aggregation"][key]
    setup["study"] = config.study  # the sites' ledgers list a run under one name
    setup["aggregation.algorithm"] = config.aggregation.algorithm
    if config.unit:
        setup["aggregation.num_rounds"] = config.aggregation.num_rounds
        setup["security.differential_privacy.sampling_rate"] = config.sampling_rate  # may follow from the batch size
    return setup


class CheckpointWriter:
    """Writes the checkpoints of one process to `path`, and the model's constants next to it whenever they change."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self._path = path
        self._setup = setup
        self._constants_digest: str | None = None

    def write(self, progress: Progress, model: SharedModel) -> None:
        digest = model.compute_constants_digest().hex()
        constants_path = _get_constants_path(self._path, digest)
        has_new_constants = digest != self._constants_digest
        if digest and (has_new_constants or not constants_path.exists()):
            write_atomically(constants_path, model.serialize_constants())
        metadata = {
            "setup": self._setup,
            "progress": {
                "run_id": progress.run_id,
                "rounds": progress.completed_rounds,
                "last_number": progress.last_round_number,
                "asked": progress.charged_round_counts,
                "mean_examples": progress.mean_example_count,
                "unverified_sites": progress.unverified_sites,
                "best_round": progress.best_round,
                "best_value": progress.best_value,
                "min_colluders": progress.min_colluders,
                "min_honest": progress.min_honest,
                "retained_sample": progress.retained_sample and asdict(progress.retained_sample),
            },
            "noise": progress.calibration,
            "exhausted": sorted(progress.exhausted_sites),
            "record": pack_round_record(progress.last_record),
            "statistics": model.statistic_names,
            "constants": digest,
        }
        variables = {name: copy_to_cpu(tensor) for name, tensor in model.state.variables.items()}
        Checkpoint(variables, progress.arrays, metadata, progress.best_model).write(self._path)
        self._path.with_name(_PENDING_SUM_FILE_NAME).unlink(missing_ok=True)
        if has_new_constants:  # Until now, the previous checkpoint needed the previous file.
            for path in self._path.parent.glob(_CONSTANTS_FILE_TEMPLATE.format("[0-9a-f]" * _DIGEST_LENGTH)):
                if path != constants_path:
                    path.unlink()
            self._constants_digest = digest

    def write_retained_sample(self, progress: Progress) -> None:
        """Save `progress.retained_sample` without the model, until the next `write`."""
        assert progress.retained_sample
        fields = {"number": progress.last_round_number, "sample": asdict(progress.retained_sample)}
        write_atomically(self._path.with_name(_PENDING_SUM_FILE_NAME), format_json_line(fields).encode())


def restore_retained_sample(checkpoint_path: Path, progress: Progress) -> None:
    """Add the sample from a later `write_retained_sample` to the checkpoint's `progress`, or raise `StorageError`."""
    path = checkpoint_path.with_name(_PENDING_SUM_FILE_NAME)
    if not path.exists():
        return
    try:
        pending_sum = _PENDING_SUM_ADAPTER.validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise StorageError(f"{path} cannot be read: {str(error)!r:.200}. Restore it, or delete it") from None
    if pending_sum["number"] > progress.last_round_number:  # otherwise a crash only prevented its deletion
        progress.retained_sample = CohortSample(**pending_sum["sample"])


def read_setup(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `describe_setup` with which the run began."""
    return {key: value for key, value in checkpoint.metadata["setup"].items() if key != _V1_ROSTER_KEY}


def read_progress(checkpoint: Checkpoint, roster: Roster) -> Progress:
    """Return the progress that `CheckpointWriter` stored, for a run that continues under `roster`."""
    metadata = checkpoint.metadata
    stored = metadata["progress"]
    progress = Progress(
        run_id=stored["run_id"],
        completed_rounds=stored["rounds"],
        last_round_number=stored["last_number"],
        last_record=unpack_round_record(metadata["record"]),
        charged_round_counts=Counter(stored["asked"]),
        unverified_sites=stored.get("unverified_sites", []),
        exhausted_sites=set(metadata["exhausted"]),
        calibration=metadata["noise"] and tuple(metadata["noise"]),
        mean_example_count=stored["mean_examples"],
        arrays=checkpoint.arrays,
        statistic_names=metadata.get("statistics", []),
        best_round=stored.get("best_round", 0),
        best_value=stored.get("best_value"),
        best_model=checkpoint.best_model,
        min_colluders=stored.get("min_colluders"),
        min_honest=stored.get("min_honest"),
        retained_sample=CohortSample(**sample) if (sample := stored.get("retained_sample")) else None,
    )
    if not roster.digest.hex().startswith(metadata["setup"].get(_V1_ROSTER_KEY, "")):
        # Version 1 does not store the size of its roster, so assume the smallest that is possible.
        colluders = metadata["setup"]["security.secure_aggregation.colluders"]
        default_colluders = get_default_colluders(len(progress.last_record.cohort))
        progress.min_colluders = default_colluders if colluders is None else colluders
        progress.min_honest = MIN_HONEST
    return progress


def restore_model(checkpoint: Checkpoint, path: Path, module: nn.Module, progress: Progress) -> None:
    """Load the weights of the `checkpoint` at `path` into `module`, and migrate the arrays of version 1 in `progress`.

    Raises:
        StorageError: The file with the constants is missing or damaged.
    """
    if checkpoint.version == 1:
        module.load_state_dict(checkpoint.model)
        progress.arrays = _sort_flat_arrays(progress.arrays, module)
        return
    model = SharedModel(module)
    model.set_statistic_names(progress.statistic_names)
    if digest := checkpoint.metadata.get("constants"):
        constants_path = _get_constants_path(path, digest)
        try:
            model.load_constants(constants_path.read_bytes())
        except (OSError, InputError) as error:
            raise StorageError(f"{path} needs {constants_path.name}, which cannot be read: {error!s:.200}") from None
        if model.compute_constants_digest().hex() != digest:
            raise StorageError(f"{constants_path} is damaged: its checksum is wrong")
    if missing_names := model.state.variables.keys() - checkpoint.model.keys():
        raise StorageError(f"{path} is damaged: it has no tensor {min(missing_names)!r}")
    model.assign_variables(checkpoint.model)


def _get_constants_path(checkpoint_path: Path, digest: str) -> Path:
    return checkpoint_path.with_name(_CONSTANTS_FILE_TEMPLATE.format(digest[:_DIGEST_LENGTH]))


def _sort_flat_arrays(arrays: dict[str, Array], module: nn.Module) -> dict[str, Array]:
    """Reorder each array with one value per trainable value, from the order of declaration to that of the names."""
    indices_by_id = {}
    value_count = 0
    for parameter in module.parameters():
        if parameter.requires_grad:
            indices_by_id[id(parameter)] = np.arange(value_count, value_count + parameter.numel())
            value_count += parameter.numel()
    order = np.concatenate([indices_by_id[id(tensor)] for tensor in ModelState.from_module(module).trainable.values()])
    return {name: array[..., order] if array.shape[-1:] == (value_count,) else array for name, array in arrays.items()}
