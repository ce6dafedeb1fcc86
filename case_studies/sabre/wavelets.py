"""PyWavelets' 2-D transform with symmetric padding, made differentiable.

One level along one axis is linear, so PyWavelets gives its matrix by transforming the identity.
"""

import math
from functools import cache

import numpy as np
import pywt
import torch
from torch import Tensor

Details = list[Tensor]  # finest level first; each is (..., 3, height, width)


def level_count(height: int, width: int) -> int:
    return math.ceil(math.sqrt(math.log(1 + height * width)))


@cache
def _matrices(wavelet: str, length: int) -> tuple[Tensor, ...]:
    """Low-pass and high-pass analysis, then synthesis, for row vectors."""
    low, high = pywt.dwt(np.eye(length), wavelet, "symmetric")
    unit = np.eye(low.shape[1])
    back = [pywt.idwt(*pair, wavelet, "symmetric")[:, :length] for pair in ((unit, None), (None, unit))]
    return tuple(torch.tensor(matrix, dtype=torch.float32) for matrix in (low, high, *back))


class Transform:
    def __init__(self, wavelet: str, side: int) -> None:
        self.levels = []
        for _ in range(level_count(side, side)):
            self.levels.append(_matrices(wavelet, side))
            side = self.levels[-1][0].shape[1]

    def split(self, x: Tensor) -> tuple[Tensor, Details]:
        details = []
        for low, high, _, _ in self.levels:
            smooth, sharp = x @ low, x @ high
            details.append(torch.stack([high.T @ smooth, low.T @ sharp, high.T @ sharp], -3))
            x = low.T @ smooth
        return x, details

    def bands(self, approximation: Tensor, details: Details) -> Tensor:
        """Each subband rebuilt alone, the approximation first: (..., 3·levels + 1, side, side)."""
        images = approximation.unsqueeze(-3)
        for (_, _, low, high), detail in zip(self.levels[::-1], details[::-1], strict=True):
            horizontal, vertical, diagonal = detail.unbind(-3)
            own = torch.stack([high.T @ horizontal @ low, low.T @ vertical @ high, high.T @ diagonal @ high], -3)
            images = torch.cat([low.T @ images @ low, own], -3)
        return images

    def join(self, approximation: Tensor, details: Details) -> Tensor:
        for (_, _, low, high), detail in zip(self.levels[::-1], details[::-1], strict=True):
            horizontal, vertical, diagonal = detail.unbind(-3)
            approximation = (low.T @ approximation + high.T @ horizontal) @ low + (
                low.T @ vertical + high.T @ diagonal
            ) @ high
        return approximation
