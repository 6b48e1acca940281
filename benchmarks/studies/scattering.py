"""Fixed scattering features of Fashion-MNIST, as in Tramèr and Boneh (2021). Nothing in them is learned."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg.fl import Task
from secagg.fl.tasks import fashion_mnist

SCALE_COUNT = 2
NORMALIZATION_GROUP_COUNT = 27
IMAGES_PER_CALL = 50


def compute_features(images: torch.Tensor) -> torch.Tensor:
    """Return 81 × 7 × 7 coefficients for each image, normalized within that image only."""
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D  # `kymatio.torch` needs SciPy < 1.17

    scattering = ScatteringTorch2D(SCALE_COUNT, images.shape[-2:])
    pixels = (images[:, 0] - images.min()) / (images.max() - images.min())  # the pixel range, 0 to 255
    return torch.cat(
        [
            nn.functional.group_norm(scattering(part), NORMALIZATION_GROUP_COUNT).flatten(1)
            for part in pixels.split(IMAGES_PER_CALL)
        ]
    )


def load_scattering_task(data_directory: str, cache_directory: Path) -> Task:
    """Return a linear model on the features, which take 1.1 GB in `cache_directory`."""
    images = fashion_mnist(data_directory)
    datasets = []
    for name, dataset in {"train": images.train, "test": images.test}.items():
        inputs, targets = dataset.tensors
        path = cache_directory / f"scattering-{name}.pt"
        if not path.exists():
            cache_directory.mkdir(parents=True, exist_ok=True)
            torch.save(compute_features(inputs), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
        datasets.append(TensorDataset(torch.load(path, mmap=True), targets))
    return Task(nn.Linear(datasets[0].tensors[0].shape[1], 10), *datasets)
