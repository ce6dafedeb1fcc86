"""The arithmetic of JPEG: its colour space, its block DCT, and an encoder's tables."""

import io
import math
from functools import cache

import torch
from PIL import Image
from torch import Tensor

with torch.inference_mode(False):
    _TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])  # JFIF
    _TO_RGB = _TO_YCBCR.inverse()
    _COSINES = torch.cos((2 * torch.arange(8) + 1) * torch.arange(8)[:, None] * math.pi / 16)
    _DCT = _COSINES / _COSINES.norm(dim=1, keepdim=True)


def to_ycbcr(images: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", _TO_YCBCR.to(images), images)


def to_rgb(planes: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", _TO_RGB.to(planes), planes)


def coefficients_of(planes: Tensor) -> Tensor:
    """The DCT of each block: (rows, planes, height, width) -> (rows, planes, blocks down, blocks across, 8, 8)"""
    dct = _DCT.to(planes)
    coefficients: Tensor = dct @ planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4) @ dct.T
    return coefficients


def planes_of(coefficients: Tensor) -> Tensor:
    dct = _DCT.to(coefficients)
    blocks: Tensor = dct.T @ coefficients @ dct
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)


def encoded(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@cache
def tables(quality: int) -> Tensor:
    """Pillow's quantisation tables for luma and chroma. At quality 50 they are the standard's."""
    steps = encoded(Image.new("RGB", (8, 8)), quality).quantization  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        return torch.tensor([steps[0], steps[1]], dtype=torch.float32).view(2, 8, 8)
