"""Rank each row's wrong classes by how far a linear model would have to go to reach them.

After MALT (Melamed, Yehudai and Shamir 2024), with the threat's own norm and the room left in the box.
On a linear model the nearest class gives the exact distance.
"""

import torch
from torch import Tensor

from unmask.attacks.losses import margin_loss
from unmask.attacks.runner import Runner

SLOPE_PROBES = 16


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
    if by_score.shape[1] <= count:
        return by_score
    ledger, space = runner.ledger, runner.ledger.case.space
    region, generator = space.around(ledger.x[rows], 0), runner.generator("shortlist")

    def gaps(scores: Tensor) -> Tensor:
        scores, right = runner.oracle.criterion.as_classes(scores, ledger.labels[rows])
        return scores.gather(1, right[:, None]) - scores.gather(1, by_score)

    clean = gaps(runner.clean_scores[rows])
    response = torch.zeros_like(clean)
    for _ in range(min(SLOPE_PROBES, 2 * count)):
        noisy = space.clip(region.x + 0.01 * space.width * region.normal(generator))
        response += (gaps(runner.oracle.scores(noisy)) - clean).square()
    distance = (clean / response.sqrt()).nan_to_num(torch.inf)
    distance[:, : count // 2] = -1
    return by_score.gather(1, distance.argsort(dim=1, stable=True)[:, :count])
