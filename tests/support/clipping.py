"""A task's clipped sum from the codec, and from a float64 loop over records that shares no code with it."""

import copy
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

import secagg
from secagg import dp
from secagg.dp.mechanisms.clipped_sums import MAX_CLIPPING_MARGIN
from secagg.fl.client.untimed_records import UntimedRecords


class FunctionModel(nn.Module):
    """Its forward pass is `function(model, inputs)`, and the keywords are its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, inputs):
        return self.function(self, inputs)


def compute_reference_gradients(task, compute_loss=None, dtype=torch.float64):
    """Return each record's gradient, from a fresh copy of the model on the CPU."""

    def convert_value(value):
        if isinstance(value, dict):
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [convert_value(item) for item in value]
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    rows = []
    for index in range(len(task.train)):
        model = copy.deepcopy(task.model).to("cpu", dtype)
        batch = convert_value(default_collate([task.train[index]]))
        loss = compute_loss(model, batch) if compute_loss else task.loss(model(batch[0]), batch[1])
        parameters = [value for _, value in sorted(model.named_parameters()) if value.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        rows.append(torch.cat([gradient.to_dense().flatten() for gradient in gradients]).double().numpy())
    return np.array(rows)


def compute_codec_sum(task, clip, max_group_size=None, mask=None, records=None):
    """Return the codec and its noiseless integers, with every record sampled."""
    value_count = sum(value.numel() for value in task.model.parameters() if value.requires_grad)
    layout = secagg.Layout.of({"update": np.empty(value_count if mask is None else mask.sum(), np.float32)})
    fields = (layout, clip, 1.0, 1.0, 1, 8, "run")
    encoding = dp.GroupLevel(*fields, max_group_size=max_group_size) if max_group_size else dp.RecordLevel(*fields)
    codec = encoding.fitted(3, 2)
    integers = np.zeros(codec.length, f"<i{codec.bits // 8}")
    values = records or UntimedRecords(task, task.train).create_records(encoding, mask)
    codec.write_clipped(secagg.Update(values), integers, os.urandom)
    return codec, integers.astype(np.int64)


def assert_sum_matches(task, gradients, **options):
    """Compare at a norm that clips half of `gradients`, and at one that clips none, where no margin applies."""
    norms = np.linalg.norm(gradients, axis=1)
    for clip, margin in ((np.median(norms), MAX_CLIPPING_MARGIN), (1.1 * norms.max(), 0)):
        clip = max(float(clip), 1e-3)
        codec, integers = compute_codec_sum(task, clip, **options)
        expected = (clip / np.maximum(norms, clip)) @ gradients
        rounding_error = np.sqrt(codec.length) * codec.step
        assert np.linalg.norm(integers * codec.step - expected) <= margin * clip * len(norms) + rounding_error
