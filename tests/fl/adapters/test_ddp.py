"""Three real gloo ranks on loopback. `run_on_all_ranks` calls a function on each, and returns the three results."""

import contextlib
import copy
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from secagg import Identity, InputError, MemoryStore, PolicyViolation, ProtocolViolation, Roster, ThreatModel
from secagg.fl.adapters import gloo, torch_internals
from secagg.fl.adapters.ddp import RankLost, SecureDDP, StepAborted, _GradientAverager
from secagg.fl.adapters.gloo_channel import _HEADER, _TAG, GlooChannel
from secagg.fl.keyfiles import save_identity, save_roster
from secagg.protocol.journal import Journal
from secagg.protocol.messages import Phase
from tests.support.docs import run_page

IDENTITIES = [Identity(name, bytes([seed]) * 32) for seed, name in enumerate(["oslo", "lima", "pune"])]
ROSTER = Roster.of(IDENTITIES)
TIMEOUT = timedelta(seconds=60)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def join_group(path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(path, 3), rank=rank, world_size=3, timeout=TIMEOUT)


@pytest.fixture(scope="module")
def run_on_all_ranks(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    path = str(tmp_path_factory.mktemp("gloo") / "store")
    context.set_forkserver_preload(["secagg.fl.adapters.ddp", "tests.support.preload"])  # later tests share the server
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, join_group, (path, rank))) for rank in range(3)]

        def call_function(function, *arguments):
            futures = [pool.submit(function, *arguments) for pool in pools]
            return [future.result() for future in futures]

        yield call_function


def create_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Tanh(), nn.Linear(300, 2))


def create_secure_model(module, store=None, **options):
    return SecureDDP(module, IDENTITIES[dist.get_rank()], ROSTER, store or MemoryStore(), **options)


def run_backward(model, step=0, scale=1.0, **arguments):
    generator = torch.Generator().manual_seed(3 * step + dist.get_rank())
    batch = torch.randn(16, 6, generator=generator).to(next(model.parameters()))
    (scale * (model(batch, **arguments) - batch[:, :2]).square().mean()).backward()


def flatten_gradients(model):
    return torch.cat([parameter.grad.reshape(-1) for parameter in model.parameters()]).double()


def flatten_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double()


def capture_error(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return error


def train_secure_and_plain_ddp(device, dtype, options):
    secure_model = create_secure_model(create_model().to(device, dtype), **options)
    reference_model = DistributedDataParallel(create_model().to(device, dtype), **options)
    plain_model = DistributedDataParallel(create_model().to(device, dtype), **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (secure_model, plain_model)]
    max_gradient_error = 0.0
    for step in range(20):
        # Each step's gradients are compared on equal weights.
        reference_model.load_state_dict(secure_model.state_dict())
        for model in secure_model, reference_model, plain_model:
            model.zero_grad()
            run_backward(model, step)
        max_gradient_error = max(
            max_gradient_error,
            float((flatten_gradients(secure_model) - flatten_gradients(reference_model)).abs().max()),
        )
        for optimizer in optimizers:
            optimizer.step()
    weight_drift = float((flatten_weights(secure_model) - flatten_weights(plain_model)).abs().max())
    return max_gradient_error, weight_drift, secure_model.error_bound, flatten_weights(secure_model).tolist()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float64, {"bucket_cap_mb": 0.002}), (torch.float32, {"gradient_as_bucket_view": True})],
)
@pytest.mark.parametrize("device", DEVICES)
def test_training_matches_plain_ddp(run_on_all_ranks, device, dtype, options):
    results = run_on_all_ranks(train_secure_and_plain_ddp, device, dtype, options)
    rounding_error = torch.finfo(dtype).eps  # plain DDP's own, on values under 1
    for max_gradient_error, weight_drift, bound, final_weights in results:
        assert 0 < max_gradient_error <= bound + rounding_error
        assert weight_drift <= bound + 2 * rounding_error
        assert bound <= 8 * 2**-22
        assert final_weights == results[0][3] != flatten_weights(create_model()).tolist()


def record_sent_messages():
    group = dist.new_group(timeout=TIMEOUT)
    module = create_model()
    module[1].running_var.fill_(dist.get_rank() + 5)
    module.eval()
    sent_messages = []
    send = GlooChannel.send

    def record_and_send(channel, message):
        sent_messages.append(bytes(message))
        send(channel, message)

    def count_operations():
        return torch.tensor([group._get_sequence_number_for_group(), dist.group.WORLD._get_sequence_number_for_group()])

    initial_counts = count_operations()
    with patch.object(GlooChannel, "send", record_and_send):
        model = create_secure_model(module, process_group=group, find_unused_parameters=True)
        for _ in range(3):
            model.zero_grad()
            run_backward(model)
    operation_counts = (count_operations() - initial_counts).tolist()
    local_model = copy.deepcopy(module)
    local_model.zero_grad()
    run_backward(local_model)
    row = local_model[3].weight.grad[0, :8]
    markers = {"own": row, "fixed": (row.double() * 2**26).round().int(), "mean": module[3].weight.grad[0, :8]}
    found_markers = {name for name, values in markers.items() if values.numpy().tobytes() in b"".join(sent_messages)}
    return found_markers, operation_counts, len(sent_messages), module[1].running_var.unique().tolist()


def test_rank_sends_only_round_messages_and_mean(run_on_all_ranks):
    results = run_on_all_ranks(record_sent_messages)
    assert [found_markers for found_markers, *_ in results] == [{"mean"}, set(), set()]
    assert [variances for *_, variances in results] == [[5], [6], [7]]
    for rank, (_, operation_counts, sent_count, _) in enumerate(results):
        # A step has an upload, and a request and a mean from rank 0. The first also has a handshake and the keys.
        assert sent_count == (2 * (3 * 2 + 1) if rank == 0 else 3 + 2)
        assert operation_counts == [12 * (2 if rank == 0 else 1), 0]  # one transfer for each, and no collective


class MultiHeadModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))
        self.heads[0].bias.requires_grad = False

    def forward(self, batch, head_index):
        return self.heads[head_index](batch)


def accumulate_with_unused_parameters():
    models = (
        create_secure_model(MultiHeadModel(), find_unused_parameters=True),
        DistributedDataParallel(MultiHeadModel(), find_unused_parameters=True),
    )
    for model in models:
        with model.no_sync():
            run_backward(model, 0, head_index=dist.get_rank() % 2)
        run_backward(model, 1, head_index=dist.get_rank() % 2)
    actual, expected = ([parameter.grad for parameter in model.parameters()] for model in models)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    return [gradient is None for gradient in actual]


def test_unused_frozen_and_accumulated_gradients_match_plain_ddp(run_on_all_ranks):
    assert run_on_all_ranks(accumulate_with_unused_parameters) == [[False, True, False, False, True, True]] * 3


def run_step_with_local_head():
    models = []
    for wrap in create_secure_model, DistributedDataParallel:
        module = create_model()
        module[3].weight.data += dist.get_rank()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["3.weight"])
        models.append(wrap(module))
        run_backward(models[-1], scale=0.01)
    torch.testing.assert_close(*map(flatten_gradients, models), atol=1e-6, rtol=0)
    return float(models[0].module[3].weight.grad.sum())


def test_ignored_parameters_stay_local(run_on_all_ranks):
    assert len(set(run_on_all_ranks(run_step_with_local_head))) == 3


def compare_memory_formats(dtype):
    def create_convolution(memory_format):
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, (3, 1)), nn.Flatten()
        return nn.Sequential(*layers).to(dtype, memory_format=memory_format)

    secure_model = create_secure_model(
        create_convolution(torch.channels_last if dist.get_rank() else torch.contiguous_format)
    )
    plain_model = DistributedDataParallel(create_convolution(torch.contiguous_format))
    run_backward(secure_model)
    run_backward(plain_model)
    return float((flatten_gradients(secure_model) - flatten_gradients(plain_model)).abs().max())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ranks_may_differ_in_memory_format(run_on_all_ranks, dtype):
    assert max(run_on_all_ranks(compare_memory_formats, dtype)) <= 2 * torch.finfo(dtype).eps


def run_step_with_invalid_gradient(device, failing_ranks, scale):
    model = create_secure_model(create_model().to(device))
    run_backward(model)
    error = capture_error(run_backward, model, 1, scale if dist.get_rank() in failing_ranks else 1.0)
    are_gradients_cleared = all(parameter.grad is None for parameter in model.parameters())
    run_backward(model, 2)
    return error, are_gradients_cleared, flatten_gradients(model).tolist()


@pytest.mark.parametrize(("scale", "expected_text"), [(float("nan"), "NaN"), (1e6, "exceeds the bound")])
@pytest.mark.parametrize("failing_ranks", [[0], [1], [2], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("device", DEVICES)
def test_invalid_gradient_aborts_one_step_on_all_ranks(run_on_all_ranks, device, failing_ranks, scale, expected_text):
    results = run_on_all_ranks(run_step_with_invalid_gradient, device, failing_ranks, scale)
    for rank, (error, are_gradients_cleared, next_gradients) in enumerate(results):
        if rank in failing_ranks:
            assert isinstance(error, InputError) and "'0.weight'" in str(error) and expected_text in str(error)
        else:
            assert isinstance(error, StepAborted) and error.rank == failing_ranks[0]
        assert are_gradients_cleared
        assert next_gradients == results[0][2]


def run_step_with_mismatch(mismatch):
    is_mismatched_rank = dist.get_rank() == 2
    if mismatch == "identity" and is_mismatched_rank:
        model = SecureDDP(create_model(), IDENTITIES[1], ROSTER, MemoryStore())
    elif mismatch == "key" and is_mismatched_rank:
        unlisted_identity = Identity("pune", bytes([9]) * 32)
        model = SecureDDP(
            create_model(), unlisted_identity, Roster.of([*IDENTITIES[:2], unlisted_identity]), MemoryStore()
        )
    elif mismatch == "weights" and is_mismatched_rank:
        model = create_secure_model(create_model(seed=1))
    elif mismatch == "bound" and is_mismatched_rank:
        model = create_secure_model(create_model(), bound=4)
    else:
        model = create_secure_model(create_model())
    return capture_error(run_backward, model)


@pytest.mark.parametrize(
    ("mismatch", "rank", "error_type", "expected_text"),
    [
        ("weights", 2, ProtocolViolation, "same parameters"),
        ("bound", 2, PolicyViolation, "bound"),
        ("key", 2, PolicyViolation, "roster"),
        ("identity", 0, InputError, "no rank has the identity 'pune'"),
    ],
)
def test_mismatch_between_ranks_is_reported(run_on_all_ranks, mismatch, rank, error_type, expected_text):
    errors = run_on_all_ranks(run_step_with_mismatch, mismatch)
    error = errors.pop(rank)
    assert isinstance(error, error_type) and expected_text in str(error)
    assert [(type(other), other.rank) for other in errors] == [(StepAborted, rank)] * 2


def run_step_after_inconsistent_mean():
    model = create_secure_model(create_model())
    send = GlooChannel.send

    def send_zero_mean_to_rank_2(channel, message):
        is_mean = isinstance(message, memoryview)
        send(channel, bytes(len(message)) if is_mean and channel._peer_rank == 2 else message)

    with patch.object(GlooChannel, "send", send_zero_mean_to_rank_2):
        run_backward(model)
    return capture_error(run_backward, model, 1)


def test_rank_with_different_mean_stops_uploading(run_on_all_ranks):
    assert [type(error) for error in run_on_all_ranks(run_step_after_inconsistent_mean)] == [
        StepAborted,
        StepAborted,
        ProtocolViolation,
    ]


def run_step_with_weakened_threat_model():
    with patch.object(gloo, "ThreatModel", lambda *_, **__: ThreatModel(0, 1)):
        model = create_secure_model(create_model()) if dist.get_rank() == 0 else None
    return capture_error(run_backward, model or create_secure_model(create_model()))


def test_rank_0_cannot_weaken_threat_model(run_on_all_ranks):
    assert [type(error) for error in run_on_all_ranks(run_step_with_weakened_threat_model)[1:]] == [PolicyViolation] * 2


def run_steps_with_existing_journal():
    store = MemoryStore()
    gloo._last_round_numbers.clear()
    journal = Journal(store, ROSTER, IDENTITIES[dist.get_rank()].name)
    if dist.get_rank() == 1:
        journal.record(1_800_000_000_000, Phase.ADVERTISE)  # from a server that counted by the clock
    first_model = create_secure_model(create_model(), store)
    second_model = create_secure_model(create_model(), store)
    for model in first_model, second_model, first_model:
        run_backward(model)
    return journal.get_last_round()


def test_round_numbers_continue_from_maximum_in_any_store(run_on_all_ranks):
    assert run_on_all_ranks(run_steps_with_existing_journal) == [1_800_000_000_003] * 3


def alternate_models_with_one_store_at_other_ranks():
    shared_store = None if dist.get_rank() == 0 else MemoryStore()
    models = [create_secure_model(create_model(), shared_store) for _ in range(2)]
    return [capture_error(run_backward, model) for model in models * 2]


def test_ranks_may_differ_in_sharing_a_store_between_models(run_on_all_ranks):
    assert run_on_all_ranks(alternate_models_with_one_store_at_other_ranks) == [[None] * 4] * 3


def train_large_model():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 10_000), nn.Linear(10_000, 2))  # its messages do not fit beside a header
    models = create_secure_model(module), DistributedDataParallel(copy.deepcopy(module))
    for model in models * 2:
        run_backward(model)
    torch.testing.assert_close(*map(flatten_gradients, models), atol=1e-6, rtol=0)
    return flatten_gradients(models[0]).abs().sum().item()


def test_large_gradients_match_plain_ddp(run_on_all_ranks):
    first, *others = run_on_all_ranks(train_large_model)
    assert others == [first] * 2 and first > 0


def run_steps_with_lost_rank(failure_mode):
    group = dist.new_group(timeout=TIMEOUT)
    if dist.get_rank() != 1:
        model = create_secure_model(create_model(), process_group=group)
        return [capture_error(run_backward, model) for _ in range(2)]
    if failure_mode == "oversize":
        group.send([torch.tensor(list(_HEADER.pack(1 << 60, 0)), dtype=torch.uint8)], 0, _TAG).wait()
    else:
        dist.destroy_process_group(group)
    return []


@pytest.mark.parametrize("failure_mode", ["oversize", "destroyed"])
def test_lost_rank_fails_every_later_step(run_on_all_ranks, failure_mode):
    errors = [error for errors in run_on_all_ranks(run_steps_with_lost_rank, failure_mode) for error in errors]
    assert [(type(error), error.rank) for error in errors] == [(RankLost, 1)] * 4


def create_group_after_model_on_rank_0():
    if dist.get_rank() == 0:
        with patch("secagg.fl.adapters.ddp.GlooAggregator"):  # as when the model's group leaves the other ranks out
            create_secure_model(create_model())
    rank_count = torch.ones(1)
    dist.all_reduce(rank_count, group=dist.new_group(timeout=TIMEOUT))
    return rank_count.item()


def test_model_on_subset_of_ranks_does_not_block_new_group(run_on_all_ranks):
    assert run_on_all_ranks(create_group_after_model_on_rank_0) == [3] * 3


def capture_configuration_errors():
    model = create_secure_model(create_model())
    two_name_roster = Roster.of(IDENTITIES[:2])
    errors = {
        "SyncBatchNorm": capture_error(create_secure_model, nn.SyncBatchNorm.convert_sync_batchnorm(create_model())),
        "sparse": capture_error(create_secure_model, nn.Embedding(3, 3, sparse=True)),
        "does not take broadcast_buffers": capture_error(create_secure_model, create_model(), broadcast_buffers=True),
        "join": capture_error(model.join),
        "colluders": capture_error(create_secure_model, create_model(), colluders=0),
        "4 ranks are needed": capture_error(create_secure_model, create_model(), colluders=2),
        "roster has 2": capture_error(SecureDDP, create_model(), IDENTITIES[0], two_name_roster, MemoryStore()),
        "not on the roster": capture_error(SecureDDP, create_model(), Identity.generate("rome"), ROSTER, MemoryStore()),
    }
    return errors, capture_error(pickle.dumps, model)


def test_unsafe_configurations_are_rejected(run_on_all_ranks):
    for errors, pickling_error in run_on_all_ranks(capture_configuration_errors):
        for expected_text, error in errors.items():
            assert isinstance(error, InputError) and expected_text in str(error)
        assert "Pickling" in str(pickling_error)  # a copy would come back as a plain DDP


def test_secure_ddp_requires_process_group():
    with pytest.raises(InputError, match="init_process_group"):
        SecureDDP(create_model(), IDENTITIES[0], ROSTER, MemoryStore())


def test_untested_torch_release_warns(monkeypatch):
    assert torch.__version__.startswith(f"{torch_internals.TESTED_RELEASE}.")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch, "__version__", "3.0.0+cpu")
    with pytest.warns(RuntimeWarning, match=r"torch .* 3\.0\.0\+cpu is installed"):
        assert torch_internals.create_single_rank_group().size() == 1


def run_docs_page(output_directory):
    rank_directory = output_directory / str(dist.get_rank())
    rank_directory.mkdir()
    save_identity(rank_directory / "site.key", IDENTITIES[dist.get_rank()])
    save_roster(rank_directory / "roster.yaml", ROSTER)
    batches = torch.randn(5, 32, 20, generator=torch.Generator().manual_seed(dist.get_rank()))
    with contextlib.chdir(rank_directory):
        model = run_page("docs/ddp.md", loader=[(batch, (batch[:, 0] > 0).long()) for batch in batches])["model"]
    return flatten_weights(model).tolist(), float(flatten_gradients(model).abs().max())


def test_docs_page_trains(run_on_all_ranks, tmp_path):
    first, *others = run_on_all_ranks(run_docs_page, tmp_path)
    assert others == [first] * 2 and first[1] > 0


def average_with_malicious_rank(abort_count):
    torch.manual_seed(0)
    module = nn.Linear(4, 2)
    averager = _GradientAverager(module, 8.0)
    malicious_aggregator = Mock()
    malicious_aggregator.compute_mean.side_effect = [StepAborted(0)] * abort_count + [torch.zeros(12).numpy()]
    for _ in range(abort_count + 1):
        module(torch.ones(4)).sum().backward()
        with contextlib.suppress(StepAborted):
            averager.average_gradients(malicious_aggregator)
    return module, averager._context


def test_local_gradient_is_cleared_when_reported_unused():
    assert average_with_malicious_rank(0)[0].weight.grad is None


def test_context_depends_on_abort_count():
    assert average_with_malicious_rank(1)[1] == average_with_malicious_rank(1)[1] != average_with_malicious_rank(0)[1]
