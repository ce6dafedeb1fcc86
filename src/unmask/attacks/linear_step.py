"""Rank each row's wrong classes by how far a linear model would have to go to reach them.

After MALT (Melamed, Yehudai and Shamir 2024), with the threat's own norm and the room left in the box.
On a linear model the nearest class gives the exact distance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unmask.attacks.attempts import Label, attempt
from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.losses import margin_loss
from unmask.core.rivals import SLOPE_PROBES
from unmask.core.shard import Shard
from unmask.picking import overwrite

GRADIENT_VALUES = 1 << 23  # at most, in the gradients that share a forward pass


class Reach(NamedTuple):
    """How far each row is from some of its rivals."""

    move: Tensor  # to the nearest of those boundaries
    distances: Tensor  # (rows, rivals)

    def at(self, rows: Tensor) -> "Reach":
        return Reach(self.move[rows], self.distances[rows])


def linear_step(
    shard: Shard, rows: Tensor, rivals: Tensor | None, known: Reach | None = None, *, tried_within: float = torch.inf
) -> Steps[tuple[Reach, Tensor]]:
    """Returns the reach towards `rivals`, after that which is `known`, and which rows fell to the nearest move.

    A move is tried if it is no longer than `tried_within`.
    """
    move = torch.zeros_like(shard.ledger.x[rows]) if known is None else known.move.clone()
    distances = [] if known is None else [*known.distances.unbind(1)]

    def loop(batch: SearchBatch) -> Steps[None]:
        nearest = torch.full_like(batch.best.size, torch.inf) if known is None else known.distances.amin(1)
        aims = [None] if rivals is None else rivals.unbind(1)
        at_once = max(1, GRADIENT_VALUES // move.numel())
        for first in range(0, len(aims), at_once):
            leads, gradients = yield from batch.gradients_at_rows(margin_loss, aims[first : first + at_once])
            for lead, gradient in zip(leads.unbind(1), gradients.unbind(1), strict=True):
                shortest, distance = _shortest(batch, lead, gradient)
                overwrite(move, shortest, distance < nearest)
                nearest = torch.minimum(nearest, distance)
                distances.append(distance)
        lanes = (nearest <= tried_within).nonzero()[:, 0]
        if len(lanes):
            yield from batch.evaluate(move[lanes], lanes)

    settings = {"rule": "one linear step", "targets": 1 if rivals is None else rivals.shape[1]}
    trial = yield from attempt(shard, Label("reach", "gradients", settings), loop, rows, 0, minimal=True)
    return Reach(move, torch.stack(distances, 1)), trial.won


def _shortest(batch: SearchBatch, lead: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The move to one rival's boundary, and its size, which is infinite where the bounds are in the way."""
    gap = batch.clearance() - lead
    move = batch.norm.shortest_move(gradient, gap[:, None], batch.region)
    arrives = (gradient * move).sum(1) >= 0.999 * gap
    return move, torch.where(arrives, batch.threat.size(move), torch.inf)


def shortlist(shard: Shard, rows: Tensor, count: int) -> Tensor:
    """Returns up to `count` wrong classes a row: the best by score, then the nearest by their response to noise."""
    by_score = shard.rivals[rows]
    if by_score.shape[1] <= count or not shard.oracle.criterion.has_classes:  # those are ranked so already
        return by_score[:, :count]
    distance = shard.distances(rows, by_score, min(SLOPE_PROBES, 2 * count))
    distance[:, : max(1, count // 2)] = -1
    return by_score.gather(1, distance.argsort(dim=1, stable=True)[:, :count])
