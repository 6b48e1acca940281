"""Built-in tasks. Their arguments are strings, because they come from settings files and flags."""

import gzip
import zlib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.data import Data
from secagg.fl.partition import split
from secagg.fl.task import Task

__all__ = ["digits", "fashion_mnist"]

# The published pixel statistics of Fashion-MNIST.
_FASHION_MEAN = 0.286
_FASHION_STD = 0.353


def digits(site: str | None = None, sites: str = "5") -> Task:
    """Load the UCI handwritten digits bundled with scikit-learn.

    Args:
        site: The zero-based index of one shard of a Dirichlet(0.5) split, to try a deployment. None selects all data.
        sites: The number of shards in that split.

    Returns:
        A task with a 64-128-10 network, and a fifth of the examples as the test set.

    Raises:
        InputError: `site` is not an integer below `sites`.
    """
    table = _read_digits()
    images, classes = table[:, :-1], table[:, -1]
    inputs = torch.tensor(images / 8 - 1, dtype=torch.float32)
    targets = torch.tensor(classes)
    permutation = torch.from_numpy(np.random.default_rng(0).permutation(len(targets)))
    test_indices, train_indices = permutation.tensor_split([len(permutation) // 5])
    train = TensorDataset(inputs[train_indices], targets[train_indices])
    test = TensorDataset(inputs[test_indices], targets[test_indices])
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return Task(model, _select_shard(train, site, sites), test)


def fashion_mnist(folder: str, model: str = "cnn", site: str | None = None, sites: str = "5") -> Task:
    """Load Zalando's Fashion-MNIST.

    Args:
        folder: The directory with the data set's four .gz files.
        model: "linear", "mlp" or "cnn".
        site: The zero-based index of one shard of a Dirichlet(0.5) split, to try a deployment. None selects all data.
        sites: The number of shards in that split.

    Returns:
        A task with the standard training and test sets.

    Raises:
        InputError: The files are unreadable, `model` is unknown, or `site` is not an integer below `sites`.
    """
    train = _read_fashion_mnist(Path(folder), "train")
    test = _read_fashion_mnist(Path(folder), "t10k")
    return Task(_build_fashion_model(model.lower()), _select_shard(train, site, sites), test)


def _read_digits() -> Array:
    """Return the rows of `sklearn.datasets.load_digits`, each with its class. Importing that module takes a second."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    return np.loadtxt(str(path), np.int64, delimiter=",")


def _build_fashion_model(name: str) -> nn.Module:
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if name == "cnn":
        # tanh keeps the gradients bounded, so clipping changes them less.
        return nn.Sequential(
            nn.Conv2d(1, 16, 8, stride=2, padding=2),
            nn.Tanh(),
            nn.MaxPool2d(2, stride=1),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.Tanh(),
            nn.MaxPool2d(2, stride=1),
            nn.Flatten(),
            nn.Linear(512, 32),
            nn.Tanh(),
            nn.Linear(32, 10),
        )
    raise InputError(f"model must be linear, mlp or cnn, not {name!r}")


def _read_fashion_mnist(directory: Path, prefix: str) -> TensorDataset:
    try:
        images = gzip.decompress((directory / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        classes = gzip.decompress((directory / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
        targets = torch.tensor(np.frombuffer(classes, np.uint8, offset=8), dtype=torch.int64)
        pixels = torch.tensor(np.frombuffer(images, np.uint8, offset=16).reshape(len(targets), 1, 28, 28))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{directory} does not hold Fashion-MNIST: {error}") from None
    return TensorDataset(pixels.float().div_(255).sub_(_FASHION_MEAN).div_(_FASHION_STD), targets)


def _select_shard(train: Data, site: str | None, sites: str) -> Data:
    if site is None:
        return train
    if not (site.isdecimal() and sites.isdecimal() and int(site) < int(sites)):
        raise InputError(f"site must be a non-negative integer below sites={sites}, not {site!r}")
    return split(train, int(sites), alpha=0.5, seed=0)[int(site)]
