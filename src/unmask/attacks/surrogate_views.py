"""Views of the models that an attacker has in place of the audited one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.targets.base import Objective, Target, View
from unmask.threats import Space
from unmask.threats.lp import unit

Gradient = tuple[Tensor, Tensor, Tensor]

LEAST_SIDE = 16  # of a picture that is worth moving
ZOOM, SHIFT = 0.15, 0.08  # as shares of a side, either way
BLUR = 1 / 200  # of a side, the width over which a gradient is averaged
NOISE = 0.02  # of the input's range


class Ensemble(View):
    """Several surrogates as one (Liu et al. 2017). Each has the same say in a gradient, whatever its scale."""

    def __init__(self, members: Sequence[Target]) -> None:
        super().__init__(members[0])
        self.members = members

    def scores(self, x: Tensor) -> Tensor:
        scale = [self.typical_gap / member.typical_gap if member.typical_gap else 1 for member in self.members]
        return torch.stack([each * member.scores(x) for each, member in zip(scale, self.members, strict=True)]).mean(0)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        scores, values, gradients = zip(*(member.gradient(x, objective) for member in self.members), strict=True)
        gradient = torch.stack([unit(each.nan_to_num(0, 0, 0)) for each in gradients]).mean(0)
        return torch.stack(scores).mean(0), torch.stack(values).mean(0), gradient


class Varied(View):
    """A surrogate's gradient at a randomly changed input, which keeps what other models share of it.

    Every row gets noise. A picture is also zoomed and shifted (Xie et al. 2019), and its gradient blurred (Dong et al.
    2019), since the audited model may resize it or look at other pixels.
    """

    def __init__(self, base: Target, space: Space, generator: torch.Generator) -> None:
        super().__init__(base)
        self.space, self.generator = space, generator
        self.sides = [axis for axis, size in enumerate(space.shape, 1) if size >= LEAST_SIDE]

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        noise = torch.empty_like(x).normal_(0, NOISE, generator=self.generator) * self.space.width
        if len(self.sides) != 2:
            return self.base.gradient(self.space.clip(x + noise), objective)
        moved, pull_back = torch.func.vjp(self._moved, x)[:2]
        scores, values, gradient = self.base.gradient(self.space.clip(moved + noise), objective)
        return scores, values, self._blurred(pull_back(gradient)[0])

    def _moved(self, x: Tensor) -> Tensor:
        """By products with a matrix for each side, whose backward pass repeats exactly on any device."""
        zoom, *shifts = x.new_empty(3, len(x), 1, 1).uniform_(-1, 1, generator=self.generator)
        pictures: Tensor = x.unflatten(1, self.space.shape)
        for axis, shift in zip(self.sides, shifts, strict=True):
            size = pictures.shape[axis]
            places = torch.arange(size).to(x) - (size - 1) / 2
            read = (places[:, None] * (1 + ZOOM * zoom) + SHIFT * size * shift).clamp(places[0], places[-1])
            pictures = _mixed(pictures, axis, (1 - (read - places).abs()).clamp(min=0))
        return pictures.flatten(1)

    def _blurred(self, gradient: Tensor) -> Tensor:
        pictures: Tensor = gradient.unflatten(1, self.space.shape)
        for axis in self.sides:
            places = torch.arange(pictures.shape[axis]).to(gradient)
            weights = ((places[:, None] - places) / (BLUR * len(places))).square().mul(-0.5).exp()
            pictures = _mixed(pictures, axis, F.normalize(F.threshold(weights, 1e-4, 0), p=1)[None])
        return pictures.flatten(1)


def _mixed(pictures: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Each place along an axis becomes a weighted sum of all. `weights` is (rows or 1, places, places)."""
    lines = pictures.movedim(axis, 1)
    return (weights @ lines.flatten(2)).view_as(lines).movedim(1, axis)
