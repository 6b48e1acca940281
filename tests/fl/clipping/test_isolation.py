"""One record has no effect on the gradient of another, or on whether another is used."""

import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from secagg import InputError, StepOverrun, dp
from secagg.dp.mechanisms.statistic import SCALE
from secagg.fl import Task
from secagg.fl.client.scan_steps import ScanProfile, sum_record_terms
from secagg.fl.clipping.groups import get_group_ids
from secagg.fl.clipping.vectorized_pass import VectorizedPass
from secagg.fl.data import get_record_count
from tests.fl.clipping.test_gradients import RECORD_COUNT, TASKS, create_function_task, select_pass
from tests.support.clipping import FunctionModel, assert_sum_matches, compute_reference_gradients
from tests.support.clocks import SkippingClock
from tests.support.sites import (
    RECORD_BUDGET,
    ListDataset,
    advance_to_upload,
    make_context,
    make_data,
    make_encoding,
    make_site,
    make_task,
)

LOOP_BUDGET = RECORD_BUDGET | {"variable_shapes": True, "step_seconds": 600}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def run_step(site, coordinator_model):
    context = make_context(coordinator_model)
    value_count = sum(value.numel() for value in coordinator_model.parameters() if value.requires_grad)
    client, request = advance_to_upload(site, make_encoding("record", value_count), context)
    site.compute_update(client, context).run(lambda update: client.receive(request, update))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", TASKS)
def test_other_rows_are_bitwise_independent_of_one_record(name):
    task = TASKS[name]()
    gradient_pass = select_pass(task)

    def compute_other_rows():
        records = gradient_pass.load_records(task.train, np.arange(RECORD_COUNT))
        terms = gradient_pass.compute_terms(records, torch.ones(RECORD_COUNT, 1))
        return gradient_pass.convert_to_matrix(terms, RECORD_COUNT)[np.arange(RECORD_COUNT) != 2]

    expected = compute_other_rows()
    inputs = task.train.tensors[0]
    for value in (1e30, torch.inf, torch.nan) if inputs.is_floating_point() else (0, 8):
        inputs[2] = value
        assert torch.equal(compute_other_rows(), expected)


def create_derived_table_task(look_up):
    """The table is computed from a parameter, as in LoRA's embedding layer."""
    table = nn.Parameter(torch.randn(8, 9))
    return create_function_task(lambda model, ids: look_up(ids, model.table.T).mean(1), 12, is_text=True, table=table)


@pytest.mark.parametrize("look_up", [functional.embedding, lambda ids, table: torch.embedding(table, ids)])
@pytest.mark.parametrize("index", [-1, 9])
def test_out_of_range_index_does_not_reach_adjacent_record(look_up, index):
    task = create_derived_table_task(look_up)
    gradients = np.delete(compute_reference_gradients(task), 2, 0)
    task.train.tensors[0][2, 0] = index
    gradient_pass = select_pass(task)
    if isinstance(gradient_pass, VectorizedPass):  # in the first or last row, the index would fail by itself
        with pytest.raises(IndexError):
            gradient_pass.compute_losses(gradient_pass.load_records(task.train, np.arange(RECORD_COUNT)))
    assert_sum_matches(task, gradients)


@pytest.mark.parametrize("options", [{"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
def test_embedding_options_apply_to_every_record(options):
    task = create_derived_table_task(lambda ids, table: functional.embedding(ids, table, **options))
    assert isinstance(select_pass(task), VectorizedPass)
    assert_sum_matches(task, compute_reference_gradients(task))


class RunningSum:
    __hash__ = None

    def __init__(self):
        self.total = 0


def add_to_attribute(state, inputs):
    state.total = state.total + inputs
    return state.total


def add_to_item(state, inputs):
    state["total"] = state.get("total", 0) + inputs
    return state["total"]


def rebind_data(state, inputs):
    state.data = state.data + inputs
    return state


STATES = {
    "deque": (lambda: deque(maxlen=3), lambda state, x: state.append(x) or sum(state)),
    "OrderedDict": (OrderedDict, add_to_item),
    "nested list": (lambda: defaultdict(list, key=[]), lambda state, x: state["key"].append(x) or sum(state["key"])),
    "tensor in a tuple": (lambda: (torch.zeros(8),), lambda state, x: state[0].add_(x)),
    "array": (lambda: np.zeros(8), lambda state, x: x.new_tensor(np.add(state, x.numpy(), out=state))),
    "namespace": (lambda: SimpleNamespace(total=0), add_to_attribute),
    "helper object": (RunningSum, add_to_attribute),
    "module in a list": (lambda: [nn.Module()], lambda state, x: add_to_item(vars(state[0]), x)),
    "parameter data": (lambda: nn.Parameter(torch.zeros(8)), lambda state, x: state.data.add_(x)),
    "frozen parameter data": (lambda: nn.Parameter(torch.zeros(8), False), lambda state, x: state.data.add_(x)),
    "rebound parameter data": (lambda: nn.Parameter(torch.zeros(8)), rebind_data),
}


@pytest.mark.parametrize("name", STATES)
def test_state_in_model_does_not_reach_next_record(name):
    create_state, update_state = STATES[name]
    task = create_function_task(lambda model, x: x * update_state(model.state, x[0]), 8, state=create_state())
    assert_sum_matches(task, compute_reference_gradients(task))


def test_replaced_parameter_is_restored():
    def run_model(model, inputs):
        model.total = nn.Parameter(model.total + inputs[0], False)
        return inputs * model.total

    task = create_function_task(run_model, 8, total=nn.Parameter(torch.zeros(8), False))
    assert_sum_matches(task, compute_reference_gradients(task))


def test_buffer_does_not_keep_graph_of_previous_record():
    task = create_function_task(lambda model, x: x * model.total.add_(model.layer(x)[0]), 8, layer=nn.Linear(8, 8))
    task.model.register_buffer("total", torch.zeros(8))
    assert_sum_matches(task, compute_reference_gradients(task))


def test_gradient_hook_of_parameter_is_applied():
    task = TASKS["time first"]()
    gradients = compute_reference_gradients(task)
    gradients[:, :3] = 0
    task.model.head.bias.register_hook(torch.zeros_like)
    assert_sum_matches(task, gradients)


@pytest.mark.parametrize("owner", ["tensor", "module"])
def test_backward_hook_is_applied(owner):
    def run_model(model, inputs):
        outputs = model.first(inputs)
        if owner == "tensor" and outputs.requires_grad:
            outputs.register_hook(torch.neg)
        return model.second(outputs)

    task = create_function_task(run_model, 8, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    if owner == "module":
        task.model.second.register_full_backward_hook(lambda module, gradients, _: (-gradients[0],))
    assert_sum_matches(task, compute_reference_gradients(task))


def create_range_tracking_task(limit):
    def run_model(model, inputs):
        if inputs.max() > model.limit:
            model.limit.detach().copy_(inputs.max())
        return model.layer(inputs / model.limit)

    return Task(FunctionModel(run_model, layer=nn.Linear(4, 3), limit=nn.Parameter(torch.tensor(limit))), make_data(40))


def test_record_that_modifies_parameter_stops_start_up():
    with pytest.raises(InputError, match=r"modifies .*limit"):
        make_site(create_range_tracking_task(1.0), RECORD_BUDGET)


def test_parameter_modification_under_chosen_weights_leaves_study_without_upload():
    site = make_site(create_range_tracking_task(100.0), RECORD_BUDGET, clock=SkippingClock())
    with pytest.raises(StepOverrun):
        run_step(site, create_range_tracking_task(1.0).model)
    assert dp.read_overruns(site.store).uncovered_count == 1
    assert dp.Ledger.read(site.store).rounds == 0


@pytest.mark.parametrize("failing_record", [ValueError(), (torch.zeros(5), 0)], ids=["load error", "other shape"])
@pytest.mark.parametrize("index", [0, 20])
def test_failing_record_does_not_exclude_others(failing_record, index):
    def compute_loss(outputs, targets):  # `one_hot` rejects the label -1, except under `vmap`
        return (outputs - functional.one_hot(targets, 3)).square().mean()

    def count_used_records(records):
        site = make_site(make_task(ListDataset(records), loss=compute_loss), RECORD_BUDGET | {"step_seconds": 600})
        return len(site._steps.record._table)

    records = [(inputs, int(target) - 1) for inputs, target in make_data(40)]
    assert count_used_records([*records[:index], failing_record, *records[index:]]) == count_used_records(records)


@pytest.mark.parametrize("generator", [torch, np.random, random], ids=lambda module: module.__name__)
@pytest.mark.parametrize("stage", ["loading", "loop"])
def test_random_numbers_of_record_do_not_continue_stream_of_previous_record(generator, stage):
    seed_generator = getattr(generator, "manual_seed", None) or generator.seed
    draws = []

    def draw_and_seed():
        draws.append(float(torch.rand(()) if generator is torch else generator.random()))
        seed_generator(0)

    class RandomDataset(ListDataset):
        def __getitem__(self, index):
            if stage == "loading":
                draw_and_seed()
            return super().__getitem__(index)

    def compute_loss(outputs, targets):
        if stage == "loop":
            draw_and_seed()
        return functional.cross_entropy(outputs, targets)

    budget = LOOP_BUDGET | {"variable_shapes": stage == "loop"}
    site = make_site(make_task(RandomDataset(make_data(40)), loss=compute_loss), budget, clock=SkippingClock())
    draws.clear()
    run_step(site, site.task.model)
    assert len(set(draws)) > 0.9 * len(draws) > 40


def test_groups_are_rejected_for_loader_that_samples_subset():
    indices = [5, 0, 3, 1]
    loader = DataLoader(TensorDataset(torch.zeros(6, 4)), 2, sampler=SubsetRandomSampler(indices))
    with pytest.raises(InputError, match=r"Subset\(dataset, indices\)"):
        get_group_ids(make_task(loader, groups=np.array(list("aabbcc"))[indices]), loader, True)


def test_one_more_record_does_not_add_dropped_batch():
    dataset = TensorDataset(torch.zeros(100))
    loaders = [DataLoader(dataset, 32, sampler=SubsetRandomSampler(range(n)), drop_last=True) for n in (63, 64)]
    assert list(map(get_record_count, loaders)) == [63, 64]


def test_statistic_of_record_does_not_depend_on_previous_records():
    model = FunctionModel(lambda model, x: model.total.add_(x[0]), total=torch.zeros(1), layer=nn.Linear(1, 1))
    data = TensorDataset(torch.tensor([[0.5], [0], [0]]))
    sums = sum_record_terms(Task(model), data, lambda batch: model(*batch).numpy().copy(), 1, dp.Clock(), ScanProfile())
    assert sums.steps == SCALE // 2
