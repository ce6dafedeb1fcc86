"""Searches under a norm that need only the model's answer. They shrink an example until it is within the budget."""

from abc import abstractmethod
from functools import cached_property, partial

import torch
from torch import Tensor

from unmask.attacks.arms.base import QueryArm
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.flips import Flips
from unmask.attacks.hopskipjump import HopStretch
from unmask.attacks.probes import ROUND
from unmask.attacks.random_search import Noise
from unmask.attacks.walk import Walk
from unmask.core.needs import DEFAULT_SEARCHES
from unmask.core.shard import Shard
from unmask.core.stage import Need, Through
from unmask.threats.searches import DENSE_STEPS, EVERY_FEATURE, IN_A_BALL

HOPS_FROM = 700  # queries, before which the walk is the better
STARTS = 4  # of each sort
OVERTAKEN = 0.97  # the walk leaves its own heading for an example that is this much smaller


class RandomPoints(QueryArm):
    name = "noise"
    kind = IN_A_BALL
    needs = (*QueryArm.needs, Need("labels alone", lambda facts: Through.SCORES not in facts.views))
    through = (Through.LABELS,)
    gauge = Gauge.SIZE
    races = False

    def opening(self, rows: Tensor) -> Tensor:
        return rows

    def most_tries(self) -> float:
        return 0

    def length(self, tries: int) -> int:
        return max(1, self.goal.queries // 100)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return Noise(queries=length).stepwise(self.shard, rows, self.goal.eps)


class ByLabels(QueryArm):
    needs = (DEFAULT_SEARCHES,)
    through = (Through.LABELS,)
    serves = (Wanted.BUDGET, Wanted.CURVE, Wanted.SIZES)
    gauge = Gauge.SIZE

    @abstractmethod
    def shrink(self, rows: Tensor, queries: int) -> Steps[Trial]: ...

    def share_of_floor(self) -> float:
        """Beside scores that can be followed, a short run shows whether labels do better."""
        return 0.05 if self.route.beside_scores else 0.3

    def floor(self) -> int:
        return 1 if self.route.beside_scores else 2

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        trial = yield from self.shrink(rows, length)
        self.shard.notes.label_queries[rows] += trial.forward
        return trial

    @cached_property
    def wrong_points(self) -> "WrongPoints":
        return WrongPoints(self.shard)


class Walks(ByLabels):
    name = "walk along the boundary"
    kind = DENSE_STEPS
    shortest = ROUND

    def __post_init__(self) -> None:
        self.left_at = torch.full_like(self.shard.ledger.size, torch.inf)  # each row's size after its last stretch

    @cached_property
    def walk(self) -> Walk:
        return Walk(self.shard, self.route.surrogate)

    def floor(self) -> int:
        return 1

    def shrink(self, rows: Tensor, queries: int) -> Steps[Trial]:
        walk, sizes = self.walk, self.goal.sizes(rows)
        moved = sizes < OVERTAKEN * self.left_at[rows]
        is_settled = walk.has_started(rows) | (moved & (self.goal.wanted is not Wanted.BUDGET))
        starts = [] if is_settled.all() else self._starts(rows)
        loop = partial(walk.search, queries=queries, moved=moved, starts=starts)
        trial = yield from self.stretch(walk.name, walk.rule, loop, rows, start=self.goal.smallest_change(rows))
        self.left_at[rows] = torch.where(moved, sizes, self.left_at[rows]).minimum(trial.size.double())
        return trial

    def _starts(self, rows: Tensor) -> list[Tensor]:
        """The nearest wrong point first, then what was made on a surrogate, and then further wrong points."""
        ledger, transfers = self.shard.ledger, []
        for transfer in self.shard.notes.transfers[:STARTS]:
            transfers.append((ledger.x.index_copy(0, transfer.rows, transfer.point) - ledger.x)[rows])
        nearest, *others = self.wrong_points.moves(rows, STARTS)
        return [nearest, *transfers, *others]


class Rays(ByLabels):
    """The walk goes on from its examples. It keeps to its own, since on another's its coarse flips all fail."""

    name = "RayS"
    kind = EVERY_FEATURE

    @cached_property
    def flips(self) -> Flips:
        flips = Flips(self.shard, is_exact=self.goal.wanted is Wanted.SIZES)
        if self.goal.wanted is not Wanted.BUDGET or self.shard.notes.searched_before:
            flips.begin_at(self.shard)
        return flips

    @property
    def gives_way(self) -> bool:
        """The walk can start at a target class, and averages over a model's draws."""
        return self.shard.ledger.goals is not None or self.shard.case.target.random

    def shrink(self, rows: Tensor, queries: int) -> Steps[Trial]:
        return self.stretch(self.flips.name, self.flips.rule, partial(self.flips.search, queries=queries), rows)


class Hops(ByLabels):
    """Its bisections end exactly on the boundary, and it also serves under L1 and L0."""

    name = "HopSkipJump"
    kind = IN_A_BALL
    shortest = 80

    def most_tries(self) -> float:
        """Under L∞ the walk and RayS are both better."""
        return 0 if self.races and EVERY_FEATURE in self.shard.case.threat.searches else super().most_tries()

    def waits_for(self) -> int:
        return HOPS_FROM if self._has_company else 0

    def share_of_floor(self) -> float:
        return super().share_of_floor() / 2 if self._has_company else 2 * super().share_of_floor()

    def floor(self) -> int:
        return 0 if EVERY_FEATURE in self.shard.case.threat.searches else super().floor()

    def shrink(self, rows: Tensor, queries: int) -> Steps[Trial]:
        start = self.goal.smallest_change(rows)
        lacking = self.goal.sizes(rows).isinf()
        if lacking.any():
            start[lacking] = self.wrong_points.moves(rows[lacking])[0]
        hops = HopStretch(queries=queries, spent=int(self.shard.notes.label_queries[rows].median()))
        return self.stretch(hops.name, hops.rule, hops.search, rows, start=start)

    @property
    def _has_company(self) -> bool:
        return DENSE_STEPS in self.shard.case.threat.searches


class WrongPoints:
    """The shard's rows, some corners and a grey point, each of which is a wrong answer for some rows."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        corners = shard.case.space.far_points(shard.ledger.x[:1])
        extra = shard.case.space.on_grid(torch.cat([corners, corners.mean(0, keepdim=True)]))
        self.points = torch.cat([shard.ledger.x, extra])
        self.scores = torch.cat([shard.clean_scores, shard.oracle.scores(extra)])

    def moves(self, rows: Tensor, count: int = 1) -> list[Tensor]:
        """Returns the changes to the nearest of those that the model would get wrong, or else 0."""
        ledger, oracle = self.shard.ledger, self.shard.oracle
        aims = ledger.labels[rows] if ledger.goals is None else ledger.goals[rows]
        distance = torch.cdist(ledger.x[rows], self.points)
        for aim in aims.unique():
            column = aim.expand(len(self.points))
            goal = None if ledger.goals is None else column
            useless = ~oracle.criterion.fooled(oracle.attacker_scores(self.scores, column), column, goal)
            distance[(aims == aim)[:, None] & useless] = torch.inf
        nearest, index = distance.topk(count, largest=False)
        moves = (self.points[index] - ledger.x[rows, None]).masked_fill(nearest.isinf()[..., None], 0)
        return list(moves.unbind(1))
