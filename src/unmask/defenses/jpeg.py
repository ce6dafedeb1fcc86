"""Real JPEG, and a smooth likeness of it for gradients. Images are (rows, 1 or 3, height, width) on 0 to 255.

The likeness follows Shin and Song (2017): a coefficient passes more gradient the nearer it is to its next level, so an
attack does not spend its budget on fine detail that the encoder drops.
"""

import io
import math
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

_TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])  # JFIF
_COSINES = torch.cos((2 * torch.arange(8) + 1) * torch.arange(8)[:, None] * math.pi / 16)
_DCT = _COSINES / _COSINES.norm(dim=1, keepdim=True)
REACH = 4.0  # a coefficient can cross steps of about this size wherever it lies


def round_trip(images: Tensor, quality: int) -> Tensor:
    pixels = images.round().to("cpu", torch.uint8).permute(0, 2, 3, 1).squeeze(3).contiguous().numpy()
    decoded = np.stack([np.atleast_3d(np.asarray(_encoded(Image.fromarray(image), quality))) for image in pixels])
    return torch.from_numpy(decoded).permute(0, 3, 1, 2).to(images.device).contiguous()


def smoothed(images: Tensor, quality: int) -> Tensor:
    (height, width), (luma_steps, chroma_steps) = images.shape[2:], _steps(quality).to(images)
    centred = F.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate") - 128
    if images.shape[1] == 1:
        return _quantised(centred, luma_steps)[..., :height, :width] + 128
    planes = torch.einsum("oc,nchw->nohw", _TO_YCBCR.to(images), centred)
    chroma = F.interpolate(_quantised(F.avg_pool2d(planes[:, 1:], 2), chroma_steps), scale_factor=2, mode="bilinear")
    planes = torch.cat([_quantised(planes[:, :1], luma_steps), chroma], 1)
    return torch.einsum("oc,nchw->nohw", _TO_YCBCR.inverse().to(images), planes)[..., :height, :width] + 128


def soft_round(levels: Tensor, steps: Tensor) -> Tensor:
    """A staircase under Gaussian noise, to its first harmonic. `steps` is its levels' spacing on 0 to 255."""
    return levels - torch.exp(-((REACH / steps) ** 2)) * torch.sin(2 * math.pi * levels) / (2 * math.pi)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    dct = _DCT.to(planes)
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    coefficients = dct @ blocks @ dct.T
    coefficients = steps * soft_round(coefficients / steps, steps)
    restored: Tensor = dct.T @ coefficients @ dct
    return restored.transpose(3, 4).reshape_as(planes)


def _encoded(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@cache
def _steps(quality: int) -> Tensor:
    """The encoder's own tables, for luma and chroma."""
    tables = _encoded(Image.new("RGB", (8, 8)), quality).quantization  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        return torch.tensor([tables[0], tables[1]], dtype=torch.float32).view(2, 8, 8)
