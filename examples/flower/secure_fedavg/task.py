"""A small network with BatchNorm, and synthetic data for sites of very different sizes."""

import torch
from torch import nn

SITE_SIZES = (50, 50_000, 50, 500, 5_000)
BATCH_SIZE = 250


def create_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def generate_examples(site_index: int, is_test_set: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(2 * site_index + is_test_set)
    features = 20 * torch.randn(SITE_SIZES[site_index], 10, generator=generator) + site_index
    return features, (features[:, 0] * features[:, 1] > 0).long()


def train_model(model: nn.Module, site_index: int, learning_rate: float) -> tuple[float, int]:
    """Train for one epoch, and return the last batch's loss and the number of examples."""
    features, labels = generate_examples(site_index)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for batch_features, batch_labels in zip(features.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch_features), batch_labels)
        loss.backward()
        optimizer.step()
    return loss.item(), len(labels)


def evaluate_model(model: nn.Module, site_index: int) -> tuple[float, int]:
    """Return the accuracy and the number of examples."""
    features, labels = generate_examples(site_index, is_test_set=True)
    return (model.eval()(features).argmax(1) == labels).double().mean().item(), len(labels)
