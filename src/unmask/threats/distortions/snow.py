"""Snow: seven lattices of flakes, each with its own streak, over a whitened image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.threats.distortions.base import OVER_BOUND, ROUNDING, Distortion
from unmask.threats.images import Shape, shape_of
from unmask.threats.space import Region, Space

OFFSETS = ((0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (2, 0), (3, 0))
STRIDE, REACH = 4, 6  # between flakes, and from a streak's centre to its edge
STAMP = 2 * REACH + STRIDE  # holds a streak at any offset
BLOCK, DENSEST = 8, 0.2
LUMA = (0.2126, 0.7152, 0.0722)


def _lattice(height: int, width: int) -> tuple[int, int]:
    return math.ceil(height / STRIDE), math.ceil(width / STRIDE)


@dataclass(frozen=True)
class Snow(Distortion):
    """Adds streaks of snow, whose full brightness is `eps` times the range from black to white."""

    name, symbol, unit, entries = "snow", "Snow", "shares of the input's range", (1e-9, 1)
    at_rest = "whitens the image"
    parameters = 4 * len(OFFSETS) + 1  # each streak's two lengths, width and blur; and whether all are mirrored
    first_step = 1.0

    def variables(self, shape: Shape) -> int:
        return len(OFFSETS) * math.prod(_lattice(shape.height, shape.width))

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return self.project(region.uniform(generator).abs_().mul_(-5).exp_(), region)

    def project(self, delta: Tensor, region: Region) -> Tensor:
        blocks, counts = _blocks(region.clip(delta), region.space)
        return region.clip(_entries(blocks * (DENSEST / _density(blocks, counts)).clamp(max=1), region.space))

    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        """Steps towards each block's most harmful flakes at full intensity. Sign steps spread the budget thinly."""
        harm, counts = _blocks(gradient / region.clip(delta) ** 3, region.space)
        ranks = harm.argsort(dim=4, descending=True).argsort(dim=4)
        return _entries((DENSEST * counts - ranks).clamp(0, 1) * (harm > 0), region.space) - delta

    def faults(self, codes: Tensor, x: Tensor, space: Space) -> dict[str, Tensor]:
        densest = _density(*_blocks(codes[:, 1 + self.parameters :], space)).flatten(1).amax(1)
        return {OVER_BOUND: super().faults(codes, x, space)[OVER_BOUND] | ~(densest <= DENSEST * (1 + ROUNDING))}

    def prepared(self, images: Tensor, parameters: Tensor) -> tuple[Tensor, ...]:
        weights = images.new_tensor(LUMA)[:, None, None]
        luma = images if images.shape[1] == 1 else (images * weights).sum(1, keepdim=True)
        streaks = _streaks(parameters[:, :-1].reshape(len(images), len(OFFSETS), 4), parameters[:, -1] > 0.5)
        stamps = [
            F.pad(streaks[:, at], (across, STRIDE - 1 - across, down, STRIDE - 1 - down)).flatten(1)
            for at, (down, across) in enumerate(OFFSETS)
        ]
        return 0.75 * images + 0.25 * torch.maximum(images, 1.5 * luma + 0.5), torch.stack(stamps, 2)

    def apply(self, variable: Tensor, size: Tensor, *prepared: Tensor) -> Tensor:
        (whitened, stamps), (height, width) = prepared, prepared[0].shape[2:]
        flakes = variable.reshape(len(variable), len(OFFSETS), -1).square().square()
        canvas = tuple(STRIDE * (count - 1) + STAMP for count in _lattice(height, width))
        snow = F.fold(stamps @ flakes, canvas, STAMP, stride=STRIDE)
        return whitened + size * snow[..., REACH : REACH + height, REACH : REACH + width]


def _blocks(variable: Tensor, space: Space) -> tuple[Tensor, Tensor]:
    """The entries by block, (rows, maps, down, across, entries), and how many of each block's are not padding."""
    down, across = _lattice(*shape_of(space)[1:])
    tall, wide = min(BLOCK, down), min(BLOCK, across)

    def split(maps: Tensor) -> Tensor:
        maps = F.pad(maps, (0, -across % wide, 0, -down % tall))
        return torch.unflatten(maps.unflatten(3, (-1, wide)), 2, (-1, tall)).transpose(3, 4).flatten(4)

    counts = split(variable.new_ones(1, 1, down, across)).sum(4, keepdim=True)
    return split(variable.reshape(len(variable), len(OFFSETS), down, across)), counts


def _entries(blocks: Tensor, space: Space) -> Tensor:
    down, across = _lattice(*shape_of(space)[1:])
    maps = torch.unflatten(blocks, 4, (min(BLOCK, down), -1)).transpose(3, 4).flatten(4).flatten(2, 3)
    return maps[..., :down, :across].flatten(1)


def _density(blocks: Tensor, counts: Tensor) -> Tensor:
    return blocks.sum(4, keepdim=True) / counts


def _streaks(drawn: Tensor, mirrored: Tensor) -> Tensor:
    """Antialiased lines through the centre of a square, slightly blurred."""
    down, across = (2 + 5 * drawn[..., :2]).floor().clamp(max=REACH).movedim(2, 0)[..., None, None]
    across = torch.where(mirrored[:, None, None, None], -across, across)
    width = (1 + 2 * (drawn[..., 2] > 0.6) + 2 * (drawn[..., 2] > 0.9))[..., None, None]
    columns = torch.arange(-REACH, REACH + 1).to(drawn)
    rows = columns[:, None]
    along = ((rows * down + columns * across) / (down**2 + across**2)).clamp(-1, 1)
    lines = ((width + 1) / 2 - torch.hypot(rows - along * down, columns - along * across)).clamp(0, 1)
    side = torch.exp(-0.5 / (0.41 + 0.19 * drawn[..., 3, None, None]) ** 2)
    blur = (side * ((rows - columns).abs() == 1) + (rows == columns)) / (1 + 2 * side)
    return blur @ lines @ blur
