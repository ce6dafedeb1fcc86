"""Gabor noise: a map of impulses, each of which spreads as a small wave."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.threats.distortions.base import Distortion, stretched
from unmask.threats.images import Shape
from unmask.threats.space import Region

SIDE = 23
MOST_ORIENTATIONS = 10
DENSITY = 1 / 14
FAINT = 0.01  # the noise is the same at any scale of the map, and small steps can soon outweigh a faint start


@dataclass(frozen=True)
class Gabor(Distortion):
    """Adds a pattern of waves between 0 and `eps`, in the units of the model's input, to every channel."""

    name, symbol, entries = "gabor", "Gabor", (-1, 1)
    parameters = 4  # the number of orientations, the width, the frequency and the angle
    first_step = 0.1

    def variables(self, shape: Shape) -> int:
        return shape.height * shape.width

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return FAINT * region.uniform(generator) * (region.uniform(generator).abs_() < DENSITY)

    def prepared(self, images: Tensor, parameters: Tensor) -> tuple[Tensor, ...]:
        count, width, frequency, angle = parameters.T[..., None, None, None]
        count = (1 + MOST_ORIENTATIONS * count).floor().clamp(max=MOST_ORIENTATIONS)
        turns = torch.arange(MOST_ORIENTATIONS).to(images)[:, None, None]
        across = torch.linspace(-0.5, 0.5, SIDE).to(images)
        angles = math.pi * (angle + turns / count)
        along = across * angles.cos() + across[:, None] * angles.sin()
        waves = (torch.cos(2 * math.pi * (3 + 2.75 * frequency) * along) * (turns < count)).sum(1, keepdim=True)
        kernels = waves * torch.exp(-(across**2 + across[:, None] ** 2) / (2 * (0.101 + 0.3 * width) ** 2))
        return images, torch.fft.rfft2(kernels, _canvas(images))

    def apply(self, variable: Tensor, size: Tensor, *prepared: Tensor) -> Tensor:
        (images, kernels), edge = prepared, SIDE // 2
        height, width = images.shape[2:]
        spectrum = torch.fft.rfft2(variable.reshape(-1, 1, height, width), _canvas(images)) * kernels
        noise = torch.fft.irfft2(spectrum, _canvas(images))[..., edge : edge + height, edge : edge + width]
        centred = noise - noise.detach().mean((2, 3), keepdim=True)
        contrast = centred.detach().abs()
        contrast = contrast / contrast.amax((2, 3), keepdim=True).clamp(min=1e-20)
        return images + size * stretched(centred / (0.001 + contrast), detach=True)


def _canvas(images: Tensor) -> list[int]:
    """The size of the FFT: a multiple of 8, for speed, and wide enough that no wave wraps round into the image."""
    return [8 * math.ceil(max(SIDE, side + SIDE // 2) / 8) for side in images.shape[2:]]
