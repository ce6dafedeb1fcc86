"""The defence that `unmask demo` audits: it rounds each pixel to one of 17 levels before a small network."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


class RoundingDefence(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = torch.round(x * 16) / 16
        scores: Tensor = self.network(x)
        return scores


def defended() -> nn.Module:
    model = RoundingDefence()
    with np.load(Path(__file__).with_name("weights.npz")) as weights:
        model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights})
    return model.eval()
