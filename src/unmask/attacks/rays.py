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
SHARE_OF_WAY, COARSEST = 0.04, 0.03
# A flip that pays is followed by a bisection, and many do in a run's first queries.
EARLY_QUERIES, EARLY_PER_BLOCK, LATER_PER_BLOCK = 300, 2.5, 1.4


@dataclass(frozen=True, kw_only=True)
class RayS(Search):
    """Needs labels only."""

    name, rule, access, minimal = "rays", "sign flips in ever smaller blocks, with bisection", "labels", True
    norms = ("linf",)

    queries: int = 10_000

    def search(self, batch: SearchBatch) -> Steps[None]:
        space = batch.region.space
        signs, radius = self.beginning(batch)
        state = batch.track(signs=signs, radius=radius)
        state.idle = torch.zeros_like(batch.rows)
        for _, block in zip(batch.steps(self.queries), self.blocks(space.features), strict=False):
            flipped = state.signs.clone()
            flipped[:, block] *= -1
            # Asking for a gain at once saves the bisection of flips that change nothing.
            nearer = state.radius * (1 - batch.best.won[:, None] * self.precision(batch, state.radius))
            _, wins = yield from batch.evaluate(flipped * nearer)
            lanes = wins.nonzero()[:, 0]
            state.idle += 1
            state.signs[lanes], state.radius[lanes], state.idle[lanes] = flipped[lanes], nearer[lanes], 0
            yield from self._shorten(batch, state.signs, state.radius, lanes)
            every_flip_failed = state.idle > 4 * space.features
            batch.retire((batch.best.forward >= self.queries) | every_flip_failed)

    def beginning(self, batch: SearchBatch) -> tuple[Tensor, Tensor]:
        """The first signs and radius."""
        return torch.ones_like(batch.region.x), torch.full_like(batch.region.radius, batch.region.space.span)

    def precision(self, batch: SearchBatch, radius: Tensor) -> Tensor:
        return torch.full_like(radius, PRECISION)

    def blocks(self, features: int) -> Iterator[slice]:
        yield slice(0, 0)  # the first signs as they are
        yield from _ever_smaller_blocks(features)

    def _shorten(self, batch: SearchBatch, signs: Tensor, radius: Tensor, lanes: Tensor) -> Steps[None]:
        """Bisects the radius. Most flips gain little, so the first probes lie just below it, until one fails."""
        low, precision = torch.zeros_like(radius), self.precision(batch, radius)
        reach = 4 * precision
        while len(lanes := lanes[batch.best.forward[lanes] < self.queries]):
            high = radius[lanes]
            middle = torch.maximum((low[lanes] + high) / 2, high * (1 - reach[lanes]))
            _, wins = yield from batch.evaluate(signs[lanes] * middle, lanes)
            wins = wins[:, None]
            radius[lanes], low[lanes] = torch.where(wins, middle, high), torch.where(wins, low[lanes], middle)
            gap = (radius - low)[lanes, 0]
            lanes = lanes[(gap > 2 * (precision * radius)[lanes, 0]) & (gap > 1e-7 * batch.region.space.span)]
            reach = (4 * reach).clamp(max=1)


@dataclass(frozen=True, kw_only=True)
class RayStretch(RayS):
    """RayS that goes on from the batch's start, as if it had spent some queries on getting there."""

    spent: int = 0
    is_exact: bool = True  # else it is only to reach the budget

    def beginning(self, batch: SearchBatch) -> tuple[Tensor, Tensor]:
        signs, radius = super().beginning(batch)
        if batch.start is None:
            return signs, radius
        size = batch.threat.size(batch.start)[:, None]
        # A feature that has not moved was pushed against its bound.
        towards_bound = torch.where(batch.region.down == 0, -signs, signs)
        directions = torch.where(batch.start == 0, towards_bound, batch.start.sign())
        return torch.where(size > 0, directions, signs), torch.where(size > 0, size, radius)

    def precision(self, batch: SearchBatch, radius: Tensor) -> Tensor:
        """Far from the budget, a finer bisection would be wasted."""
        if self.is_exact:
            return super().precision(batch, radius)
        return (SHARE_OF_WAY * (radius / batch.region.radius).log()).clamp(PRECISION, COARSEST)

    def blocks(self, features: int) -> Iterator[slice]:
        yield slice(0, 0)
        early = min(self.spent, EARLY_QUERIES)
        tried = early / EARLY_PER_BLOCK + (self.spent - early) / LATER_PER_BLOCK
        yield from itertools.islice(_ever_smaller_blocks(features), int(tried), None)


def _ever_smaller_blocks(features: int) -> Iterator[slice]:
    for level in itertools.cycle(range(math.ceil(math.log2(features)) + 1)):
        size = math.ceil(features / 2**level)
        yield from (slice(start, start + size) for start in range(0, features, size))
