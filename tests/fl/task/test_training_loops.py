"""Training code as users write it gives the plain result, or an error that names the cause."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

from secagg.errors import InputError
from secagg.fl import Task, simulate
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.data import get_record_count
from secagg.fl.evaluation import evaluate_task
from secagg.fl.model_copy import copy_model, reject_gradients
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.shared_model import SharedModel
from secagg.fl.step import compute_loss
from tests.support.plain_fedavg import assert_same_state, make_config, make_datasets, train_plain_fedavg

DATASETS = make_datasets(4)


def train_locally(task, data=DATASETS[0], proximal_mu=0.0, **settings):
    round_config = RoundConfig(round=1, training=LocalTraining(batch_size=100, **settings), proximal_mu=proximal_mu)
    return train_epochs(task, data, round_config, lambda step_count: False)


def run_sgd(parameters, training_round, learning_rate=None):
    optimizer = torch.optim.SGD(parameters, training_round.learning_rate if learning_rate is None else learning_rate)
    for batch in training_round.batches:
        optimizer.zero_grad()
        training_round.compute_loss(batch).backward()
        optimizer.step()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_gradual_unfreezing_with_compression_matches_plain_fedavg(is_frozen):
    def fit_model(model, training_round):
        model[0].requires_grad_(training_round.number >= 2)
        run_sgd(model.parameters(), training_round)

    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3))
    expected = train_plain_fedavg(model, DATASETS, round_count=1).requires_grad_()
    expected = train_plain_fedavg(expected, DATASETS, round_count=1)
    model[0].requires_grad_(not is_frozen)
    simulate(make_config("compression.keep=0.5"), Task(model, DATASETS, fit=fit_model))
    assert_same_state(model, expected)


def test_fit_that_ends_in_eval_mode_does_not_affect_the_next_round():
    def fit_model(model, training_round):
        run_sgd(model.parameters(), training_round)
        model.eval()

    task = Task(nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3)), fit=fit_model)
    step_count = train_locally(task)[0] + train_locally(task)[0]
    assert task.model[0].num_batches_tracked == step_count


def test_peft_model_in_eval_mode_trains_with_dropout_and_fixed_statistics():
    frozen = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(frozen, nn.Linear(4, 3)).eval()
    model.peft_config = {}
    for _ in range(2):
        train_locally(Task(model))
        assert [layer.training for layer in frozen] == [False, True]


def test_fit_that_steps_another_model_is_rejected():
    other = nn.Linear(4, 3)
    with pytest.raises(InputError, match="changed no parameter"):
        train_locally(Task(nn.Linear(4, 3), fit=lambda _, training_round: run_sgd(other.parameters(), training_round)))


def test_fit_may_warm_up_from_a_learning_rate_of_zero():
    task = Task(nn.Linear(4, 3), fit=lambda model, training_round: run_sgd(model.parameters(), training_round, 0.0))
    assert train_locally(task)[0] == 3


def test_two_optimizers_are_rejected():
    def create_optimizers(model, _):
        return torch.optim.SGD([model.weight], 0.1), torch.optim.SGD([model.bias], 0.1)

    with pytest.raises(InputError, match="for several optimizers, use `fit`"):
        train_locally(Task(nn.Linear(4, 3), optimizer=create_optimizers))


@pytest.mark.parametrize("target_shape", [(5,), (5, 1)])
def test_default_loss_rejects_one_output(target_shape):
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(len(target_shape) - 1))
    with pytest.raises(InputError, match="give the task a `loss`"):
        train_locally(Task(model), TensorDataset(torch.randn(5, 4), torch.rand(target_shape)))


@pytest.mark.parametrize("settings", [{"proximal_mu": 0.5}, {"optimizer": "Adam"}, {"weight_decay": 0.1}])
def test_sparse_embedding_trains_like_a_dense_one(settings):
    data = TensorDataset(torch.tensor([1, 4, 4]), torch.tensor([0, 1, 2]))
    sparse = nn.Embedding(6, 3, sparse=True)
    dense = nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    for model in (sparse, dense):
        train_locally(Task(model), data, **settings)
    assert_same_state(sparse, dense)


def test_wrapped_model_receives_its_labels():
    class OwnLoss(nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": 2 * cross_entropy(super().forward(inputs), labels)}

    class CompiledModule(nn.Module):
        """Has the signature and attribute of the wrapper from `torch.compile`, whose import takes seconds."""

        def __init__(self, module):
            super().__init__()
            self._orig_mod = module
            self.forward = module.__call__

    model = OwnLoss(4, 3)
    batch = dict(zip(("inputs", "labels"), DATASETS[0].tensors, strict=True))
    assert compute_loss(Task(CompiledModule(model)), batch) == model(**batch)["loss"]


def test_parameters_that_share_memory_are_rejected():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.t())
    with pytest.raises(InputError, match=r"'0\.weight' and '1\.weight' share memory"):
        SharedModel(model)


def test_change_to_one_row_of_a_frozen_embedding_is_detected():
    model = SharedModel(nn.Embedding(1000, 4).requires_grad_(False))
    model.compute_tensor_digests()
    model.module.weight.mul_(1)
    assert not model.find_changed_constants(model.state)
    model.module.weight[1] += 1
    assert model.find_changed_constants(model.state) == ["weight"]


def test_buffer_that_training_adds_is_rejected():
    model = SharedModel(nn.Linear(4, 3))
    model.module.register_buffer("cache", torch.ones(1))
    with pytest.raises(InputError, match="training added the tensor 'cache'"):
        model.find_changed_constants(model.state)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_copy_supports_weight_norm_and_reports_other_failures():
    model = nn.utils.weight_norm(nn.Linear(4, 3))
    initial_state = copy.deepcopy(model.state_dict())
    model_copy = copy_model(model)
    with reject_gradients(model):
        train_locally(Task(model_copy))
    assert model.weight_v.equal(initial_state["weight_v"]) and not model_copy.weight_v.equal(model.weight_v)
    model.lock = threading.Lock()
    with pytest.raises(InputError, match=r"must support copy\.deepcopy"):
        copy_model(model)


def test_weight_omits_records_that_the_sampler_never_draws():
    for sampler in (WeightedRandomSampler([1, 0, 2, 3, 0], 8), RandomSampler(range(3))):
        assert get_record_count(DataLoader(DATASETS[0], 2, sampler=sampler)) == 3


def collate_detection_rows(rows):
    return tuple(zip(*rows, strict=True))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("has_workers", [False, True])
def test_detection_batches_count_images_not_boxes(has_workers):
    rows = [(torch.ones(4), {"boxes": torch.ones(7, 4)}) for _ in range(3)]
    if has_workers:
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = DataLoader(
            [(image, target["boxes"]) for image, target in rows], 2, collate_fn=collate_detection_rows, **options
        )
    else:
        loader = DataLoader([collate_detection_rows(rows)], None)
    task = Task(nn.Linear(4, 1), batch_loss=lambda model, batch: model(batch[0][0]))
    assert evaluate_task(task, loader).example_count == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": nn.Linear}, "`model` must be a torch.nn.Module instance"),
        ({"model": nn.Linear(4, 3).requires_grad_(False)}, "no parameter that requires a gradient"),
        ({"loss": nn.CrossEntropyLoss}, "a function or a loss instance"),
        ({"loss": nn.Bilinear(3, 3, 1)}, "trainable parameters that would never be averaged"),
        ({"loss": lambda logits, _: logits.detach().sum().requires_grad_()}, "gave no parameter a gradient"),
        ({"metrics": [nn.Identity()]}, "must map names to metrics"),
        ({"train": DATASETS[0].tensors}, "pass TensorDataset"),
    ],
)
def test_invalid_task_error_names_the_cause(fields, message):
    with pytest.raises(InputError, match=message):
        train_locally(Task(**{"model": nn.Linear(4, 3)} | fields))


def test_statistic_that_starts_at_infinity_is_named():
    def record_minimum(model, inputs):
        model.minimum = model.minimum.minimum(inputs[0].min())

    model = nn.Linear(4, 3)
    model.register_buffer("minimum", torch.tensor(torch.inf))
    model.register_forward_pre_hook(record_minimum)
    with pytest.raises(InputError, match="'minimum' starts at infinity"):
        simulate(make_config(), Task(model, DATASETS))
