"""Ascents within a norm's budget: the two that open, and those that get past a rough loss in one way each."""

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm, Evidence
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import BLURS, JITTER, SOFT, SOFTER
from unmask.checks.effort import LEAST_GRADIENTS
from unmask.core.needs import STEADY
from unmask.threats.searches import BLURRED_STEPS, EVERY_FEATURE, FEW_FEATURES, IN_A_BALL

PLAIN_SHARE = 0.1  # of the open rows
RIVALS_AT_ONCE = 3
JUST_BEYOND = 1.02  # budgets
# The first and last step, the softness and the jitter. Near a maximum, much smoothing only blurs where it lies.
REFINEMENTS = ((0.8, 0.02, 0.15, 0.1), (0.5, 0.005, 0, 0), (1, 0.02, SOFT / 2, 0.3))


class Ascent(Arm):
    """On a random model the lowest margin along an ascent is mostly a lucky draw, so it gets the leads instead."""

    kind = IN_A_BALL
    needs = (*Arm.needs, STEADY)

    def softness(self) -> float:
        return SOFTER[1] if FEW_FEATURES in self.shard.case.threat.searches else SOFT


class PlainAscent(Ascent):
    """It goes first on the nearest rows, so that the report can say what smoothing added."""

    name = "plain ascent"
    evidence = Evidence.PLAIN

    def opening(self, rows: Tensor) -> Tensor:
        count = max(self.goal.pace.pilot, int(PLAIN_SHARE * len(rows)))
        return self.goal.nearest_first(Gauge.SIZE, rows)[:count]

    def most_tries(self) -> float:
        return 0

    def length(self, tries: int) -> int:
        return self.goal.pace.opening

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        start = self.goal.smallest_start(rows)
        return SmoothedAscent(steps=length).stepwise(self.shard, rows, self.goal.eps, start=start)


class SoftAscent(Ascent):
    """The floor: a short ascent from the row, with soft slopes."""

    name = "ascent with soft slopes"
    serves = (Wanted.BUDGET, Wanted.CURVE)

    def opening(self, rows: Tensor) -> Tensor:
        ledger = self.shard.ledger
        sizes = ledger.size[rows]
        chosen = (sizes <= self.goal.pace.horizon * self.goal.eps) | sizes.isinf()
        if self.goal.wanted is Wanted.BUDGET:
            chosen |= ledger.backward[rows] <= LEAST_GRADIENTS
        return rows[chosen]

    def most_tries(self) -> float:
        return 1

    def length(self, tries: int) -> int:
        return self.goal.pace.opening

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(steps=length, first_step=1, last_step=0.08, soften=self.softness(), loss="soft")
        return search.stepwise(self.shard, rows, self.goal.eps)


class JitteredRestart(Ascent):
    """Noise smooths any model, also one whose ReLUs cannot be reached."""

    name = "restart with jitter"
    kind = EVERY_FEATURE
    serves = (Wanted.BUDGET, Wanted.CURVE)
    insists = True
    fade = 0.8

    def length(self, tries: int) -> int:
        return super().length((tries + 1) // 2)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(steps=length, last_step=0.1, soften=SOFT, jitter=JITTER, random_start=True, loss="soft")
        return search.stepwise(self.shard, rows, self.goal.eps)


class SofterRestart(Ascent):
    """It draws nothing at random and gains little from more steps, so each try has slopes of another width."""

    name = "restart with wide slopes"
    kind = FEW_FEATURES
    serves = (Wanted.BUDGET, Wanted.CURVE)
    fade = 0.25

    def length(self, tries: int) -> int:
        return 3 * super().length(0) // 2

    def most_tries(self) -> float:
        return len(SOFTER)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(steps=length, first_step=1, soften=SOFTER[-tries], loss="soft")
        return search.stepwise(self.shard, rows, self.goal.eps)


class BlurredRestart(Ascent):
    """Each try finds other features, so a row that has stood through several may still fall to the next."""

    name = "restart with blur"
    kind = BLURRED_STEPS
    insists = True
    serves = (Wanted.BUDGET, Wanted.CURVE)
    fade = 0.8

    def length(self, tries: int) -> int:
        return 3 * super().length(tries // len(BLURS)) // 2

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(
            steps=length, soften=SOFT, blur=BLURS[tries % len(BLURS)], loss="soft" if tries % 2 else "margin"
        )
        return search.stepwise(self.shard, rows, self.goal.eps)


class TowardsRivals(Ascent):
    """Aims at each row's next wrong classes, nearest first. Other searches may all be drawn to the same one."""

    name = "ascent towards each wrong class"
    refines = True
    points_per_step = RIVALS_AT_ONCE

    def length(self, tries: int) -> int:
        return max(8, 2 * super().length(tries) // 5)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(steps=length, first_step=1, soften=self.softness(), random_start=tries > 2)
        ranked = self.shard.notes.nearest_rivals
        if ranked is None:
            return search.stepwise(self.shard, rows, self.goal.eps)
        count = min(RIVALS_AT_ONCE, ranked.shape[1])
        ranks = (tries * count + torch.arange(count, device=rows.device)) % ranked.shape[1]
        return search.stepwise(self.shard, rows.repeat(count), self.goal.eps, rivals=ranked[rows][:, ranks].T.flatten())


class FromClosest(Ascent):
    """Goes on from the best point so far, with little smoothing."""

    name = "ascent from the closest point"
    refines = True
    fade = 0.8  # each try goes on from the last

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        first_step, last_step, soften, jitter = REFINEMENTS[tries % len(REFINEMENTS)]
        search = SmoothedAscent(steps=length, first_step=first_step, last_step=last_step, soften=soften, jitter=jitter)
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.closest_start(self.gauge, rows))


class FromSmallest(Ascent):
    """Behind a cliff in the loss, a row's margin is large although it has an example just beyond the budget."""

    name = "ascent from the smallest example"
    kind = FEW_FEATURES
    serves = (Wanted.NEAR,)
    gauge = Gauge.SIZE

    def length(self, tries: int) -> int:
        return 3 * super().length(0) // 2

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = SmoothedAscent(steps=length, first_step=0.5, last_step=0.02, soften=SOFTER[1])
        if tries % 2:
            search = SmoothedAscent(steps=length, first_step=1, soften=SOFTER[0], jitter=0.5)
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows))


class FromSmallestAgain(Ascent):
    """For the rows in doubt, once their examples have been shrunk. Those often lie where no ascent has been."""

    name = "ascent from the smallest example, in doubt"
    insists = True

    def most_tries(self) -> float:
        return 0

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        first_step, last_step, soften, jitter = REFINEMENTS[(tries + 1) % len(REFINEMENTS)]
        search = SmoothedAscent(steps=length, first_step=first_step, last_step=last_step, soften=soften, jitter=jitter)
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows))


class FromJustBeyond(Ascent):
    """Shrinking stops a little short, which moves a point of the curve where many examples are about that large."""

    name = "ascent from an example just beyond"
    serves = (Wanted.NEAR,)
    gauge = Gauge.SIZE

    def opening(self, rows: Tensor) -> Tensor:
        if self.goal.eps == self.shard.eps:  # where every row has had more than this
            return rows[:0]
        return rows[self.shard.ledger.size[rows] <= JUST_BEYOND * self.goal.eps]

    def most_tries(self) -> float:
        return 0

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        start = self.goal.smallest_start(rows)
        return SmoothedAscent(steps=length).stepwise(self.shard, rows, self.goal.eps, start=start)
