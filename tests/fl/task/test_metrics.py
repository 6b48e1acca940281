"""Evaluation sums, pooled by a real secure round, against scikit-learn on the pooled predictions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sklearn_metrics
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, default_collate, random_split

from secagg import Update
from secagg.errors import InputError
from secagg.fl import Task
from secagg.fl.evaluation import Evaluation, compute_evaluation, compute_sums, create_sums_encoding, evaluate_task
from secagg.fl.metrics import AUROC, Dice, Mean, Metric
from secagg.fl.task import TaskError
from tests.support.plain_fedavg import create_parties, make_config, run_parties
from tests.support.rounds import Cohort

SITE_SIZES = [3, 0, 250, 700, 47]


def compute_binary_loss(logits, targets):
    return functional.binary_cross_entropy_with_logits(logits.flatten(), targets.flatten().float())


def evaluate_at_sites(outputs, targets, loss, **metrics):
    """The model is the identity, and the task from which the figures are computed has no data."""
    task = Task(nn.Identity(), loss=loss, metrics=metrics)
    shards = zip(outputs.split(SITE_SIZES), targets.split(SITE_SIZES), strict=True)
    sums = [compute_sums(task, TensorDataset(*shard)) for shard in shards]
    cohort = Cohort(len(sums))
    cohort.encoding = create_sums_encoding(task)
    cohort.updates = dict(zip(cohort.identities, map(Update, sums), strict=True))
    return compute_evaluation(task, cohort.start().finish().sum)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (40, 0), (0.1, -5), (3, 20)])
def test_pooled_auroc_matches_scikit_learn_for_narrow_and_saturated_logits(scale, offset):
    targets = (torch.rand(1000) < 0.2).long()
    logits = (torch.randn(1000) + targets)[:, None] * scale + offset
    evaluation = evaluate_at_sites(logits, targets, compute_binary_loss, auroc=AUROC())
    assert evaluation.metrics["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(targets, logits), abs=0.002)
    assert evaluation.example_count == 1000
    assert evaluation.loss == pytest.approx(compute_binary_loss(logits, targets).item(), rel=1e-5)
    assert evaluation.accuracy == pytest.approx(sklearn_metrics.accuracy_score(targets, logits > 0))


class MarkerMetric(Metric):
    """Adds a recognizable integer for each batch."""

    def __init__(self, marker):
        self.marker = marker

    def create_states(self):
        return {"marker": torch.tensor(0)}

    def compute_states(self, outputs, targets):
        return {"marker": torch.tensor(self.marker)}

    def compute_value(self, states):
        return states["marker"]


def record_replies(site, replies):
    """Append to `replies` everything that any of the site's state machines returns."""
    create_client = site.create_client

    def create_recording_client(message):
        client = create_client(message)
        receive = client.receive
        client.receive = lambda *arguments: replies.append(receive(*arguments)) or replies[-1]
        return client

    site.create_client = create_recording_client


def test_coordinator_without_data_learns_only_the_pooled_metrics_of_five_sites():
    features, classes = load_breast_cancer(return_X_y=True)
    data = TensorDataset(torch.tensor(features[:, :2] / 20 - 1).float(), torch.tensor(classes))
    train_sets, test_sets = random_split(data, [57] * 9 + [56])[:5], random_split(data, [9, 60, 50, 40, 30, 380])[:5]
    markers = [0x1234_5678_9A01 + index for index in range(5)]
    tasks = [
        Task(nn.Linear(2, 2), train, test, metrics={"auroc": AUROC(), "marker": MarkerMetric(marker)})
        for train, test, marker in zip(train_sets, test_sets, markers, strict=True)
    ]
    coordinator, sites = create_parties(make_config(), Task(nn.Linear(2, 2), metrics=tasks[0].metrics), tasks)
    replies = []
    for site in sites:
        record_replies(site, replies)
    summary, _ = run_parties(coordinator, sites)
    inputs, targets = default_collate(list(ConcatDataset(test_sets)))
    scores = coordinator.task.model(inputs).detach().softmax(1)[:, 1]
    assert summary.site_metrics["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(targets, scores), abs=0.002)
    assert summary.site_metrics["marker"] == sum(markers)
    received = b"".join(map(bytes, replies))
    assert len(received) > 5 * 2 * 8 * AUROC().bin_count
    assert not any(marker.to_bytes(6, order) in received for marker in markers for order in ("little", "big"))


def test_pooled_multiclass_metrics_match_scikit_learn():
    targets = torch.randint(3, (1000,))
    logits = torch.randn(1000, 3) + functional.one_hot(targets)
    figures = evaluate_at_sites(
        logits,
        targets,
        functional.cross_entropy,
        auroc=AUROC(3),
        f1=torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        recall=torchmetrics.Recall("multiclass", num_classes=3, average=None),
    ).metrics
    recalls = sklearn_metrics.recall_score(targets, logits.argmax(1), average=None)
    expected = {
        "auroc": sklearn_metrics.roc_auc_score(targets, logits.double().softmax(1), multi_class="ovr"),
        "f1": sklearn_metrics.f1_score(targets, logits.argmax(1), average="macro"),
    } | {f"recall_{index}": recall for index, recall in enumerate(recalls)}
    assert figures == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-2, 1e9])
def test_pooled_regression_metrics_match_scikit_learn_at_any_scale(scale):
    targets = torch.randn(1000, dtype=torch.float64) * scale
    outputs = (targets + torch.randn(1000) * scale / 2)[:, None]
    evaluation = evaluate_at_sites(
        outputs,
        targets,
        lambda outputs, targets: functional.mse_loss(outputs[:, 0], targets),
        error=Mean(lambda outputs, targets: (outputs - targets).abs()),
        r2=torchmetrics.R2Score(),
    )
    expected = {
        "error": sklearn_metrics.mean_absolute_error(targets, outputs),
        "r2": sklearn_metrics.r2_score(targets, outputs),
    }
    assert evaluation.metrics == pytest.approx(expected, rel=1e-5)
    assert evaluation.accuracy is None


def test_pooled_dice_is_the_foreground_f1_score_without_ignored_pixels():
    masks = torch.randint(3, (1000, 3, 3))
    logits = torch.randn(1000, 3, 3, 3) + functional.one_hot(masks).movedim(-1, 1)
    masks[:, 0, 0] = -100
    evaluation = evaluate_at_sites(logits, masks, nn.CrossEntropyLoss(label_smoothing=0.3), dice=Dice(3))
    pixels = masks[masks >= 0], logits.argmax(1)[masks >= 0]
    assert evaluation.metrics["dice"] == pytest.approx(
        sklearn_metrics.f1_score(*pixels, labels=[1, 2], average="macro")
    )
    assert evaluation.accuracy == pytest.approx(sklearn_metrics.accuracy_score(*pixels))


def test_nan_output_at_one_site_makes_figures_undefined():
    logits = torch.randn(1000)
    logits[1] = math.nan
    evaluation = evaluate_at_sites(logits, torch.arange(1000) % 2, compute_binary_loss, auroc=AUROC())
    assert math.isnan(evaluation.loss)
    assert (evaluation.accuracy, evaluation.metrics) == (None, {})


def test_empty_test_set_has_no_figures():
    task = Task(nn.Linear(2, 2), metrics={"auroc": AUROC()})
    empty = TensorDataset(torch.zeros(0, 2), torch.zeros(0, dtype=torch.int64))
    assert [evaluate_task(task, data) for data in (None, [], empty, DataLoader(empty))] == [Evaluation()] * 4


@pytest.mark.parametrize("max_count", [1, 9])
@pytest.mark.parametrize("output_shape", [(40,), (40, 1)])
def test_poisson_regression_has_no_accuracy(output_shape, max_count):
    data = TensorDataset(torch.randn(output_shape), torch.randint(max_count + 1, (40,)))
    task = Task(nn.Identity(), loss=lambda rates, counts: functional.poisson_nll_loss(rates.flatten(), counts))
    assert evaluate_task(task, data).accuracy is None


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("vocabulary_size", [5, 9])
def test_sequence_accuracy_follows_the_loss(shift, vocabulary_size):
    def compute_loss(logits, tokens):
        return functional.cross_entropy(logits[:, : 5 - shift].flatten(0, 1), tokens[:, shift:].flatten())

    tokens = torch.randint(vocabulary_size, (20, 5))
    logits = 3.0 * functional.one_hot(tokens.roll(-shift, dims=1))
    assert evaluate_task(Task(nn.Identity(), loss=compute_loss), TensorDataset(logits, tokens)).accuracy == 1


def test_example_count_is_right_for_time_first_batches():
    rows = [torch.randn(7) for _ in range(10)]
    task = Task(nn.Identity(), batch_loss=lambda model, batch: batch.mean())
    evaluation = evaluate_task(task, DataLoader(rows, 4, collate_fn=lambda rows: torch.stack(rows, dim=1)))
    assert (evaluation.example_count, evaluation.loss) == (10, pytest.approx(np.mean(rows), abs=1e-6))
    with pytest.raises(TaskError, match=r"must return \(loss, outputs, targets\)"):
        evaluate_task(replace(task, metrics={"dice": Dice()}), rows)


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"auroc": torchmetrics.AUROC("binary")}, "'preds' of BinaryAUROC is not a sum.*thresholds="),
        ({"pearson": torchmetrics.PearsonCorrCoef()}, "is not a sum"),
        ({"worst": torchmetrics.MinMaxMetric(torchmetrics.R2Score())}, "wraps other metrics"),
        ({"error": functional.l1_loss}, "wrap a function.*in Mean"),
        ({"loss": Dice()}, "name must be"),
    ],
)
def test_metric_that_cannot_be_summed_is_rejected_without_data(metrics, cause):
    with pytest.raises(InputError, match=cause):
        create_sums_encoding(Task(nn.Identity(), metrics=metrics))


def test_failing_metric_is_named():
    data = TensorDataset(torch.randn(4, 3), torch.arange(4) % 3)
    with pytest.raises(TaskError, match="the metric 'margin' failed in the task with IndexError"):
        evaluate_task(Task(nn.Identity(), metrics={"margin": Mean(lambda logits, _: logits[:, 3])}), data)
    with pytest.raises(InputError, match=r"\[4, 3\] are not \[batch, 2, ...\] logits"):
        evaluate_task(Task(nn.Identity(), metrics={"auroc": AUROC()}), data)


@pytest.mark.parametrize("token_count", [3, 5])
def test_auroc_reads_token_logits(token_count):
    logits, targets = torch.randn(20, token_count, 3), torch.randint(3, (20, token_count))
    states = AUROC(3).compute_states(logits, targets)
    expected = sklearn_metrics.roc_auc_score(targets.flatten(), logits.flatten(0, 1).softmax(1), multi_class="ovr")
    assert AUROC(3).compute_value(states) == pytest.approx(expected, abs=0.002)


def test_metric_collection_reports_each_member():
    logits, targets = torch.randn(1000, 3), torch.randint(3, (1000,))
    members = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall}
    collection = torchmetrics.MetricCollection(
        {name: metric("multiclass", num_classes=3, average="macro") for name, metric in members.items()}
    )
    evaluation = evaluate_at_sites(logits, targets, functional.cross_entropy, macro=collection)
    expected = {f"macro_{name}": value.item() for name, value in collection(logits, targets).items()}
    assert evaluation.metrics == pytest.approx(expected)
