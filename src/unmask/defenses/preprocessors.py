"""Stages that change the input. Images are (rows, channels, height, width), or grey without the channel axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.data.images import Bounds
from unmask.defenses import jpeg
from unmask.defenses.stage import Between, InputStage, called
from unmask.errors import InputError, ShapeRefused, whole_number
from unmask.targets.traits import sound


@dataclass(frozen=True)
class JPEG(InputStage):
    """Encode and decode each image with Pillow."""

    name, rounds_input = "jpeg", True

    quality: Annotated[int, Between(1, 100)] = 75

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        real, smooth = partial(jpeg.round_trip, quality=self.quality), partial(jpeg.smoothed, quality=self.quality)
        return _on_levels(_planes(x, self.name, colour=True), bounds, 255, real, smooth).reshape_as(x)


@dataclass(frozen=True)
class BitDepth(InputStage):
    """Round the input to 2 ** `bits` even levels between the bounds."""

    name, rounds_input = "bit-depth", True

    bits: Annotated[int, Between(1, 16)] = 4

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        top = 2**self.bits - 1
        return _on_levels(x, bounds, top, torch.round, lambda levels: jpeg.soft_round(levels, torch.tensor(255 / top)))


@dataclass(frozen=True)
class Resize(InputStage):
    """Resize each image to a square or to (height, width), with Pillow's bilinear filter."""

    name = "resize"

    size: int | Sequence[int]

    def check(self) -> None:
        if len(self._sides()) != 2:
            raise InputError(f"size of resize is {self.size!r}: give one side, or height and width")

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        resized = sound(partial(F.interpolate, mode="bilinear", antialias=True))(_planes(x, self.name), self._sides())
        return resized.reshape(*x.shape[:-2], *self._sides())

    def _sides(self) -> list[int]:
        sides = self.size if isinstance(self.size, list | tuple) else [self.size] * 2
        return [whole_number("size of resize", side, 1) for side in sides]


@dataclass(frozen=True)
class MedianSmoothing(InputStage):
    """Filter each channel as `scipy.ndimage.median_filter` does with mode="nearest"."""

    name = "median-smoothing"

    size: Annotated[int, Between(1)] = 3

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        padded = F.pad(_planes(x, self.name), 2 * [self.size // 2, (self.size - 1) // 2], mode="replicate")
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1).flatten(4)
        return -(-windows).median(4).values.reshape_as(x)  # of two middle values torch takes the lower


@dataclass(frozen=True)
class GaussianNoise(InputStage):
    """Add Gaussian noise to the input. `sigma` is in the input's units."""

    name = "noise"

    sigma: Annotated[float, Between(0)]

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        return x + self.sigma * torch.randn(x.shape, dtype=x.dtype, device=x.device)


@dataclass(frozen=True)
class Preprocessor(InputStage):
    """Apply your own function to each batch of inputs."""

    name = "preprocessor"

    function: Callable[[Tensor], Any]

    def apply(self, x: Tensor, bounds: Bounds) -> Tensor:
        return called(self.function, x).to(x.dtype)


def _planes(x: Tensor, stage: str, *, colour: bool = False) -> Tensor:
    planes = x[:, None] if x.ndim == 3 else x
    channels_last = x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4
    if planes.ndim != 4 or channels_last or (colour and planes.shape[1] not in (1, 3)):
        raise ShapeRefused(f"{stage} got rows of shape {tuple(x.shape[1:])}: give images as (channels, height, width)")
    return planes


@sound
def _on_levels(
    x: Tensor, bounds: Bounds, top: int, real: Callable[[Tensor], Tensor], smooth: Callable[[Tensor], Tensor]
) -> Tensor:
    """The value of `real` and the gradient of `smooth`, both on levels from 0 to `top`."""
    low, width = bounds[0], bounds[1] - bounds[0]
    levels = (x - low) * (top / width)
    output = real(levels.detach().clamp(0, top)).to(x.dtype)
    if levels.requires_grad:
        stand_in = smooth(levels)
        output = output + (stand_in - stand_in.detach())
    return low + output * width / top
