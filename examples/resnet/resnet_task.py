"""Fine-tuning of a pretrained ResNet-18. The first two stages stay frozen, and the rest trains with AdamW."""

from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

from secagg.fl import Task

MODEL_NAME = "hf-hub:timm/resnet18.a1_in1k"
SIMULATED_SITE_COUNT = 3


class Digits(Dataset):
    """A part of the UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), which scikit-learn bundles."""

    def __init__(self, indices, transform):
        digits = load_digits()
        self.images = (digits.images[indices] * 255 / 16).astype("uint8")
        self.labels = digits.target[indices].tolist()
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index]).convert("RGB")), self.labels[index]


def create_task(site=None, directory=None, class_count="10", image_size="64", example_count="250"):
    """Return one site's task or, without `site` and `directory`, a task with data for each simulated site.

    Args:
        site: The index of this site's part of the digits, from 0 to 2.
        directory: Holds train/CLASS/ and test/CLASS/ with images to use instead. Every site needs every class.
        class_count: The number of classes.
        image_size: The height and width to which the images are resized.
        example_count: The number of digits in each data set, up to 299.
    """
    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=int(class_count))
    for layer in (model.conv1, model.bn1, model.layer1, model.layer2):
        layer.requires_grad_(False).eval()
    statistics = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    transform = timm.data.create_transform(int(image_size), crop_pct=1, **statistics)

    def load_data(name, offset):
        if directory:
            return ImageFolder(Path(directory) / name, transform)
        indices = torch.randperm(1797, generator=torch.Generator().manual_seed(0))[offset::2].numpy()
        parts = [indices[index::SIMULATED_SITE_COUNT][: int(example_count)] for index in range(SIMULATED_SITE_COUNT)]
        return [Digits(part, transform) for part in parts] if site is None else Digits(parts[int(site)], transform)

    return Task(model, load_data("train", 0), load_data("test", 1), optimizer=create_optimizer)


def create_optimizer(model, training_round):
    optimizer = torch.optim.AdamW(model.parameters(), training_round.learning_rate, weight_decay=0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, training_round.batch_count)
