"""Move a winning point back to the decision boundary, with labels alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.arena import Arena
from unmask.attacks.base import Attack


def bisect(arena: Arena, delta: Tensor, lanes: Tensor, steps: int, *, straight: bool = False) -> Tensor:
    """The smallest winning projection of `delta`, or with `straight` the smallest winning multiple."""
    threat, region = arena.threat, arena.region[lanes]
    size = threat.size(delta)[:, None]
    low, high, best = torch.zeros_like(size), torch.ones_like(size), delta
    for _ in range(steps):
        middle = (low + high) / 2
        ball = region.with_radius(middle * size)
        nearer = middle * delta if straight else threat.project(delta, ball)
        wins = arena.evaluate(nearer, lanes, None if straight else ball)[1][:, None]
        low, high = torch.where(wins, low, middle), torch.where(wins, middle, high)
        best = torch.where(wins, nearer, best)
    return best


def all_lanes(arena: Arena) -> Tensor:
    return torch.arange(len(arena), device=arena.rows.device)


@dataclass(frozen=True, kw_only=True)
class Bisect(Attack):
    """Shrink the arena's start, where it wins."""

    name, rule, access, minimal = "bisect", "bisection on the radius", "labels", True

    steps: int = 10

    def search(self, arena: Arena) -> None:
        assert arena.start is not None
        lanes = arena.evaluate(arena.start)[1].nonzero()[:, 0]
        if len(lanes):
            bisect(arena, arena.start[lanes], lanes, self.steps)
