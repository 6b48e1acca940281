"""A small U-Net that finds an ellipse in a noisy image, with its own training function and a pooled Dice score."""

import torch
from torch import nn
from torch.nn import functional

from secagg.fl import Task
from secagg.fl.metrics import Dice

SIMULATED_SITE_COUNT = 3
IMAGE_SIZE = 32


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.encoder = create_block(1, width)
        self.bottleneck = nn.Sequential(nn.MaxPool2d(2), create_block(width, 2 * width), nn.Upsample(scale_factor=2))
        head = nn.Conv2d(width, 1, 1)
        # The features are not negative, so with random signs no pixel may get a positive logit in the first rounds.
        nn.init.constant_(head.weight, 2 / width)
        nn.init.constant_(head.bias, -1.5)  # most pixels are background
        self.decoder = nn.Sequential(create_block(3 * width, width), head)

    def forward(self, image):
        features = self.encoder(image)
        return self.decoder(torch.cat([features, self.bottleneck(features)], dim=1))


def create_block(input_width, width):
    return nn.Sequential(nn.Conv2d(input_width, width, 3, padding=1), nn.GroupNorm(2, width), nn.ReLU())


def create_task(site=None, example_count="128"):
    """Return one site's task or, without `site`, a task with data for each simulated site.

    Args:
        site: The index of this site. Each site's images have another noise level, as from another scanner.
        example_count: The number of generated images in each data set.
    """

    def load_data(seed):
        indices = range(SIMULATED_SITE_COUNT) if site is None else [int(site)]
        datasets = [generate_images(int(example_count), 0.3 + 0.2 * index, seed + 2 * index) for index in indices]
        return datasets if site is None else datasets[0]

    model = UNet().to("cuda" if torch.cuda.is_available() else "cpu")
    return Task(model, load_data(0), load_data(1), loss=compute_loss, fit=fit_model, metrics={"dice": Dice()})


def compute_loss(logits, masks):
    """Return the cross-entropy plus each image's soft Dice loss."""
    probabilities = logits.float().sigmoid()
    overlap = (probabilities * masks).sum((1, 2, 3))
    dice = (2 * overlap + 1) / ((probabilities + masks).sum((1, 2, 3)) + 1)
    return functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()


def fit_model(model, training_round):
    """Train with clipped gradients and, on a GPU, in float16."""
    has_gpu = next(model.parameters()).is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), training_round.learning_rate)
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=has_gpu)
    for batch in training_round.batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=has_gpu):
            loss = training_round.compute_loss(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def generate_images(count, noise_level, seed):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, IMAGE_SIZE)] * 2, indexing="ij"))
    rows = []
    for _ in range(count):
        center, radii = torch.rand(2, 2, 1, 1, generator=generator)
        distances = ((pixels - 0.2 - 0.6 * center) / (0.1 + 0.2 * radii)).square().sum(0, keepdim=True)
        mask = (distances < 1).float()
        rows.append({"image": mask + noise_level * torch.randn(mask.shape, generator=generator), "target": mask})
    return rows
