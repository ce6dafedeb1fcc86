"""Fog from the diamond-square algorithm, with its random offsets as the variable."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.threats.distortions.base import Distortion, stretched
from unmask.threats.images import Shape
from unmask.threats.space import Region

MARGIN = 16  # pixels that are cropped, since the grid wraps and its corner is fixed


def _levels(height: int, width: int) -> int:
    return math.ceil(math.log2(max(height, width) + 2 * MARGIN))


@dataclass(frozen=True)
class Fog(Distortion):
    """Adds fog of strength `eps`, in the units of the model's input, and scales the image back into range."""

    name, symbol, entries = "fog", "Fog", (0, 1)
    first_step = 0.3
    at_rest = "brightens each channel until its brightest pixel is white"

    def variables(self, shape: Shape) -> int:
        return int(4 ** _levels(shape.height, shape.width)) - 1

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return region.uniform(generator).abs_()

    def apply(self, variable: Tensor, size: Tensor, *prepared: Tensor) -> Tensor:
        (images,), grid = prepared, variable.new_zeros(len(variable), 1, 1)
        height, width = images.shape[2:]
        sides = [2**level for level in range(_levels(height, width))]
        for side, offsets in zip(sides, (2 * variable - 1).split([3 * side**2 for side in sides], 1), strict=True):
            offsets = offsets.reshape(-1, 3, side, side) / side
            sideways, upright = grid + grid.roll(-1, 2), grid + grid.roll(-1, 1)
            centres = (sideways + sideways.roll(-1, 1)) / 4 + offsets[:, 0]
            tops = (sideways + centres + centres.roll(1, 1)) / 4 + offsets[:, 1]
            lefts = (upright + centres + centres.roll(1, 2)) / 4 + offsets[:, 2]
            cells = torch.stack([torch.stack([grid, tops], 3), torch.stack([lefts, centres], 3)], 2)
            grid = cells.view(-1, 2 * side, 2 * side)
        fog = stretched(grid)[:, None, MARGIN : MARGIN + height, MARGIN : MARGIN + width]
        return (images + size * fog) / (images.amax((2, 3), keepdim=True) + size).clamp(min=1e-20)
