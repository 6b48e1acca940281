"""Every form of data and batch trains to the result of FedAvg in plain torch."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from secagg.errors import InputError
from secagg.fl import Task, simulate
from secagg.fl.batches import list_tensors, move_batch
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.data import CPU, get_batch_count, get_record_count, is_split, iterate_batches, load_records
from secagg.fl.evaluation import evaluate_task
from secagg.fl.partition import class_counts, split, split_task
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.task import TaskError
from tests.support.plain_fedavg import LEARNING_RATE, assert_same_state, make_config, make_datasets, train_plain_fedavg

DATASETS = make_datasets(4)
ONE_STEP = RoundConfig(round=1, training=LocalTraining(epochs=1, batch_size=1000, learning_rate=LEARNING_RATE))
Pair = namedtuple("Pair", "first second")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class DoubledDataset(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs * 2, target


class DoublingLoader(DataLoader):
    def __iter__(self):
        return ((inputs * 2, targets) for inputs, targets in super().__iter__())


@dataclass
class Scan:
    values: torch.Tensor
    name: str = "scan"


def add_held_out_rows(data):
    """The sampler leaves out 30 records, which must count neither in training nor in the site's weight."""
    rows = [(torch.full((4,), 9.0), torch.tensor(0))] * 30 + list(data)
    return DataLoader(rows, 100, sampler=SubsetRandomSampler(range(30, len(rows))))


DATA_FORMS = {
    "subclass": lambda data: DoubledDataset(data.tensors[0] / 2, data.tensors[1]),
    "subset_of_subclass": lambda data: Subset(DoubledDataset(data.tensors[0] / 2, data.tensors[1]), range(len(data))),
    "rows": list,
    "iterable": Stream,
    "loader": lambda data: DataLoader(data, 100, shuffle=True),
    "loader_of_iterable": lambda data: DataLoader(Stream(data), 100),
    "loader_of_batches": lambda data: DataLoader([data.tensors], batch_size=None),
    "loader_subclass": lambda data: DoublingLoader(TensorDataset(data.tensors[0] / 2, data.tensors[1]), 100),
    "sampler": add_held_out_rows,
    "collate_fn": lambda data: DataLoader(range(len(data)), 100, collate_fn=data.__getitem__),
}


@pytest.mark.parametrize("form", DATA_FORMS)
def test_data_form_matches_plain_fedavg(form):
    model = nn.Linear(4, 3)
    expected = train_plain_fedavg(model, DATASETS)
    summary = simulate(make_config(), Task(model, [*map(DATA_FORMS[form], DATASETS)], DATA_FORMS[form](DATASETS[2])))
    assert_same_state(model, expected)
    inputs, targets = DATASETS[2].tensors
    assert summary.loss == pytest.approx(cross_entropy(expected(inputs), targets).item(), abs=1e-4)
    assert summary.accuracy == pytest.approx((expected(inputs).argmax(1) == targets).double().mean().item())


@pytest.mark.parametrize("form", sorted(DATA_FORMS.keys() - {"loader_of_batches", "loader_subclass"}))
def test_split_keeps_every_record_once(form):
    data = DATASETS[2]
    shards = split(DATA_FORMS[form](data), 3, alpha=0.5, seed=0)
    inputs = torch.cat([batch[0] for shard in shards for batch in iterate_batches(shard, 100, CPU)])
    assert sorted(inputs.tolist()) == sorted(data.tensors[0].tolist())
    assert class_counts(shards).tolist() == class_counts(split(data, 3, alpha=0.5, seed=0)).tolist()


def test_loader_with_own_sampler_or_batches_is_not_split():
    weighted = DataLoader(DATASETS[2], 4, sampler=WeightedRandomSampler(range(1, 15), 14))
    for loader in (weighted, DoublingLoader(DATASETS[2], 4), DataLoader(DATASETS[2], batch_size=None)):
        with pytest.raises(InputError, match="a loader for each site"):
            split(loader, 3, alpha=1, seed=0)


def test_split_keeps_each_group_at_one_site():
    patients = torch.arange(60) % 13
    data = TensorDataset(patients, torch.arange(60) % 3)
    tasks = split_task(Task(nn.Identity(), data, groups=[f"p{index}" for index in patients]), 4, alpha=1, seed=0)
    assert sum(len(set(task.groups)) for task in tasks) == 13
    assert sum(len(task.train) for task in tasks) == 60
    assert all([f"p{index}" for index, _ in task.train] == list(task.groups) for task in tasks)


def test_list_of_rows_is_not_a_list_of_sites():
    rows = [[torch.ones(2), 1]], [(torch.ones(2), 1)], [{"x": 1}], [torch.ones(2)], [], DATASETS[0]
    assert not any(map(is_split, rows))
    assert all(map(is_split, (DATASETS, [list(DATASETS[0])], [None, DATASETS[0]], [Stream([])])))


def test_sampled_records_are_indexed_without_held_out_ones():
    data = DATASETS[1]
    loader = DataLoader(data, batch_sampler=BatchSampler([7, 2, 5], 2, drop_last=False))
    assert get_record_count(loader) == 3
    assert load_records(loader, [2, 0], CPU)[0].equal(data.tensors[0][[7, 2]])
    with pytest.raises(InputError, match="read by index"):
        load_records(Stream(data), [0], CPU)


@given(st.integers(1, 12), st.integers(1, 5), st.sampled_from([list, Stream, lambda data: data]))
@settings(max_examples=60, derandomize=True, deadline=None)
def test_epoch_has_each_record_once_and_no_single_record_batch(record_count, batch_size, convert):
    data = convert(TensorDataset(torch.arange(record_count)))
    batches = [batch[0].tolist() for batch in iterate_batches(data, batch_size, CPU, np.random.default_rng(0))]
    assert sorted(index for batch in batches for index in batch) == list(range(record_count))
    assert len(batches) == get_batch_count(data, batch_size)
    assert all(min(2, batch_size, record_count) <= len(batch) <= batch_size + 1 for batch in batches)


def test_three_examples_train_in_batches_of_two_with_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    datasets = make_datasets(4, sizes=(3, 3, 3))
    expected = train_plain_fedavg(model, datasets)
    summary = simulate(make_config("local_training.batch_size=2"), Task(model, datasets, Subset(datasets[0], [])))
    assert_same_state(model, expected)
    assert summary.loss is None


def test_sequence_logits_match_plain_fedavg():
    def compute_loss(logits, tokens):
        return cross_entropy(logits.flatten(0, 1), tokens.flatten())

    model = nn.Linear(4, 9)
    *datasets, test = [TensorDataset(torch.randn(size, 5, 4), torch.randint(9, (size, 5))) for size in (2, 4, 7, 6)]
    expected = train_plain_fedavg(model, datasets, compute_loss)
    summary = simulate(make_config(), Task(model, datasets, test, compute_loss))
    assert_same_state(model, expected)
    inputs, tokens = test.tensors
    assert summary.accuracy == pytest.approx((expected(inputs).argmax(-1) == tokens).double().mean().item())


class TokenClassifier(nn.Module):
    """Is called like a Hugging Face model. Padding would change its mean over the tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 3)

    def forward(self, input_ids=None, labels=None):
        logits = self.embedding(input_ids).mean(1)
        return SimpleNamespace(loss=2 * cross_entropy(logits, labels), logits=logits)


@pytest.mark.parametrize("convert", [list, Stream, lambda rows: DataLoader(rows, 100)])
def test_ragged_hugging_face_rows_match_a_loop_over_records(convert):
    rows = [{"text": "a note", "input_ids": list(range(index % 4, 6)), "label": index % 3} for index in range(9)]
    model = TokenClassifier()
    expected = copy.deepcopy(model)
    loss = sum(expected(torch.tensor([row["input_ids"]]), torch.tensor([row["label"]])).loss for row in rows) / 9
    loss.backward()
    torch.optim.SGD(expected.parameters(), LEARNING_RATE).step()
    evaluation = evaluate_task(Task(model), convert(rows))
    assert (evaluation.example_count, evaluation.loss) == (9, pytest.approx(loss.item()))
    assert evaluate_task(Task(model, loss=nn.CrossEntropyLoss()), convert(rows)).loss == pytest.approx(loss.item() / 2)
    train_epochs(Task(model), convert(rows), ONE_STEP, lambda step_count: False)
    assert_same_state(model, expected)


# A structure is None for a tensor, or a container type and the structures of its items.
STRUCTURES = st.recursive(
    st.none(),
    lambda items: (
        st.tuples(st.sampled_from([tuple, list, dict]), st.lists(items, min_size=1, max_size=3))
        | st.tuples(st.just(Pair), st.tuples(items, items))
    ),
    max_leaves=4,
)


def nest_tensor(structure, tensor):
    """Return `structure` with `tensor` in every leaf."""
    if structure is None:
        return tensor
    container, items = structure[0], [nest_tensor(item, tensor) for item in structure[1]]
    if container is dict:
        return {f"key_{index}": item for index, item in enumerate(items)}
    return Pair(*items) if container is Pair else container(items)


def average_leaves(value):
    if isinstance(value, torch.Tensor):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    return (sum(map(average_leaves, items)) / len(items)).to(average_leaves(items[0]).dtype)


class OneArgumentModel(nn.Linear):
    output_structure = None

    def forward(self, inputs):
        return nest_tensor(self.output_structure, super().forward(average_leaves(inputs)))


class TwoArgumentModel(OneArgumentModel):
    def forward(self, first, second):
        return super().forward([first, second])


ROW_FORMS = {
    "pair": (OneArgumentModel, lambda inputs, target: (inputs, target)),
    "mapping": (OneArgumentModel, lambda inputs, target: {"target": target, "inputs": inputs}),
    "triple": (TwoArgumentModel, lambda inputs, target: (inputs, inputs, target)),
    "arguments": (TwoArgumentModel, lambda inputs, target: ((inputs, inputs), target)),
    "keywords": (TwoArgumentModel, lambda inputs, target: ({"second": inputs, "first": inputs}, target)),
}


@given(
    structures=st.tuples(STRUCTURES, STRUCTURES, STRUCTURES),
    row_form=st.sampled_from(list(ROW_FORMS)),
    convert=st.sampled_from([list, Stream, lambda rows: DataLoader(rows, 100, collate_fn=default_collate)]),
)
@settings(max_examples=15, derandomize=True, deadline=None)
def test_any_batch_structure_matches_plain_fedavg(structures, row_form, convert):
    input_structure, target_structure, output_structure = structures
    model_type, create_row = ROW_FORMS[row_form]
    plain_model = nn.Linear(4, 3)
    model = model_type(4, 3)
    model.load_state_dict(plain_model.state_dict())
    model.output_structure = output_structure
    shards = [
        convert([create_row(nest_tensor(input_structure, x), nest_tensor(target_structure, y)) for x, y in data])
        for data in DATASETS
    ]
    task = Task(model, shards, loss=lambda *values: cross_entropy(*map(average_leaves, values)))
    simulate(make_config("aggregation.num_rounds=1"), task)
    assert_same_state(model, train_plain_fedavg(plain_model, DATASETS, round_count=1))


def test_nested_batch_moves_to_the_device_and_keeps_its_types():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2)])
    original = {"scans": [Scan(torch.ones(1))], "pair": Pair(packed, "text")}
    batch = move_batch(original, torch.device("meta"))
    assert (batch["scans"][0].name, batch["pair"].second) == ("scan", "text")
    assert [tensor.is_meta for tensor in list_tensors(batch)] == [True, True, False]  # batch_sizes stays on the CPU
    assert not any(tensor.is_meta for tensor in list_tensors(original))


@pytest.mark.parametrize(
    ("create_data", "cause"),
    [
        (lambda: (row for row in DATASETS[0]), "can be read only once"),
        (lambda: Stream(iter(DATASETS[0])), "gave no batch"),
        (lambda: DataLoader(DATASETS[0], 100, drop_last=True), "drop_last"),
        (lambda: [torch.ones(4)] * 2, "has no targets"),
        (lambda: [{"input": torch.ones(4), "age": 3, "label": 1}], "TypeError.*'age'"),
        (lambda: [(torch.ones(5), 1)], "training failed in the task with RuntimeError.*mat1 and mat2"),
    ],
)
def test_unusable_data_names_the_cause(create_data, cause):
    with pytest.raises(InputError, match=cause):
        train_epochs(Task(nn.Linear(4, 3)), create_data(), ONE_STEP, lambda step_count: False)


def test_simulation_raises_the_error_of_the_task():
    with pytest.raises(TaskError, match=r"a tensor with one value.*shape \[\d+\]"):
        simulate(make_config(), Task(nn.Linear(4, 3), DATASETS, loss=nn.CrossEntropyLoss(reduction="none")))
