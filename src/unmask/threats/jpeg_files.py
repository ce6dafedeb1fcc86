"""L∞ and L2 for a service that takes only JPEG files.

A JPEG file does not decode to the pixels that were put in. So an example's size is that of its pixels or of its decoded
file, whichever is larger, and searches leave room in the budget for the difference.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unmask.data.uploads import jpeg_error
from unmask.errors import InputError
from unmask.threats.arrays import Norm
from unmask.threats.lp import L2, Linf
from unmask.threats.space import Region, Space

ERROR_VARIANCE = 0.1  # of a decoded value, in levels; rounding each coefficient gives 1/12


@dataclass(frozen=True)
class InJpegFile(Norm):
    shape: tuple[int, ...] = field(default=(), kw_only=True)
    bounds: tuple[float, float] = field(default=(0, 1), kw_only=True)

    @abstractmethod
    def room(self, eps: Any) -> Any:
        """How large a change of the pixels may be if its file is to stay within `eps`. It may be negative."""

    @abstractmethod
    def with_whole_room(self) -> Self:
        """The wider threat whose searches change the pixels by all of this budget, as a tuned file can."""

    @property
    def level(self) -> float:
        return (self.bounds[1] - self.bounds[0]) / 255

    def placed_in(self, space: Space) -> Self:
        placed = replace(self, shape=space.shape, bounds=space.extent)
        if self.eps and placed.room(self.eps) < 0.999 * placed.level:
            raise InputError(
                f"a JPEG file decodes about one level away from its pixels, which uses up a budget of {self.eps:.3g}: "
                'raise eps, or set request.image_type = "png"'
            )
        return placed

    def measure(self, codes: Tensor, x: Tensor, space: Space) -> Tensor:
        rows = codes.detach().nan_to_num().cpu().numpy().reshape(len(codes), *self.shape)
        error = torch.as_tensor(np.array([jpeg_error(row, self.bounds) for row in rows]), device=codes.device)
        decoded = codes.double() + self.level * error.reshape(codes.shape)
        return torch.maximum(super().measure(codes, x, space), super().measure(decoded, x, space))

    def opening(
        self, space: Space, x: Tensor, eps: Tensor | float, generator: torch.Generator, start: Tensor | None = None
    ) -> tuple[Region, Tensor | None]:
        return space.around(x, self.room(torch.as_tensor(eps, dtype=torch.float64)).clamp(min=0)), start

    def settle(self, codes: Tensor, x: Tensor, eps: float, space: Space) -> Tensor:
        region = space.around(x, max(0.0, float(self.room(eps))))
        over = self.measure(stored := space.storable(codes), x, space) > self.limit(eps, space)
        return torch.where(over[:, None], space.storable(self.render(self.project(codes - x, region), region)), stored)


@dataclass(frozen=True)
class LinfInJpegFile(InJpegFile, Linf):
    def room(self, eps: Any) -> Any:
        return eps - self.level

    def with_whole_room(self) -> Self:
        return replace(self, eps=self.eps + self.level)


@dataclass(frozen=True)
class L2InJpegFile(InJpegFile, L2):
    def room(self, eps: Any) -> Any:
        """The file's error is all but orthogonal to the change. Their product adds less than one more level."""
        left = eps**2 - self._error**2
        return (left * (left > 0)) ** 0.5 - self.level

    def with_whole_room(self) -> Self:
        return replace(self, eps=math.hypot(self.eps + self.level, self._error))

    @property
    def _error(self) -> float:
        return math.sqrt(ERROR_VARIANCE * math.prod(self.shape)) * self.level


def in_jpeg_file(threat: Any) -> InJpegFile:
    kinds = {Linf: LinfInJpegFile, L2: L2InJpegFile}
    if type(threat) not in kinds:
        raise InputError(
            "a JPEG file changes many pixels a little, for which only linf and l2 leave room: choose one of those, or "
            'set request.image_type = "png"'
        )
    return kinds[type(threat)](threat.eps)
