"""The clipped sum equals that of a float64 loop over records, whichever pass computes it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate

from secagg import InputError
from secagg.fl import Task
from secagg.fl.clipping.gradients import select_gradient_pass
from secagg.fl.clipping.loop_pass import LoopPass
from secagg.fl.clipping.terms import DenseTerm, EmbeddingTerm, OuterProductTerm
from secagg.fl.clipping.vectorized_pass import VectorizedPass
from tests.support.clipping import FunctionModel, assert_sum_matches, compute_codec_sum, compute_reference_gradients

RECORD_COUNT = 6


def create_task(model, *shape, is_text=False, **options):
    inputs = torch.randint(9, (RECORD_COUNT, *shape)) if is_text else torch.randn(RECORD_COUNT, *shape)
    return Task(model, TensorDataset(inputs, torch.arange(RECORD_COUNT) % 3), **options)


def create_function_task(function, *shape, is_text=False, **layers):
    """The model applies a linear head to the 8 features that `function` returns."""
    model = FunctionModel(lambda model, inputs: model.head(function(model, inputs)), head=nn.Linear(8, 3), **layers)
    return create_task(model, *shape, is_text=is_text)


def select_pass(task):
    return select_gradient_pass(task, default_collate([task.train[0]]))


def run_packed_sequence(model, inputs):
    lengths = (inputs[..., 0] > 0).sum(1).clamp(min=1).cpu()
    return model.gru(nn.utils.rnn.pack_padded_sequence(inputs, lengths, True, enforce_sorted=False))[1][0]


def run_with_flattened_weights(model, inputs):
    model.rnn.flatten_parameters()
    return model.rnn(inputs.transpose(0, 1))[0][-1]


def run_with_state(model, inputs):
    model.history.append(inputs.detach())
    model.mean.mul_(0.5).add_(inputs.detach().mean(0))
    outputs = model.layer(inputs + model.previous + model.mean + sum(model.history))
    model.previous = inputs.detach()
    return outputs


def create_stateful_task():
    task = create_function_task(run_with_state, 8, layer=nn.Linear(8, 8), history=[], previous=0.0)
    task.model.register_buffer("mean", torch.zeros(8))
    return task


def create_tied_task():
    model = FunctionModel(
        lambda model, ids: model.head(model.table(ids).tanh().mean(1)), table=nn.Embedding(9, 8), head=nn.Linear(8, 9)
    )
    model.head.weight = model.table.weight
    return create_task(model, 5, is_text=True)


def create_twice_registered_task():
    layer = nn.Linear(16, 16)
    return create_task(nn.Sequential(layer, nn.Tanh(), layer), 16)


def create_frozen_batch_norm_task():
    layer = nn.BatchNorm1d(8).requires_grad_(False).eval()
    layer.running_mean.normal_()
    return create_task(nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 3)), 8)


class Square(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value):
        return value * value

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def run_with_input_gradient(model, inputs):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(model.layer(inputs).tanh().sum(), inputs, create_graph=True)[0]


VECTORIZED_TASKS = {
    "mixes the batch": lambda: create_function_task(
        lambda model, x: model.layer(x + x.mean(0) * x.flip(0)), 8, layer=nn.Linear(8, 8)
    ),
    "time first": lambda: create_function_task(
        lambda model, x: model.layer(x.transpose(0, 1)).tanh().sum(0)[:, :8], 6, 32, layer=nn.Linear(32, 32)
    ),
    "weight outside its layer": lambda: create_function_task(
        lambda model, x: model.layer(x).tanh() @ model.layer.weight.T + model.layer.bias, 8, layer=nn.Linear(8, 8)
    ),
    "weight in a list": lambda: create_function_task(
        lambda model, x: model.layer(x) * torch.stack(model.weights).sum((0, 1)),
        8,
        layer=(layer := nn.Linear(8, 8)),
        weights=[layer.weight],
    ),
    "layer on a parameter": lambda: create_function_task(
        lambda model, x: x * model.layer(model.query) + model.table(torch.arange(2, device=x.device)).sum(0),
        8,
        layer=nn.Linear(8, 8),
        query=nn.Parameter(torch.randn(8)),
        table=nn.Embedding(4, 8),
    ),
    "unused and detached layers": lambda: create_function_task(
        lambda model, x: model.layer(x).detach(), 8, layer=nn.Linear(8, 8), unused=nn.Linear(2, 2)
    ),
    "in-place activation": lambda: create_function_task(
        lambda model, x: model.layer(x).relu_().sum(1), 3, 8, layer=nn.Linear(8, 8)
    ),
    "addmm": lambda: create_function_task(
        lambda model, x: torch.addmm(model.bias, x, model.weight),
        12,
        weight=nn.Parameter(torch.randn(12, 8)),
        bias=nn.Parameter(torch.randn(8)),
    ),
    "transformer": lambda: create_function_task(
        lambda model, x: model.layer(x.transpose(0, 1), src_key_padding_mask=x[..., 0] > x[:, :1, 0])[0],
        5,
        8,
        layer=nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    ),
    "sparse embedding": lambda: create_function_task(
        lambda model, x: model.table(x).mean(1), 12, is_text=True, table=nn.Embedding(9, 8, 2, sparse=True)
    ),
    "weight normalization": lambda: create_task(nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), 8),
    "max pooling": lambda: create_function_task(
        lambda model, x: functional.max_pool2d(model.layer(x), 3, 2, 1).view(-1, 8), 3, 6, 6, layer=nn.Conv2d(3, 2, 3)
    ),
    "tied embedding": create_tied_task,
    "registered twice": create_twice_registered_task,
    "frozen BatchNorm": create_frozen_batch_norm_task,
}
OTHER_TASKS = {
    "GRU": lambda: create_function_task(lambda model, x: model.gru(x)[0][:, -1], 5, 4, gru=nn.GRU(4, 8, 1, True, True)),
    "LSTM": lambda: create_function_task(lambda model, x: model.rnn(x.transpose(0, 1))[0][-1], 5, 4, rnn=nn.LSTM(4, 8)),
    "flattened LSTM": lambda: create_function_task(run_with_flattened_weights, 5, 4, rnn=nn.LSTM(4, 8)),
    "packed sequence": lambda: create_function_task(run_packed_sequence, 5, 4, gru=nn.GRU(4, 8)),
    "branch on a tensor": lambda: create_function_task(
        lambda model, x: model.layer(x) if x.sum() > 0 else x, 8, layer=nn.Linear(8, 8)
    ),
    "custom function": lambda: create_function_task(
        lambda model, x: x * Square.apply(model.scale), 8, scale=nn.Parameter(torch.randn(8))
    ),
    "input gradient": lambda: create_function_task(run_with_input_gradient, 8, layer=nn.Linear(8, 8)),
    "embedding bag": lambda: create_function_task(
        lambda model, x: model.table(x), 4, is_text=True, table=nn.EmbeddingBag(9, 8, sparse=True)
    ),
    "state between calls": create_stateful_task,
}
TASKS = VECTORIZED_TASKS | OTHER_TASKS


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", TASKS)
def test_sum_matches_reference_and_model_is_intact(name):
    task = TASKS[name]()
    parameters = dict(task.model.named_parameters(remove_duplicate=False))
    state = {key: value.clone() for key, value in task.model.state_dict().items()}
    assert_sum_matches(task, compute_reference_gradients(task))
    assert name in OTHER_TASKS or isinstance(select_pass(task), VectorizedPass)
    assert all(task.model.get_parameter(key) is value and value.grad is None for key, value in parameters.items())
    torch.testing.assert_close(task.model.state_dict(), state, rtol=0, atol=0)


@st.composite
def draw_task(draw):
    """Draw a chain of layers on [channels, *positions], each of which may be frozen or applied twice."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    widths = st.sampled_from([2, 6, 24])
    shape = (draw(widths), *draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    model = nn.Sequential()
    for kind in draw(st.lists(st.sampled_from(["convolution", "linear", "norm", "activation"]), max_size=5)):
        current_shape = model(torch.zeros(1, *shape)).shape[1:]
        if kind == "convolution":
            padding = draw(st.sampled_from(["same", 2]))
            layer = getattr(nn, f"Conv{len(shape) - 1}d")(
                current_shape[0],
                draw(widths),
                draw(st.integers(1, 3)),
                stride=1 if padding == "same" else draw(st.integers(2, 3)),
                padding=padding,
                dilation=draw(st.integers(1, 2)),
                groups=draw(st.integers(1, 2)),
                bias=draw(st.booleans()),
                padding_mode=draw(st.sampled_from(["zeros", "replicate"])),
            )
        elif kind == "linear":
            layer = nn.Linear(current_shape[-1], draw(st.integers(1, 12)), bias=draw(st.booleans()))
        elif kind == "norm":
            layer = draw(st.sampled_from([nn.GroupNorm(1, current_shape[0], 0.1), nn.LayerNorm(current_shape, 0.1)]))
        else:
            layer = draw(st.sampled_from([nn.Tanh(), nn.PReLU(), nn.SiLU(inplace=not len(model))]))
        model.append(layer.requires_grad_(draw(st.integers(0, 4)) > 0))
        if model(torch.zeros(1, *shape)).shape[1:] == current_shape and draw(st.booleans()):
            model.append(layer)
    model.extend([nn.Flatten(), nn.Linear(model(torch.zeros(1, *shape)).numel(), 8), nn.Tanh(), nn.Linear(8, 3)])
    return create_task(model, *shape)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=25, deadline=None, derandomize=True)
@given(draw_task())
def test_generated_model_matches_reference(task):
    assert isinstance(select_pass(task), VectorizedPass)
    assert_sum_matches(task, compute_reference_gradients(task))


def test_each_layer_gets_the_smaller_form():
    model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 2, bias=False))
    task = create_task(model, 4, is_text=True, loss=lambda outputs, _: outputs.square().sum())
    gradient_pass = select_pass(task)
    terms = gradient_pass.compute_terms(gradient_pass.load_records(task.train, np.arange(2)), torch.ones(2, 1))
    assert list(map(type, terms)) == [EmbeddingTerm, OuterProductTerm, DenseTerm]


@pytest.mark.parametrize("name", ["time first", "GRU"])
@pytest.mark.parametrize("loss_type", [nn.CrossEntropyLoss, nn.NLLLoss])
def test_class_weights_scale_each_gradient(name, loss_type):
    model, data = (task := TASKS[name]()).model, task.train
    weights = torch.tensor([1.0, 2, 20])
    unweighted = compute_reference_gradients(Task(model, data, loss=loss_type()))
    assert_sum_matches(Task(model, data, loss=loss_type(weights)), unweighted * weights[data.tensors[1], None].numpy())


def test_autocast_matches_loop_in_same_precision():
    def compute_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(model(batch[0]), batch[1])

    task = create_task(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)), 8, batch_loss=compute_loss)
    expected = compute_reference_gradients(task, compute_loss, torch.float32).sum(0)
    codec, integers = compute_codec_sum(task, 20.0)
    assert np.linalg.norm(integers * codec.step - expected) < 2.0**-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["Bert", "GPT2"])
def test_transformers_model_with_attention_mask_is_vectorized(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{name}Config")(max_position_embeddings=8, intermediate_size=16, **sizes)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("dropout_prob", "pdrop"))})
    model = getattr(transformers, f"{name}ForTokenClassification")(config)
    model.dropout.p = 0.0
    masks = (torch.arange(6) <= torch.arange(6)[:, None]).long()
    rows = [{"input_ids": torch.randint(1, 9, (6,)) * mask, "attention_mask": mask, "labels": mask} for mask in masks]
    task = Task(model, rows)
    assert isinstance(select_pass(task), VectorizedPass)
    assert_sum_matches(task, compute_reference_gradients(task, lambda model, batch: model(**batch).loss))


def test_ragged_records_take_one_pass_each():
    call_shapes = []
    task = create_function_task(lambda model, x: call_shapes.append(x.shape) or x.mean(1), 8)
    task = Task(task.model, [(torch.randn(1 + index % 7, 8), index % 3) for index in range(20)])
    assert_sum_matches(task, compute_reference_gradients(task))
    call_shapes.clear()
    compute_codec_sum(task, 1.0)
    assert len(call_shapes) == 20


def test_collation_cannot_mix_records():
    def collate_centered(rows):
        inputs, targets = default_collate(rows)
        return inputs + inputs.mean(0), targets

    task = create_task(nn.Linear(8, 3), 8)
    doubled = Task(task.model, TensorDataset(2 * task.train.tensors[0], task.train.tensors[1]))
    loader = DataLoader(task.train, 4, collate_fn=collate_centered)
    assert_sum_matches(Task(task.model, loader), compute_reference_gradients(doubled))


def test_record_with_text_uses_its_own_text():
    model = FunctionModel(lambda model, row: model.head(row["x"] * len(row["note"][0])), head=nn.Linear(8, 3))
    task = Task(model, [({"x": torch.randn(8), "note": "a" * index}, index % 3) for index in range(1, 5)])
    assert isinstance(select_pass(task), LoopPass)
    assert_sum_matches(task, compute_reference_gradients(task))


def test_only_values_under_mask_are_clipped():
    task = TASKS["registered twice"]()
    gradients = compute_reference_gradients(task)
    mask = np.arange(gradients.shape[1]) % 3 == 0
    assert_sum_matches(task, gradients[:, mask], mask=mask)


@pytest.mark.parametrize("name", ["time first", "GRU"])
@pytest.mark.parametrize("fault", ["NaN", "label"])
def test_failing_record_counts_as_zero(name, fault):
    task = TASKS[name]()
    gradients = compute_reference_gradients(task)
    inputs, targets = task.train.tensors
    if fault == "NaN":
        inputs[0] = torch.nan
    else:
        targets[0] = 99
    assert_sum_matches(task, gradients[1:])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(8), "mixes records"),
        (nn.BatchNorm1d(8, track_running_stats=False).eval(), "mixes records"),
        (nn.InstanceNorm1d(8, track_running_stats=True), "mixes records"),
        (nn.Embedding(9, 8, max_norm=1), "max_norm"),
    ],
)
def test_layer_that_mixes_records_is_rejected(layer, message):
    with pytest.raises(InputError, match=message):
        select_gradient_pass(Task(nn.Sequential(layer, nn.Linear(8, 3))), None)


def test_model_that_modifies_a_parameter_is_rejected():
    task = create_function_task(lambda model, x: x + model.head.bias.detach().add_(x.sum()).sum(), 8)
    gradient_pass = select_pass(task)
    with pytest.raises(InputError, match=r"modifies .*head\.bias"):
        gradient_pass.compute_losses(gradient_pass.load_records(task.train, np.arange(2)))
