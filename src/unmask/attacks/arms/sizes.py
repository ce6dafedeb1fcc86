"""Searches for each row's smallest example: the survey that comes first, and those that shrink what is found."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm, Evidence
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.hopskipjump import Bisect
from unmask.attacks.linear_step import Reach, linear_step, shortlist
from unmask.attacks.smoothed_ascent import MinimumNormAscent
from unmask.attacks.smoothing import BLURS, SOFT, SOFTER
from unmask.core.effort import QUICK, STANDARD
from unmask.core.needs import DEFAULT_SEARCHES, STEADY
from unmask.core.stage import Needs, Through
from unmask.threats.searches import DENSE_STEPS, EVERY_FEATURE, FEW_FEATURES, IN_A_BALL, SPARSE_STEPS

SURVEYED_VALUES = 1 << 20  # at once on a large model, since a search holds a dozen copies of its rows
FAR = 2.5  # budgets; the curve is only sketched out there
HALVINGS = 10


class Shrinking(Arm):
    kind = IN_A_BALL
    needs: ClassVar[Needs] = (DEFAULT_SEARCHES,)
    serves: ClassVar[tuple[Wanted, ...]] = (Wanted.SIZES,)
    gauge = Gauge.SIZE
    evidence = Evidence.PLAIN
    opens_anywhere = True

    def affordable(self, count: int, least: int) -> int:
        """A number of steps, or fewer in proportion on a view whose passes are dear."""
        return max(least, math.ceil(count / max(1, self.route.dearness))) if self.shard.effort.economises else count


class Survey(Shrinking):
    """Ranks each row's wrong classes by how near they are, and searches briefly for its smallest example."""

    name = "survey"
    through = (Through.GRADIENT, Through.DIFFERENCES)
    serves = (Wanted.BUDGET, Wanted.SIZES)
    precedes_proofs = True

    def __post_init__(self) -> None:
        effort, case = self.shard.effort, self.shard.case
        least = STANDARD if self.route.through is Through.DIFFERENCES else QUICK  # differences are few and cheap
        self.rivals = self.affordable(effort.rivals, least.rivals)
        self.steps = self.affordable(effort.survey, least.survey)
        self.enough = effort.small_enough(case.target) * case.threat.eps

    def opening(self, rows: Tensor) -> Tensor:
        return rows[~self.shard.notes.surveyed[rows]]

    def most_tries(self) -> float:
        return 0

    def length(self, tries: int) -> int:
        return self.rivals + self.steps

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[None]:
        ledger, notes = self.shard.ledger, self.shard.notes
        if notes.linear_move is None:
            notes.linear_move = torch.zeros_like(ledger.x)
        broken = ledger.broken()
        at_once = max(self.shard.oracle.batch_size, SURVEYED_VALUES // self.shard.case.space.features)
        for part in rows.split(at_once):
            if ledger.goals is None:
                yield from self._towards_rivals(part)
            else:
                yield from self._step(part, None)
                yield from self._tighten(part)
        notes.surveyed[rows] = True
        notes.fell_at_once |= ledger.broken() & ~broken

    def _towards_rivals(self, rows: Tensor) -> Steps[None]:
        """The runner-up goes first. On a weak model it settles most rows, which spares them the other classes."""
        shard, notes = self.shard, self.shard.notes
        near_enough = 2 * self.enough or -math.inf
        runner_up = yield from self._step(rows, shard.rivals[rows, :1], tried_within=near_enough)
        was_near = runner_up.distances[:, 0] <= near_enough
        yield from self._tighten(rows[was_near])

        unsettled = ~shard.ledger.broken(self.enough)[rows]
        rows, was_near = rows[unsettled], was_near[unsettled]
        if not len(rows):
            return
        rivals = shortlist(shard, rows, self.rivals)
        reach = yield from self._step(rows, rivals[:, 1:], runner_up.at(unsettled))
        order = reach.distances.argsort(dim=1, stable=True)
        if notes.nearest_rivals is None:
            notes.nearest_rivals = shard.rivals[:, : rivals.shape[1]].clone()
        notes.nearest_rivals[rows] = rivals.gather(1, order)
        yield from self._tighten(rows[~was_near | (order[:, 0] != 0)])

    def _step(
        self, rows: Tensor, rivals: Tensor | None, known: Reach | None = None, tried_within: float = math.inf
    ) -> Steps[Reach]:
        notes = self.shard.notes
        assert notes.linear_move is not None
        reach, won = yield from linear_step(self.shard, rows, rivals, known, tried_within=tried_within)
        notes.linear_move[rows] = reach.move
        notes.fell_from_row[rows] |= won
        return reach

    def _tighten(self, rows: Tensor) -> Steps[None]:
        shard, notes = self.shard, self.shard.notes
        assert notes.linear_move is not None
        rows = shard.ledger.standing(self.enough, rows)
        if not len(rows):
            return
        # Where the budget can go to a few features, a first size says too little to stop by.
        may_stop = EVERY_FEATURE in shard.case.threat.searches and shard.eps > 0 and shard.effort.economises
        search = MinimumNormAscent(steps=self.steps, first_step=1, far=FAR if may_stop else None)
        trial = yield from search.stepwise(shard, rows, self.enough, start=notes.linear_move[rows])
        notes.fell_from_row[rows] |= trial.won


class Loosened(Shrinking):
    """A first shrinking of the examples that are as large as their search's budget."""

    def opening(self, rows: Tensor) -> Tensor:
        return rows[self.shard.ledger.loose()[rows]]

    def most_tries(self) -> float:
        return 0


class Bisection(Loosened):
    name = "bisection"
    through = (Through.PROXY, Through.LABELS)
    passes_per_point = 1

    def length(self, tries: int) -> int:
        return 1 + HALVINGS

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        shard = self.shard.beside(oracle=self.route.whole)
        return Bisect(steps=max(1, length - 1)).stepwise(shard, rows, 0, start=self.goal.smallest_start(rows))


class Tighten(Loosened):
    name = "tightening"

    def length(self, tries: int) -> int:
        return self.affordable(self.shard.effort.survey, QUICK.survey)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        search = MinimumNormAscent(steps=length, soften=SOFT)
        return search.stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows))


class Polish(Shrinking):
    """A longer, smoothed search from the smallest example."""

    needs = (*Shrinking.needs, STEADY)
    fade = 0.3

    def floor(self) -> int:
        """A pilot would miss the few rows that gain much. Where none is run, sizes are not cared for."""
        return 1 if self.goal.pace.pilot else 0

    def polish(self, steps: int) -> MinimumNormAscent:
        return MinimumNormAscent(steps=steps, soften=SOFT / 2)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        return self.polish(length).stepwise(self.shard, rows, self.goal.eps, start=self.goal.smallest_start(rows))


class SoftPolish(Polish):
    name = "polish with soft slopes"
    kind = DENSE_STEPS


class SofterPolish(Polish):
    name = "polish with wide slopes"
    kind = FEW_FEATURES

    def floor(self) -> int:
        return super().floor() if SPARSE_STEPS in self.shard.case.threat.searches else 0

    def length(self, tries: int) -> int:
        return super().length(tries) + 10

    def polish(self, steps: int) -> MinimumNormAscent:
        return MinimumNormAscent(steps=steps, soften=SOFTER[1], first_step=1)


class BlurredPolish(SofterPolish):
    name = "polish with blur"
    kind = SPARSE_STEPS

    def floor(self) -> int:
        return 0

    def polish(self, steps: int) -> MinimumNormAscent:
        return MinimumNormAscent(steps=steps, soften=SOFT, blur=BLURS[0], first_step=0.3)
