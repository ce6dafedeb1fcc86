"""Real JPEG, and a smooth stand-in for its gradient. Images are (rows, 1 or 3, height, width) on 0 to 255.

The stand-in follows Shin and Song (2017): a coefficient passes more gradient the nearer it is to its next level, so an
attack does not spend its budget on fine detail that the encoder drops.
"""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from unmask.data.jpeg import coefficients_of, encoded, planes_of, tables, to_rgb, to_ycbcr

REACH = 4.0  # a coefficient can cross steps of about this size wherever it lies


def round_trip(images: Tensor, quality: int) -> Tensor:
    pixels = images.round().to("cpu", torch.uint8).permute(0, 2, 3, 1).squeeze(3).contiguous().numpy()
    decoded = np.stack([np.atleast_3d(np.asarray(encoded(Image.fromarray(image), quality))) for image in pixels])
    return torch.from_numpy(decoded).permute(0, 3, 1, 2).to(images.device).contiguous()


def smoothed(images: Tensor, quality: int) -> Tensor:
    (height, width), (luma_steps, chroma_steps) = images.shape[2:], tables(quality).to(images)
    centred = F.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate") - 128
    if images.shape[1] == 1:
        return _quantised(centred, luma_steps)[..., :height, :width] + 128
    planes = to_ycbcr(centred)
    chroma = F.interpolate(_quantised(F.avg_pool2d(planes[:, 1:], 2), chroma_steps), scale_factor=2, mode="bilinear")
    planes = torch.cat([_quantised(planes[:, :1], luma_steps), chroma], 1)
    return to_rgb(planes)[..., :height, :width] + 128


def soft_round(levels: Tensor, steps: Tensor) -> Tensor:
    """A staircase under Gaussian noise, to its first harmonic. `steps` is its levels' spacing on 0 to 255."""
    return levels - torch.exp(-((REACH / steps) ** 2)) * torch.sin(2 * math.pi * levels) / (2 * math.pi)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    return planes_of(steps * soft_round(coefficients_of(planes) / steps, steps))
