"""Rank each row's wrong classes by how far a linear model would have to go to reach them.

After MALT (Melamed, Yehudai and Shamir 2024), with the threat's own norm and the room left in the box.
On a linear model the nearest class gives the exact distance.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import margin_loss
from unmask.attacks.runner import Runner
from unmask.targets.base import Access

SLOPE_PROBES = 16


@dataclass
class LinearStep:
    """A search that also leaves its estimates behind, for the rows that it was run on."""

    rivals: Tensor | None  # (rows, candidates); afterwards nearest first
    distances: Tensor = field(init=False)
    move: Tensor = field(init=False)  # to the nearest

    name: str = "reach"
    access: Access = "gradients"
    minimal: bool = True

    def settings(self) -> dict[str, Any]:
        return {"rule": "one linear step", "targets": 1 if self.rivals is None else self.rivals.shape[1]}

    def search(self, batch: SearchBatch) -> None:
        zero = self.move = torch.zeros_like(batch.region.x)
        distances: list[Tensor] = []
        nearest = torch.full_like(batch.best.size, torch.inf)
        for rivals in [None] if self.rivals is None else self.rivals.unbind(1):
            lead, gradient = batch.gradient(zero, margin_loss, rivals=rivals)
            gap = batch.clearance() - lead
            move = batch.norm.shortest_move(gradient, gap[:, None], batch.region)
            reached = (gradient * move).sum(1) >= 0.999 * gap
            distances.append(torch.where(reached, batch.threat.size(move), torch.inf))
            self.move = torch.where((distances[-1] < nearest)[:, None], move, self.move)
            nearest = torch.minimum(nearest, distances[-1])
        self.distances, order = torch.stack(distances, 1).sort(dim=1, stable=True)
        self.rivals = None if self.rivals is None else self.rivals.gather(1, order)
        batch.evaluate(self.move)


def shortlist(runner: Runner, rows: Tensor, count: int) -> Tensor:
    """Up to `count` wrong classes a row: the best by score, then the nearest by their response to noise."""
    by_score = runner.rivals[rows]
    if by_score.shape[1] <= count:
        return by_score
    ledger, space = runner.ledger, runner.ledger.case.space
    region, generator = space.around(ledger.x[rows], 0), runner.generator("shortlist")

    def gaps(scores: Tensor) -> Tensor:
        return scores.gather(1, ledger.labels[rows, None]) - scores.gather(1, by_score)

    clean = gaps(runner.clean_scores[rows])
    response = torch.zeros_like(clean)
    for _ in range(min(SLOPE_PROBES, 2 * count)):
        noisy = space.clip(region.x + 0.01 * space.width * region.normal(generator))
        response += (gaps(runner.oracle.scores(noisy)) - clean).square()
    distance = (clean / response.sqrt()).nan_to_num(torch.inf)
    distance[:, : count // 2] = -1
    return by_score.gather(1, distance.argsort(dim=1, stable=True)[:, :count])
