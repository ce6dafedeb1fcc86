"""Searches within a norm's budget that compare scores."""

from itertools import accumulate

from torch import Tensor

from unmask.attacks.arms.base import STRETCHES, Arm, Evidence, QueryArm
from unmask.attacks.arms.goal import Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.square import Square, SquareStretch
from unmask.attacks.turning_square import TurningSquare
from unmask.core.needs import STEADY
from unmask.core.stage import Through
from unmask.threats.searches import IN_A_BALL, SQUARES

QUERIES_PER_STEP = 3  # a query costs about a third of a gradient
QUERIES_PER_SMOOTHED_STEP = 150
ENDS = (0, *accumulate(STRETCHES))


class SquareFromClosest(Arm):
    """Square beside the gradient. It starts briefly, to see if it adds anything, and each try is twice as long."""

    name = "Square beside the gradient"
    kind = SQUARES
    needs = (*Arm.needs, STEADY)
    evidence = Evidence.QUERIES
    refines = True
    passes_per_point = 2 / QUERIES_PER_STEP
    fade = 0.9  # each try goes on from the last

    def length(self, tries: int) -> int:
        return min(self.shard.effort.queries, 2**tries * QUERIES_PER_STEP * super().length(0))

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        start = self.goal.closest_start(self.gauge, rows)
        return Square(queries=length).stepwise(self.shard, rows, self.goal.eps, start=start)


class Squares(QueryArm):
    """One run of Square in stretches. Later tries go through its smaller windows again, from the closest point."""

    name = "Square"
    kind = SQUARES
    through = (Through.SCORES,)
    serves = (Wanted.BUDGET, Wanted.CURVE)

    def opening(self, rows: Tensor) -> Tensor:
        return rows if self.most_tries() else rows[:0]

    def floor(self) -> int:
        """Where scores are coarse, the searches by labels get the floor, and this must show that it pays."""
        is_main = self.goal.wanted is Wanted.BUDGET and not self.shard.case.target.coarse
        return len(STRETCHES) if is_main else 1

    def most_tries(self) -> float:
        return 0 if self.shard.notes.leaning.reversed else super().most_tries()

    def stretch(self, queries: int, first: float, last: float) -> SquareStretch:
        return SquareStretch(queries=queries, first=first, last=last)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        first, last = ENDS[tries : tries + 2] if tries < len(STRETCHES) else (0.005, 1)
        start = self.goal.closest_start(self.gauge, rows) if tries else None
        return self.stretch(length, first, last).stepwise(self.shard, rows, self.goal.eps, start=start)


class TurningSquares(Squares):
    """For scores that are made to mislead. Their margins say nothing, so each try is a whole run of its own."""

    name = "Square that reads small changes in reverse"

    def floor(self) -> int:
        return int(self.most_tries())

    def most_tries(self) -> float:
        leaning = self.shard.notes.leaning
        if self.goal.wanted is Wanted.BUDGET and leaning.reversed:
            return 2
        return 1 if leaning.reversed else 0

    def length(self, tries: int) -> int:
        return max(1, self.goal.queries * (1 + tries) if self.goal.wanted is Wanted.BUDGET else self.goal.queries // 4)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = TurningSquare(queries=length, jump=self.shard.notes.leaning.jump)
        return search.stepwise(self.shard, rows, self.goal.eps)


class SmoothedDifferences(Arm):
    """Follows differences along random directions, which are wide enough to see past steps and ripples."""

    name = "ascent by differences"
    kind = IN_A_BALL
    through = (Through.SMOOTHED_DIFFERENCES,)
    evidence = Evidence.QUERIES

    def opening(self, rows: Tensor) -> Tensor:
        return rows[:0] if self.shard.notes.leaning.reversed else rows

    def most_tries(self) -> float:
        return 0

    def length(self, tries: int) -> int:
        return max(2, self.goal.queries // QUERIES_PER_SMOOTHED_STEP)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return SmoothedAscent(steps=length, jitter=0.01).stepwise(self.shard, rows, self.goal.eps)
