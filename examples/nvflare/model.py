"""A digit classifier with BatchNorm and a frozen first layer."""

import torch
from torch import nn


class Network(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)  # NVFlare's server builds its own instance
        self.extend([nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)])
        self[0].requires_grad_(False)
