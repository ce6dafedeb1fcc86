"""RayS (Chen and Gu 2020): flip blocks of signs, and keep a flip that brings the boundary nearer."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps

PRECISION = 1e-3  # of a radius


@dataclass(frozen=True, kw_only=True)
class RayS(Search):
    """Needs labels only."""

    name, rule, access, minimal = "rays", "sign flips in ever smaller blocks, with bisection", "labels", True
    norms = ("linf",)

    queries: int = 10_000

    def search(self, batch: SearchBatch) -> Steps[None]:
        space = batch.region.space
        state = batch.track(signs=torch.ones_like(batch.region.x))
        state.radius = torch.full_like(batch.region.radius, space.span)
        state.idle = torch.zeros_like(batch.rows)
        for _, block in zip(batch.steps(self.queries), _ever_smaller_blocks(space.features), strict=False):
            flipped = state.signs.clone()
            flipped[:, block] *= -1
            # Asking for a gain at once saves the bisection of flips that change nothing.
            nearer = state.radius * (1 - batch.best.won[:, None] * PRECISION)
            _, wins = yield from batch.evaluate(flipped * nearer)
            lanes = wins.nonzero()[:, 0]
            state.idle += 1
            state.signs[lanes], state.radius[lanes], state.idle[lanes] = flipped[lanes], nearer[lanes], 0
            yield from self._shorten(batch, state.signs, state.radius, lanes)
            every_flip_failed = state.idle > 4 * space.features
            batch.retire((batch.best.forward >= self.queries) | every_flip_failed)

    def _shorten(self, batch: SearchBatch, signs: Tensor, radius: Tensor, lanes: Tensor) -> Steps[None]:
        """Bisects the radius. Most flips gain little, so the first probes lie just below it, until one fails."""
        low, reach = torch.zeros_like(radius), 4 * PRECISION
        while len(lanes := lanes[batch.best.forward[lanes] < self.queries]):
            high = radius[lanes]
            middle = torch.maximum((low[lanes] + high) / 2, high * (1 - reach))
            _, wins = yield from batch.evaluate(signs[lanes] * middle, lanes)
            wins = wins[:, None]
            radius[lanes], low[lanes] = torch.where(wins, middle, high), torch.where(wins, low[lanes], middle)
            gap = (radius - low)[lanes, 0]
            lanes = lanes[(gap > 2 * PRECISION * radius[lanes, 0]) & (gap > 1e-7 * batch.region.space.span)]
            reach = min(4 * reach, 1)


def _ever_smaller_blocks(features: int) -> Iterator[slice]:
    yield slice(0, 0)  # the first signs as they are
    for level in itertools.cycle(range(math.ceil(math.log2(features)) + 1)):
        size = math.ceil(features / 2**level)
        yield from (slice(start, start + size) for start in range(0, features, size))
