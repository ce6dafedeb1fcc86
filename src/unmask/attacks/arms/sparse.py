"""Searches that are made for L0 or for L1. Which slopes suit a network differs, so their tries take turns."""

from torch import Tensor

from unmask.attacks.arms.ascents import Ascent
from unmask.attacks.arms.base import Evidence
from unmask.attacks.arms.goal import Wanted
from unmask.attacks.arms.sizes import Polish
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.pgd import APGD
from unmask.attacks.sparse import BestCorners, FewestCorners, PricedAscent
from unmask.threats.searches import COUNTED_FEATURES, SPARSE_STEPS

SOFTNESSES = (3.0, 1.0, 6.0, 0.0)
SHRINKING_SOFTNESSES = (3.0, 0.5, 0.0, 0.0, 6.0)  # the last features to go are found by sharp slopes
AIMED_TRY, AIMED_RIVALS = 1, 6
PRICED_SOFTNESSES = (3.0, 6.0, 1.0, 4.5, 0.0)  # several short tries find more than one long one
PRICED_STEPS = 45  # more than a polish has, since the price takes some to settle


class SparseAscent(Ascent):
    name = "sparse ascent"
    kind = SPARSE_STEPS
    refines = True
    evidence = Evidence.PLAIN

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return APGD(steps=length, loss="margin").stepwise(self.shard, rows, self.goal.eps)


class Corners(Ascent):
    name = "ascent among corners"
    kind = COUNTED_FEATURES
    serves = (Wanted.BUDGET, Wanted.CURVE)
    evidence = Evidence.PLAIN
    insists = True
    fade = 0.8

    def length(self, tries: int) -> int:
        return 3 * super().length(tries // (2 * len(SOFTNESSES))) // 2

    def opening(self, rows: Tensor) -> Tensor:
        return rows if self.goal.wanted is Wanted.BUDGET else rows[:0]

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = BestCorners(steps=length, soften=SOFTNESSES[tries % len(SOFTNESSES)])
        return search.stepwise(self.shard, rows, self.goal.eps)


class FewerCorners(Polish):
    name = "polish among corners"
    kind = COUNTED_FEATURES
    fade = 0.6

    def length(self, tries: int) -> int:
        return super().length(0) + 20

    def floor(self) -> int:
        return 4 * super().floor()

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        """One try is split among the nearest wrong classes, since the fewest features often lead to another."""
        soften, ranked = SHRINKING_SOFTNESSES[tries % len(SHRINKING_SOFTNESSES)], self.shard.notes.nearest_rivals
        if tries != AIMED_TRY or ranked is None:
            return (yield from self._shrink(FewestCorners(steps=length, soften=soften), rows))
        search = FewestCorners(steps=length // 3, soften=soften)
        trials = []
        for rivals in ranked[rows, :AIMED_RIVALS].T:
            trials.append((yield from self._shrink(search, rows, rivals)))
        return Trial.joined(trials)

    def _shrink(self, search: FewestCorners, rows: Tensor, rivals: Tensor | None = None) -> Steps[Trial]:
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows), rivals=rivals)


class AtAPrice(Polish):
    """It starts from the row, and so finds examples that lie apart from the smallest so far."""

    name = "ascent at a price"
    kind = SPARSE_STEPS
    fade = 0.5

    def length(self, tries: int) -> int:
        return PRICED_STEPS + super().length(0)

    def floor(self) -> int:
        return 2 * super().floor()

    def most_tries(self) -> float:
        return len(PRICED_SOFTNESSES)  # it draws nothing at random

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = PricedAscent(steps=length, soften=PRICED_SOFTNESSES[tries])
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows))
