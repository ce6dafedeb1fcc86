"""The default search for rotation and translation: a grid from coarse to fine, and then points near the best.

The loss has many peaks over so few variables, so a grid beats a gradient (Engstrom et al. 2019). It needs no more
than labels. Interpolation blurs an image, so a model may fall to a shift by whole pixels and to nothing near it. Each
of those is therefore tried, and a threat of both moves first runs the searches of each move alone.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.points import Points
from unmask.core.doubt import shortfalls
from unmask.core.needs import DEFAULT_SEARCHES
from unmask.engine.step import Scope, Step
from unmask.threats import Spatial
from unmask.threats.images import shape_of
from unmask.threats.spatial import GRID

Grids = tuple[tuple[int, int], ...]

# For each effort, the numbers of angles and of shifts along an axis in each grid.
GRIDS: dict[str, Grids] = {
    "quick": ((3, 3), (5, 3)),
    "standard": ((3, 3), (5, 5), (31, 5)),
    "thorough": ((3, 3), (5, 5), (31, 5), (61, 9)),
}
FINER = 8  # along what is left, where only the angle or only the shift may vary
KEPT, REFINEMENTS = 4, 4
CLOSEST = 0.2  # the share of the rows that get one more grid, if as many stand
NARROWER_SHARE = 0.3  # under a cap, of what the search of both moves would get
JUDGING, JUDGING_DRAWS = 3, 60  # queries for the judge to see one example, and more of them if the model is random
LANES = 128  # a search of fewer rows tries several points of each at once


class Moves(NamedTuple):
    """What one search varies."""

    turns: bool
    shifts: bool


class GridSearch(Step):
    name = "grid of angles and shifts"
    kind = GRID
    needs = (DEFAULT_SEARCHES,)
    scope = Scope.EVERY_SEARCH

    def __post_init__(self) -> None:
        self.case, threat = self.shard.case, self.shard.case.threat
        assert isinstance(threat, Spatial)
        self.allowed = Moves(turns=bool(threat.degrees), shifts=bool(threat.shift))
        self.shift = threat.shift
        self.misses_shifts = False
        self.lowest = torch.full_like(self.ledger.size, torch.inf)  # each row's margin, within the budget
        self.was_cut_short = False

    def search(self) -> None:
        if all(self.allowed):
            # A shift alone has an angle of 0, so it goes first and gives the smallest examples.
            self._search_fully(Moves(turns=False, shifts=True), NARROWER_SHARE)
            self._search_fully(Moves(turns=True, shifts=False), NARROWER_SHARE)
        self._search_fully(self.allowed, 1)
        self._note_doubt()

    def _note_doubt(self) -> None:
        """Between the points of a grid a margin can still dip. Labels alone do not show how near it came."""
        rows = self.ledger.standing(self.eps, self.rows)
        if self.was_cut_short:
            self.ledger.doubt.say(self.name, "queries", rows)
        elif len(rows) and self.eps:
            with self.shard.if_affordable():
                shortfall = shortfalls(self.shard.clean_margins[rows], self.lowest[rows])
                self.ledger.doubt.say(self.name, "grid", rows, shortfall, self.shard.effort.least_reach)

    def follow_up(self) -> None:
        if self.misses_shifts and len(self.ledger.standing(self.eps, self.rows)):
            self.shard.result.checklist.report("low-effort", "max_queries did not cover every shift by whole pixels.")

    def curve(self) -> None:
        grids = GRIDS[self.shard.effort.name][:-1][:2]
        for eps in (self.eps / 2, self.eps / 4):
            among = self.rows[self.ledger.broken(2 * eps)[self.rows]]
            self._search(eps, among, self.allowed, grids, share=0.3, whole_steps=True)
        self._search(2 * self.eps, self.rows, self.allowed, grids, share=0.8)

    def _search_fully(self, moves: Moves, share: float) -> None:
        grids = GRIDS[self.shard.effort.name]
        standing = self._search(self.eps, self.rows, moves, grids, 0.6 * share, whole_steps=True)
        # An even number of angles, so that they lie between those that were tried.
        angles, shifts = grids[-1]
        closest = standing[: math.ceil(CLOSEST * len(self.rows))]
        self._search(self.eps, closest, moves, ((2 * angles - 2, shifts),), 0.3 * share)

    def _search(
        self, eps: float, among: Tensor, moves: Moves, grids: Grids, share: float, *, whole_steps: bool = False
    ) -> Tensor:
        """Returns the rows that still stand, with the closest to falling first."""
        if not eps or not len(rows := self.ledger.standing(eps, among)):
            return among[:0]
        points, spacing = self._points(moves, grids)
        near = len(points) // (4 * KEPT * REFINEMENTS) + 1  # points around each of the best, in each refinement
        first = self._points(moves, grids[:1])[0]  # the points that a cap must leave
        if whole_steps and not all(moves):
            needed = torch.cat([first, self._whole_steps(eps, moves)])
            first, points = needed, torch.cat([needed, points[len(first) :]])
        left = self._affordable(rows, len(points) + KEPT * REFINEMENTS * near, share)
        self.misses_shifts |= eps == self.eps and whole_steps and not moves.turns and left < len(first)
        best = points.new_full((len(rows), KEPT), torch.inf), points.new_zeros(len(rows), KEPT, 3)
        best = self._try(eps, rows, points[: max(0, left)].expand(len(rows), -1, -1), best)
        # The same draws for every row and every threat, so that a wider threat repeats a narrower one's search.
        generator = self.case.generator(*self.shard.key, "refinement", *moves, len(grids))
        for halving in range(min(REFINEMENTS, (left - len(points)) // (KEPT * near))):
            around = best[1].repeat(1, near, 1)
            noise = torch.empty_like(around[0]).uniform_(-1, 1, generator=generator)
            best = self._try(eps, rows, (around + noise * spacing / 2**halving).clamp(-1, 1), best)
        if eps == self.eps:
            self.lowest[rows] = self.lowest[rows].minimum(best[0][:, 0].double())
            self.was_cut_short |= left < len(points)
        rows = rows[best[0][:, 0].argsort(stable=True)]
        return rows[~self.ledger.broken(eps)[rows]]

    def _affordable(self, rows: Tensor, wanted: int, share: float) -> int:
        """Returns the queries for each row: those `wanted`, or as many as a share of what is left allows."""
        shard, target = self.shard, self.case.target
        if shard.queries_left == math.inf:
            return wanted
        judging = JUDGING + JUDGING_DRAWS if target.random else JUDGING
        affordable = int((share * shard.queries_left / target.rows_sent(len(rows)) - judging) / shard.oracle.draws)
        shard.log.note_starved(affordable < wanted / 4)
        return min(wanted, affordable)

    def _points(self, moves: Moves, grids: Grids) -> tuple[Tensor, Tensor]:
        """The distinct points of the grids, each from its corners inwards, and the spacing of the last one."""
        points = dict[tuple[float, ...], None]()
        for level, (angles, shifts) in enumerate(grids):
            if level and not all(moves):
                angles, shifts = 1 + (angles - 1) * FINER, 1 + (shifts - 1) * FINER // 2
            turning = torch.linspace(-1, 1, angles) if moves.turns else torch.zeros(1)
            shifting = torch.linspace(-1, 1, shifts) if moves.shifts else torch.zeros(1)
            lines = [turning, shifting, shifting]
            grid = torch.cartesian_prod(*lines).round(decimals=5) + 0
            points |= dict.fromkeys(map(tuple, grid[grid.abs().sum(1).argsort(descending=True, stable=True)].tolist()))
        spacing = [2 / (len(line) - 1) if len(line) > 1 else 0 for line in lines]
        return self.ledger.x.new_tensor(list(points)), self.ledger.x.new_tensor(spacing)

    def _whole_steps(self, eps: float, moves: Moves) -> Tensor:
        """Every turn by whole degrees, or every shift by whole pixels that leaves some of the image in view."""
        none = torch.zeros(1).double()
        if moves.turns:
            lines = [_whole_numbers(eps, 180), none, none]
        else:
            shift = self.shift if self.allowed.turns else eps
            _, height, width = shape_of(self.case.space)
            lines = [none, _whole_numbers(shift, width), _whole_numbers(shift, height)]
        points = torch.cartesian_prod(*lines)
        return points[points.abs().amax(1).argsort(stable=True)].to(self.ledger.x)

    def _try(self, eps: float, rows: Tensor, points: Tensor, best: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Tries each row's `points` until it falls. Returns the lowest margins of these and of `best`, with theirs."""
        margins, done = torch.full_like(points[..., 0], torch.inf), 0
        lanes = min(LANES, self.case.shard_values // self.case.space.features)
        while done < points.shape[1] and (live := ~self.ledger.broken(eps)[rows]).any():
            part = slice(done, done := done + max(1, min(done, lanes // int(live.sum()))))
            some = points[live, part]
            start, owners = F.pad(some.flatten(0, 1), (1, 0)), rows[live].repeat_interleave(some.shape[1])
            margins[live, part] = Points().attempt(self.shard, owners, eps, start=start).margin.view(some.shape[:2])
        lowest, order = torch.cat([best[0], margins], 1).topk(KEPT, largest=False)
        return lowest, torch.cat([best[1], points], 1).take_along_dim(order[..., None], 1)


def _whole_numbers(limit: float, most: int) -> Tensor:
    """Those from -`limit` to `limit`, as shares of it, but none that is larger than `most`."""
    last = min(math.floor(limit), most)
    return torch.arange(-last, last + 1).double() / limit
