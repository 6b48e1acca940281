"""Fuzz targets for training: a coordinator's requests, contexts and weights, a site's replies, and a saved run."""

import asyncio
import gzip
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Client, Encoding, FixedPoint, InputError, Layout, MemoryStore, SecAggError, Server, Update, dp
from secagg.dp.mechanisms.statistic import SCALE, BoundedSums, Statistic, compute_clip
from secagg.encoding.tensors import Array
from secagg.fl import Config, Normalize, Site, SitePolicy, Task
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.client.participation import Participation
from secagg.fl.config.sections import LocalTraining
from secagg.fl.evaluation import compute_evaluation, compute_sums, create_sums_encoding
from secagg.fl.metrics import AUROC
from secagg.fl.normalization import apply_normalization_sums
from secagg.fl.private_evaluation import EVALUATION_TERM_COUNT, estimate_metrics
from secagg.fl.rounds.plaintext import PlaintextClient, create_plaintext_server
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.queries import UploadCountQuery, create_poll, create_poll_reply
from secagg.fl.rounds.requests import (
    ModelRequest,
    PlaintextRequest,
    RunSchedule,
    UploadCountRequest,
    pack_final_message,
)
from secagg.fl.rounds.train import CohortSample, CompressionParams, Context, RoundConfig
from secagg.fl.server import normalization
from secagg.fl.server.checkpoint import _PENDING_SUM_FILE_NAME, CheckpointWriter, restore_retained_sample
from secagg.fl.server.durability import RESUME_ENTRY_KINDS, open_durable_coordinator
from secagg.fl.server.model_sync import ModelQuery
from secagg.fl.shared_model import SharedModel
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.fl.storage.output import CHECKPOINT_FILE_NAME
from secagg.fl.tasks import _read_fashion_mnist
from secagg.protocol.messages import Phase
from secagg.transport import PhaseEnded
from specs.fuzz import Target, create_file_target, create_store_target, create_temp_directory, load_json
from specs.fuzz.files import strip_hashes, write_rehashed_log
from specs.fuzz.rounds import CLIENT_NAME, ONE_MESSAGE_SCENARIO, SCENARIO, create_sum_target

_LOG_FILE_NAME = "audit.jsonl"
_CONFIG = Config.model_validate(
    {
        "aggregation": {"num_rounds": 2, "server_momentum": 0.5, "minimize": "loss", "min_available_clients": 4},
        "local_training": {"epochs": 1},
    }
)
_POLICY = SitePolicy(privacy="none", max_epochs=2, allow_reweighting=True, allow_compression=True)
_BUDGET_POLICY = SitePolicy.model_validate({"privacy": {"unit": "record", "epsilon": 9, "max_records": 4}})
_SCHEDULE = RunSchedule("record", 2.0, 0.5, 2, 1e-6)
_SAFETENSORS_LENGTH_BYTES = 8
_NORMALIZATION_TERM_COUNT = 5  # for two features


def _create_task() -> Task:
    """The model has trainable parameters, running statistics and a constant."""
    model = nn.Sequential(Normalize([0, 0], [1, 1]), nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
    model.get_parameter("3.bias").requires_grad_(False)
    data = TensorDataset(torch.eye(2), torch.arange(2))
    return Task(model, data, data)


def _create_site(policy: SitePolicy = _POLICY, name: str = CLIENT_NAME) -> Site:
    site = Site(SCENARIO.identities[name], SCENARIO.roster, MemoryStore(), _create_task(), policy)
    site.model.load_constants(site.model.serialize_constants())
    return site


@cache
def _get_site_with_budget() -> Site:
    return _create_site(_BUDGET_POLICY)


def _start_round(site: Site, encoding: Encoding) -> Client:
    server = Server(SCENARIO.roster, encoding, 1, threat=ONE_MESSAGE_SCENARIO.threat)
    client = Client(site.identity, site.roster, MemoryStore(), site.round_policy)
    client.prepare(server.request(CLIENT_NAME))
    return client


def _create_context_target(site: Site, encoding: Encoding, seed_fields: list[dict[str, Any]]) -> Target:
    """The input is the round's settings. Without a budget, the site then trains, evaluates or normalizes."""
    client = _start_round(site, encoding)
    model = site.model.serialize()
    round_config = Context.create(RoundConfig(round=1, training=LocalTraining(epochs=1)), site.model).round_config
    seeds = [round_config.model_copy(update=fields).model_dump_json().encode() for fields in seed_fields]
    return Target(lambda data: site.compute_update(client, len(data).to_bytes(4) + data + model), seeds)


def create_context_target() -> Target:
    compression = CompressionParams(keep=0.5, dropout=0.25, feedback=True)
    seed_fields: list[dict[str, Any]] = [
        {"factors": {CLIENT_NAME: 0.5}, "proximal_mu": 0.1, "per_step": True, "run_id": "run"},
        {"compression": compression},
        {"evaluate": True},
        {"normalize": True},
    ]
    return _create_context_target(_create_site(), FixedPoint(Layout.of(np.zeros(1)), 1e6), seed_fields)


def create_private_step_target() -> Target:
    site = _get_site_with_budget()
    layout = Layout.of({"update": np.zeros(site.model.state.trainable_count, np.float32)})
    encoding = dp.RecordLevel(layout, 1.0, 9.0, 0.5, 2, 2, "run", 1e-6)
    return _create_context_target(site, encoding, [{"run_id": "run", "study": "trial", "upload_seconds": 1e6}])


def create_private_statistic_target() -> Target:
    encoding = Statistic(
        Layout.of({"update": np.zeros(_NORMALIZATION_TERM_COUNT)}), 3.0, 9.0, "", "", "statistic", 1e-6
    )
    return _create_context_target(_get_site_with_budget(), encoding, [{"normalize": True}])


def create_request_target() -> Target:
    site = _get_site_with_budget()
    requests = [
        UploadCountRequest("run", 1, _SCHEDULE),
        ModelRequest(site.model.statistic_names, site.model.constant_names, has_constants=False),
    ]

    def answer_request(data: bytes) -> object:
        try:
            return site.create_client(data).receive(data, None)
        finally:
            site.model.set_statistic_names(statistic_names)
            site.model.load_constants(constants)

    statistic_names, constants = site.model.statistic_names, site.model.serialize_constants()
    return Target(answer_request, [request.encode() for request in requests])


def _create_safetensors_target(read_tensors: Callable[[bytes], object], seed: bytes) -> Target:
    """The input is the JSON header. The values follow it unchanged, and the header's length is recomputed."""
    header_end = _SAFETENSORS_LENGTH_BYTES + int.from_bytes(seed[:_SAFETENSORS_LENGTH_BYTES], "little")
    return Target(
        lambda data: read_tensors(len(data).to_bytes(_SAFETENSORS_LENGTH_BYTES, "little") + data + seed[header_end:]),
        [seed[_SAFETENSORS_LENGTH_BYTES:header_end]],
    )


def create_variables_target() -> Target:
    model = SharedModel(_create_task().model)
    return _create_safetensors_target(model.load, model.serialize())


def create_constants_target() -> Target:
    model = SharedModel(_create_task().model)
    return _create_safetensors_target(model.load_constants, model.serialize_constants())


def create_weights_file_target() -> Target:
    module = _create_task().model
    seed = SharedModel(module).serialize()
    return create_file_target("weights.safetensors", lambda path: SharedModel(module).load_file(path), seed)


def create_fashion_mnist_target() -> Target:
    def write_files(labels_path: Path) -> None:
        labels_path.write_bytes(gzip.compress(bytes(8 + 2)))
        labels_path.with_name("t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16 + 2 * 28 * 28)))

    return create_file_target(
        "t10k-labels-idx1-ubyte.gz", lambda path: _read_fashion_mnist(path.parent, "t10k"), write_files
    )


def create_final_message_target() -> Target:
    model = SharedModel(_create_task().model)
    participation = Participation(MemoryStore(), CLIENT_NAME, has_budget=False)
    seed = pack_final_message("run", model.serialize())
    return Target(lambda data: model.load(participation.read_final_model(data)), [seed])


def create_upload_count_target() -> Target:
    def count_upload(store: MemoryStore) -> object:
        participation = Participation(store, CLIENT_NAME, has_budget=True)
        client = participation.create_reply(UploadCountRequest("run", 0, _SCHEDULE))
        participation.begin_round(RoundConfig(round=1, training=LocalTraining(), run_id="run"), is_noisy=True)
        participation.handle_event(PhaseEnded(client, Phase.UPLOAD, 0.0, 0, 0))
        return client.receive(b"", None)

    store = MemoryStore()
    count_upload(store)
    return create_store_target(count_upload, [store.values])


def _create_reply_target(create_server: Callable[[], Any], seeds: list[bytes]) -> Target:
    return Target(lambda data: create_server().receive(CLIENT_NAME, data), seeds)


def create_model_reply_target() -> Target:
    site = _create_site()
    request = ModelRequest(site.model.statistic_names, site.model.constant_names, has_constants=False)
    seed = site.create_client(request.encode()).receive(b"", None)
    return _create_reply_target(partial(ModelQuery, [CLIENT_NAME], request), [seed])


def create_plaintext_update_target() -> Target:
    inputs = [{"update": np.float32(values), "steps": np.array(1)} for values in ([1, 2, 3, 4, 5], [0, 0, 0, 0, 5])]
    seeds = [PlaintextClient(PlaintextRequest(is_noisy=False)).receive(b"", Update(values)) for values in inputs]
    return _create_reply_target(partial(create_plaintext_server, [CLIENT_NAME], Layout.of(inputs[0]), False), seeds)


def create_evaluation_sum_target() -> Target:
    task = replace(_create_task(), metrics={"auroc": AUROC(2, bin_count=4)})
    update = Update(compute_sums(task, task.test))
    return create_sum_target(create_sums_encoding(task), update, lambda total: compute_evaluation(task, total.sum))


def _create_statistic_sum_target(term_count: int, use_sums: Callable[[Array, float], object]) -> Target:
    """`use_sums` takes the noisy sums and the standard deviation of their noise."""
    encoding = Statistic(Layout.of(np.zeros(term_count)), compute_clip(term_count), 1.0, "", "", "statistic", 1e-6)
    deviation = encoding.get_noise_deviation(SCENARIO.plan, len(SCENARIO.cohort))
    update = Update(BoundedSums(np.full(term_count, 100 * SCALE), term_count))
    return create_sum_target(encoding, update, lambda total: use_sums(total.sum, deviation))


def _estimate_metrics(sums: Array, noise_deviation: float) -> None:
    metrics = estimate_metrics(sums, 5.0, noise_deviation)
    assert all(0 <= value <= 5 for value in metrics.values()), f"a metric is out of range: {metrics}"


def _fit_normalization(sums: Array, noise_deviation: float) -> None:
    layer = Normalize([0, 0], [1, 1])
    apply_normalization_sums(layer, sums, noise_deviation)
    assert layer(torch.eye(2)).isfinite().all(), "the fitted layer returns NaN or infinity"


def create_normalization_sum_target() -> Target:
    values = np.ones(_NORMALIZATION_TERM_COUNT)
    encoding = FixedPoint(Layout.of(values), normalization._MAX_SUM, precision=normalization._PRECISION)
    return create_sum_target(encoding, Update(values), lambda total: _fit_normalization(total.sum, 0.0))


def create_pending_sum_target() -> Target:
    def restore_sample(path: Path) -> None:
        restore_retained_sample(path.with_name(CHECKPOINT_FILE_NAME), Progress("run"))

    def write_sample(path: Path) -> None:
        progress = Progress("run", last_round_number=1, retained_sample=CohortSample(["a", "b"], {"a": 0.5}))
        CheckpointWriter(path.with_name(CHECKPOINT_FILE_NAME), {}).write_retained_sample(progress)

    return create_file_target(_PENDING_SUM_FILE_NAME, restore_sample, write_sample)


@cache
def _get_saved_run() -> Path:
    """Return the output directory of a run over loopback, with normalization, evaluation and a best model."""
    directory = create_temp_directory()

    async def train_model() -> None:
        with AuditLog(directory / _LOG_FILE_NAME, SCENARIO.roster) as log:
            coordinator = open_durable_coordinator(_CONFIG, SCENARIO.roster, _create_task(), log)
            sites = [_create_site(name=name) for name in SCENARIO.cohort]
            async with coordinator.create_hub("127.0.0.1", 0) as hub:
                await asyncio.gather(coordinator.run(hub), *(site.join(hub.url) for site in sites))

    asyncio.run(train_model())
    return directory


def _create_resume_target(write_input: Callable[[Path, bytes], object], seed: bytes) -> Target:
    """Resume from a copy of the saved run, in which `write_input` has replaced one file."""
    directory = create_temp_directory()
    task = _create_task()

    def resume_run(data: bytes) -> object:
        shutil.copytree(_get_saved_run(), directory, dirs_exist_ok=True)
        write_input(directory, data)
        with AuditLog(directory / _LOG_FILE_NAME, SCENARIO.roster, retained_kinds=RESUME_ENTRY_KINDS) as log:
            return open_durable_coordinator(_CONFIG, SCENARIO.roster, task, log)

    return Target(resume_run, [seed])


def create_checkpoint_target() -> Target:
    """The input is the checkpoint's metadata, which is written with a valid checksum."""
    checkpoint = Checkpoint.read(_get_saved_run() / CHECKPOINT_FILE_NAME)

    def write_checkpoint(directory: Path, data: bytes) -> None:
        try:
            replace(checkpoint, metadata=load_json(data)).write(directory / CHECKPOINT_FILE_NAME)
        except ValueError, RecursionError:
            raise InputError("the input cannot be stored as JSON") from None

    return _create_resume_target(write_checkpoint, json.dumps(checkpoint.metadata).encode())


def create_checkpoint_file_target() -> Target:
    seed = (_get_saved_run() / CHECKPOINT_FILE_NAME).read_bytes()
    return create_file_target(CHECKPOINT_FILE_NAME, Checkpoint.read, seed)


def create_coordinator_log_target() -> Target:
    def write_and_verify_log(directory: Path, data: bytes) -> None:
        write_rehashed_log(directory / _LOG_FILE_NAME, data)
        with suppress(SecAggError):
            VerifiedLog(directory / _LOG_FILE_NAME, [SCENARIO.roster]).as_json()

    return _create_resume_target(write_and_verify_log, strip_hashes(_get_saved_run() / _LOG_FILE_NAME))


TARGETS: dict[str, Callable[[], Target]] = {
    "request": create_request_target,
    "context": create_context_target,
    "private-step": create_private_step_target,
    "private-statistic": create_private_statistic_target,
    "variables": create_variables_target,
    "constants": create_constants_target,
    "weights-file": create_weights_file_target,
    "fashion-mnist": create_fashion_mnist_target,
    "final-message": create_final_message_target,
    "upload-count": create_upload_count_target,
    "model-reply": create_model_reply_target,
    "count-reply": partial(
        _create_reply_target, partial(UploadCountQuery, "run", {CLIENT_NAME: 0}, _SCHEDULE), [bytes(16)]
    ),
    "poll-reply": partial(
        _create_reply_target, partial(create_poll, [CLIENT_NAME], 1), [create_poll_reply(1).receive(b"", None)]
    ),
    "plaintext-update": create_plaintext_update_target,
    "evaluation-sum": create_evaluation_sum_target,
    "noisy-evaluation-sum": partial(_create_statistic_sum_target, EVALUATION_TERM_COUNT, _estimate_metrics),
    "normalization-sum": create_normalization_sum_target,
    "noisy-normalization-sum": partial(_create_statistic_sum_target, _NORMALIZATION_TERM_COUNT, _fit_normalization),
    "pending-sum": create_pending_sum_target,
    "checkpoint": create_checkpoint_target,
    "checkpoint-file": create_checkpoint_file_target,
    "coordinator-log": create_coordinator_log_target,
}
