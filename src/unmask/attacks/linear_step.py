"""Rank each row's wrong classes by how far a linear model would have to go to reach them.

After MALT (Melamed, Yehudai and Shamir 2024), with the threat's own norm and the room left in the box.
On a linear model the nearest class gives the exact distance.
"""

import torch
from torch import Tensor

from unmask.attacks.losses import margin_loss
from unmask.attacks.runner import SLOPE_PROBES, Runner


def linear_step(runner: Runner, rows: Tensor, rivals: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each row's move to the nearest linearised boundary, whether it won, and the `rivals`, nearest first."""
    settings = {"rule": "one linear step", "targets": 1 if rivals is None else rivals.shape[1]}
    with runner.searching("reach", "gradients", settings, rows, 0, minimal=True) as batch:
        zero = shortest = torch.zeros_like(batch.region.x)
        distances, nearest = [], torch.full_like(batch.best.size, torch.inf)
        for rival in [None] if rivals is None else rivals.unbind(1):
            lead, gradient = batch.gradient(zero, margin_loss, rivals=rival)
            gap = batch.clearance() - lead
            move = batch.norm.shortest_move(gradient, gap[:, None], batch.region)
            reached = (gradient * move).sum(1) >= 0.999 * gap
            distances.append(torch.where(reached, batch.threat.size(move), torch.inf))
            shortest = torch.where((distances[-1] < nearest)[:, None], move, shortest)
            nearest = torch.minimum(nearest, distances[-1])
        batch.evaluate(shortest)
    order = torch.stack(distances, 1).argsort(dim=1, stable=True)
    return shortest, batch.best.won, None if rivals is None else rivals.gather(1, order)


def shortlist(runner: Runner, rows: Tensor, count: int) -> Tensor:
    """Returns up to `count` wrong classes a row: the best by score, then the nearest by their response to noise."""
    by_score = runner.rivals[rows]
    if by_score.shape[1] <= count or not runner.oracle.criterion.has_classes:  # those are ranked so already
        return by_score[:, :count]
    distance = runner.distances(rows, by_score, min(SLOPE_PROBES, 2 * count))
    distance[:, : count // 2] = -1
    return by_score.gather(1, distance.argsort(dim=1, stable=True)[:, :count])
