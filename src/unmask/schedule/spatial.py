"""The default schedule for rotation and translation: a grid from coarse to fine, and then points near the best.

The loss has many peaks over so few variables, so a grid beats a gradient (Engstrom et al. 2019). It needs no more
than labels.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.points import Points
from unmask.schedule.base import Schedule
from unmask.threats import Spatial

# For each effort, the numbers of angles and of shifts along an axis in each grid.
GRIDS = {
    "quick": ((3, 3), (5, 3)),
    "standard": ((3, 3), (5, 5), (31, 5)),
    "thorough": ((3, 3), (5, 5), (31, 5), (61, 9)),
}
FINER = 8  # along what is left, where only the angle or only the shift may vary
KEPT, REFINEMENTS = 4, 4
CLOSEST = 0.2  # the share of the standing rows that get one more grid
LANES = 128  # a search of fewer rows tries several points of each at once


class SpatialSchedule(Schedule):
    judging = 3

    def at_budget(self) -> None:
        grids = GRIDS[self.preset.name]
        standing, (angles, shifts) = self._search(self.eps, self.rows, grids, share=0.6), grids[-1]
        # An even number of angles, so that they lie between those that were tried.
        self._search(self.eps, standing[: math.ceil(CLOSEST * len(standing))], ((2 * angles - 2, shifts),), share=0.3)

    def curve(self) -> None:
        grids = GRIDS[self.preset.name][:-1][:2]
        for eps in (self.eps / 2, self.eps / 4):
            self._search(eps, self.rows[self.ledger.broken(2 * eps)[self.rows]], grids, share=0.3)
        self._search(2 * self.eps, self.rows, grids, share=0.8)

    def _search(self, eps: float, among: Tensor, grids: tuple[tuple[int, int], ...], share: float) -> Tensor:
        """Returns the rows that still stand, with the closest to falling first."""
        if not eps or not len(rows := self.ledger.standing(eps, among)):
            return among[:0]
        points, spacing = self._points(grids)
        near = len(points) // (4 * KEPT * REFINEMENTS) + 1  # points around each of the best, in each refinement
        left = self.affordable(rows, len(points) + KEPT * REFINEMENTS * near, share)
        best = points.new_full((len(rows), KEPT), torch.inf), points.new_zeros(len(rows), KEPT, 3)
        best = self._try(eps, rows, points[: max(0, left)].expand(len(rows), -1, -1), best)
        generator = self.runner.generator("refinement")
        for halving in range(min(REFINEMENTS, (left - len(points)) // (KEPT * near))):
            around = best[1].repeat(1, near, 1)
            noise = torch.empty_like(around).uniform_(-1, 1, generator=generator)
            best = self._try(eps, rows, (around + noise * spacing / 2**halving).clamp(-1, 1), best)
        rows = rows[best[0][:, 0].argsort()]
        return rows[~self.ledger.broken(eps)[rows]]

    def _points(self, grids: tuple[tuple[int, int], ...]) -> tuple[Tensor, Tensor]:
        """The distinct points of the grids, each from its corners inwards, and the spacing of the last one."""
        assert isinstance(self.threat, Spatial)
        turns, moves, points = bool(self.threat.degrees), bool(self.threat.shift), dict[tuple[float, ...], None]()
        for level, (angles, shifts) in enumerate(grids):
            angles = 1 + (angles - 1) * (turns and (1 if moves or not level else FINER))
            shifts = 1 + (shifts - 1) * (moves and (1 if turns or not level else FINER // 2))
            lines = [torch.linspace(-1, 1, count) * (count > 1) for count in (angles, shifts, shifts)]
            grid = torch.cartesian_prod(*lines).round(decimals=5) + 0
            points |= dict.fromkeys(map(tuple, grid[grid.abs().sum(1).argsort(descending=True, stable=True)].tolist()))
        spacing = [2 / (len(line) - 1) if len(line) > 1 else 0 for line in lines]
        return self.ledger.x.new_tensor(list(points)), self.ledger.x.new_tensor(spacing)

    def _try(self, eps: float, rows: Tensor, points: Tensor, best: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Tries each row's `points` until it falls. Returns the lowest margins of these and of `best`, with theirs."""
        margins, done = torch.full_like(points[..., 0], torch.inf), 0
        lanes = min(LANES, self.case.shard_values // self.case.space.features)
        while done < points.shape[1] and (live := ~self.ledger.broken(eps)[rows]).any():
            part = slice(done, done := done + max(1, min(done, lanes // int(live.sum()))))
            some = points[live, part]
            start, owners = F.pad(some.flatten(0, 1), (1, 0)), rows[live].repeat_interleave(some.shape[1])
            margins[live, part] = Points().attempt(self.runner, owners, eps, start=start).margin.view(some.shape[:2])
        lowest, order = torch.cat([best[0], margins], 1).topk(KEPT, largest=False)
        return lowest, torch.cat([best[1], points], 1).take_along_dim(order[..., None], 1)
