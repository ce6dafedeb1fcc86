"""A smooth warp."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.threats.distortions.base import Distortion
from unmask.threats.images import Shape

BLUR = 3 / 224  # of the shorter side


@dataclass(frozen=True)
class Elastic(Distortion):
    """Each pixel is fetched from up to `eps` pixels away along each axis, by a field that is smoothed first."""

    name, symbol, unit, bounds_variable = "elastic", "Elastic", "pixels", True

    def variables(self, shape: Shape) -> int:
        return 2 * shape.height * shape.width

    def apply(self, variable: Tensor, size: Tensor, *prepared: Tensor) -> Tensor:
        (images,) = prepared
        height, width = images.shape[2:]
        down, across = (_blur(side, BLUR * min(height, width)).to(variable) for side in (height, width))
        field = down @ variable.reshape(-1, 2, height, width) @ across.T
        rows, columns = (torch.arange(side, device=variable.device) + 0.5 for side in (height, width))
        places = torch.stack([(columns + field[:, 0]) / width, (rows[:, None] + field[:, 1]) / height], 3)
        return F.grid_sample(images, 2 * places - 1, align_corners=False)


def _blur(side: int, deviation: float) -> Tensor:
    """A Gaussian along one axis as a matrix, reflected at the edges."""
    offsets = torch.arange(-(reach := min(side - 1, math.ceil(4 * deviation))), reach + 1)
    weights = (-0.5 * (offsets / deviation) ** 2).softmax(0)
    sources = side - 1 - (side - 1 - (torch.arange(side)[:, None] + offsets).abs()).abs()
    return torch.zeros(side, side).scatter_add_(1, sources, weights.expand(side, -1))
