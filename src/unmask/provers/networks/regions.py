"""The inputs that an attacker can reach from one row, as `centre + scale * point`. Points are columns."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from unmask.threats import L2, Linf, Threat
from unmask.threats.space import Space

TINY = 1e-30
NEWTON_STEPS = 4


class InputRegion(ABC):
    centre: Tensor
    scale: Tensor

    def __init__(self, x: Tensor, radius: float, space: Space) -> None:
        self.lower = torch.maximum(x.double() - radius, space.lower.double())
        self.upper = torch.minimum(x.double() + radius, space.upper.double())

    @abstractmethod
    def lowest(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """A lower bound on each column's linear function of the point, and a point that reaches it or nearly does."""

    @abstractmethod
    def descended(self, points: Tensor, gradients: Tensor, step: float) -> Tensor:
        """The points after a step against the gradients, of this share of the budget."""

    def inputs(self, points: Tensor) -> Tensor:
        return (self.centre + self.scale * points.T.double()).clamp(self.lower, self.upper)


class Box(InputRegion):
    """An L∞ ball within the bounds."""

    def __init__(self, x: Tensor, radius: float, space: Space) -> None:
        super().__init__(x, radius, space)
        self.centre, self.scale = (self.lower + self.upper) / 2, (self.upper - self.lower) / 2

    def lowest(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        points = coefficients.sign().neg_()
        return (coefficients * points).sum(0), points

    def descended(self, points: Tensor, gradients: Tensor, step: float) -> Tensor:
        return points.sub(gradients.sign(), alpha=step).clamp_(-1, 1)


class Ball(InputRegion):
    """An L2 ball within the bounds."""

    def __init__(self, x: Tensor, radius: float, space: Space) -> None:
        super().__init__(x, radius, space)
        self.centre, self.scale = x.double(), torch.full_like(self.lower, max(radius, TINY))
        self.down, self.up = (((side - self.centre) / self.scale)[:, None] for side in (self.lower, self.upper))

    def lowest(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        # With a multiplier 1 / t on the ball the least point is clip(−t·coefficients), and every t > 0 gives a bound.
        down, up, length = self.down.to(coefficients), self.up.to(coefficients), _length(coefficients)
        directions, t = -coefficients / length, torch.ones_like(length)
        for _ in range(NEWTON_STEPS):
            points = (unclipped := directions * t).clamp(down, up)
            free = (directions * (points == unclipped)).square().sum(0)
            t = (t.square() + (1 - points.square().sum(0)) / free.clamp(min=TINY)).clamp(1, 1e12).sqrt()
        points = (directions * t).clamp(down, up)
        bounds = (coefficients * points).sum(0) + length / t * (points.square().sum(0) - 1) / 2
        return bounds, points / _length(points).clamp(min=1)

    def descended(self, points: Tensor, gradients: Tensor, step: float) -> Tensor:
        down, up = self.down.to(points), self.up.to(points)
        free = gradients * ((gradients > 0) & (points > down) | (gradients < 0) & (points < up))
        moved = (points - step * free / _length(free)).clamp(down, up)
        return moved / _length(moved).clamp(min=1)


def _length(columns: Tensor) -> Tensor:
    return columns.square().sum(0).sqrt().clamp(min=TINY)


REGIONS: dict[type[Threat], type[InputRegion]] = {Linf: Box, L2: Ball}
