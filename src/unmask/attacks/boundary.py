"""Move a winning point back to the decision boundary, with labels alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch


def bisect(batch: SearchBatch, delta: Tensor, lanes: Tensor, steps: int, *, straight: bool = False) -> Tensor:
    """The smallest winning projection of `delta`, or with `straight` the smallest winning multiple."""
    threat, region = batch.threat, batch.region[lanes]
    size = threat.size(delta)[:, None]
    low, high, best = torch.zeros_like(size), torch.ones_like(size), delta
    for _ in range(steps):
        middle = (low + high) / 2
        ball = region.with_radius(middle * size)
        nearer = middle * delta if straight else threat.project(delta, ball)
        wins = batch.evaluate(nearer, lanes, None if straight else ball)[1][:, None]
        low, high = torch.where(wins, low, middle), torch.where(wins, middle, high)
        best = torch.where(wins, nearer, best)
    return best


def all_lanes(batch: SearchBatch) -> Tensor:
    return torch.arange(len(batch), device=batch.rows.device)


@dataclass(frozen=True, kw_only=True)
class Bisect(Search):
    """Shrink the batch's start, where it wins."""

    name, rule, access, minimal = "bisect", "bisection on the radius", "labels", True

    steps: int = 10

    def search(self, batch: SearchBatch) -> None:
        assert batch.start is not None
        lanes = batch.evaluate(batch.start)[1].nonzero()[:, 0]
        if len(lanes):
            bisect(batch, batch.start[lanes], lanes, self.steps)
