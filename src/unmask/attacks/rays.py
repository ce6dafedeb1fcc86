"""RayS (Chen and Gu 2020): flip blocks of signs, and keep a flip that brings the boundary nearer."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch

PRECISION = 1e-3  # of a radius


@dataclass(frozen=True, kw_only=True)
class RayS(Search):
    """Needs labels only."""

    name, rule, access, minimal = "rays", "sign flips in ever smaller blocks, with bisection", "labels", True
    norms = ("linf",)

    queries: int = 10_000

    def search(self, batch: SearchBatch) -> None:
        space = batch.region.space
        signs = torch.ones_like(batch.region.x)
        if batch.start is not None:
            signs = signs.copysign(batch.start)
        state = batch.track(signs=signs, radius=torch.full_like(batch.region.radius, space.span))
        state.idle = torch.zeros_like(batch.rows)
        for _, block in zip(batch.steps(self.queries), _blocks(space.features), strict=False):
            flipped = state.signs.clone()
            flipped[:, block] *= -1
            # Asking for a gain at once saves the bisection of flips that change nothing.
            nearer = state.radius * torch.where(batch.best.won, 1 - PRECISION, 1)[:, None]
            lanes = batch.evaluate(flipped * nearer)[1].nonzero()[:, 0]
            state.idle += 1
            state.signs[lanes], state.radius[lanes], state.idle[lanes] = flipped[lanes], nearer[lanes], 0
            self._shorten(batch, state.signs, state.radius, lanes)
            every_flip_failed = state.idle > 4 * space.features
            batch.retire((batch.best.forward >= self.queries) | every_flip_failed)

    def _shorten(self, batch: SearchBatch, signs: torch.Tensor, radius: torch.Tensor, lanes: torch.Tensor) -> None:
        """Bisects the radius. Most flips gain little, so the first probes lie just below it, until one fails."""
        low, reach = torch.zeros_like(radius), 4 * PRECISION
        while len(lanes := lanes[batch.best.forward[lanes] < self.queries]):
            high = radius[lanes]
            middle = torch.maximum((low[lanes] + high) / 2, high * (1 - reach))
            wins = batch.evaluate(signs[lanes] * middle, lanes)[1][:, None]
            radius[lanes], low[lanes] = torch.where(wins, middle, high), torch.where(wins, low[lanes], middle)
            gap = (radius - low)[lanes, 0]
            lanes = lanes[(gap > 2 * PRECISION * radius[lanes, 0]) & (gap > 1e-7 * batch.region.space.span)]
            reach = min(1, 4 * reach)


def _blocks(features: int) -> Iterator[slice]:
    yield slice(0, 0)  # the first signs as they are
    for level in itertools.cycle(range(math.ceil(math.log2(features)) + 1)):
        size = math.ceil(features / 2**level)
        yield from (slice(start, start + size) for start in range(0, features, size))
