"""A change to an image's JPEG coefficients, in half steps of quality 50. Nothing is rounded."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.data import jpeg
from unmask.threats.distortions.base import Distortion
from unmask.threats.images import Shape
from unmask.threats.lp import L1, L2

QUALITY = 50


def _padded(channels: int, height: int, width: int) -> tuple[int, int]:
    block = 8 if channels == 1 else 16
    return height + -height % block, width + -width % block


def _doubled(planes: Tensor) -> Tensor:
    return planes.repeat_interleave(2, 2).repeat_interleave(2, 3)


class _Jpeg(Distortion):
    unit, bounds_variable, at_rest = "half steps of JPEG's coefficients", True, "halves the resolution of colour"
    first_step = 1.0

    def variables(self, shape: Shape) -> int:
        height, width = _padded(*shape)
        return height * width * (2 if shape.channels == 1 else 3) // 2

    def prepared(self, images: Tensor, parameters: Tensor) -> tuple[Tensor, ...]:
        """Subsamples the colour of the images once. The transforms are linear, so the variable is added after."""
        channels, height, width = images.shape[1:]
        if channels == 1:
            return (images,)
        planes = jpeg.to_ycbcr(F.pad(images, (0, width % 2, 0, height % 2), mode="replicate"))
        planes = torch.cat([planes[:, :1], _doubled(F.avg_pool2d(planes[:, 1:], 2))], 1)
        return (jpeg.to_rgb(planes)[..., :height, :width],)

    def apply(self, variable: Tensor, size: Tensor, *prepared: Tensor) -> Tensor:
        (images,), steps = prepared, jpeg.tables(QUALITY).to(variable) / (2 * 255)
        rows, channels, height, width = images.shape
        down, across = (side // 8 for side in _padded(channels, height, width))
        luma, chroma = variable.tensor_split([64 * down * across], 1)
        change = jpeg.planes_of(luma.reshape(rows, 1, down, across, 8, 8) * steps[0])
        if channels == 3:
            chroma = jpeg.planes_of(chroma.reshape(rows, 2, down // 2, across // 2, 8, 8) * steps[1])
            change = jpeg.to_rgb(torch.cat([change, _doubled(chroma)], 1))
        return images + change[..., :height, :width]


@dataclass(frozen=True)
class JpegLinf(_Jpeg):
    """No JPEG coefficient changes by more than `eps` half steps."""

    name, symbol = "jpeg-linf", "JPEG-L∞"


@dataclass(frozen=True)
class JpegL2(_Jpeg):
    """The change of the JPEG coefficients has Euclidean length at most `eps`, and no entry above 2."""

    name, symbol, ball, entries = "jpeg-l2", "JPEG-L2", L2(1), (-2, 2)


@dataclass(frozen=True)
class JpegL1(_Jpeg):
    """The changes of the JPEG coefficients sum to at most `eps`, and none is above 2."""

    name, symbol, ball, entries = "jpeg-l1", "JPEG-L1", L1(1), (-2, 2)
