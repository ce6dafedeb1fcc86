"""The search at one budget: a short ascent for every row, then longer searches where they can still pay.

Each family of search starts on a pilot: the rows nearest to breaking, and a random sample of the others. The
largest drop in margin that it achieves says how far it reaches on this model, and in the next round it gets the
rows within that reach. So a family that gains nothing costs one pilot, and a fall in the sample widens it.

Where a fresh start gains much on the pilot, margins say little about which rows will fall. Every row then gets
that search before the rounds go on.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unmask.attacks import APGD, SigmaZero, Square
from unmask.attacks.base import Search
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import BLURS, JITTER, SOFT, SOFTER
from unmask.checks.effort import LEAST_GRADIENTS
from unmask.core.effort import FULL_SHARD, BudgetEffort
from unmask.core.ledger import lowest_of_each
from unmask.core.results import SearchCounts
from unmask.threats import L0, L1, Linf

# The loss is rough if some margin falls by this share of the median one: in the opening, or in a later fresh start.
ROUGH_OPENING, ROUGH_RESTART = 0.25, 0.1
MISLEADING = 1.25  # the survey's sizes are, if a row falls whose example was this many budgets away
LEAST_LANES = 16  # fewer make a call of the model little cheaper
QUERIES_PER_STEP = 3  # for Square; a query costs about a third of a gradient

Family = Callable[[Tensor, int], float]  # searches some rows for some steps, and returns the largest drop in margin


class Rounds:
    """Runs the families of search at one budget, on the rows that each can still reach."""

    def __init__(
        self, runner: Runner, eps: float, effort: BudgetEffort, rivals: Tensor | None, counts: SearchCounts
    ) -> None:
        self.runner, self.ledger, self.eps, self.counts = runner, runner.ledger, eps, counts
        self.threat, self.effort = self.ledger.case.threat, effort.scaled(len(self.ledger.x))
        self.rivals, self.rivals_tried = rivals, torch.zeros_like(self.ledger.labels)  # each row's, nearest first
        self.margin = torch.full_like(self.ledger.x[:, 0], torch.inf)
        self.closest = torch.zeros_like(self.ledger.x)  # the change that reached each row's lowest margin
        self.rows = self.sample = self.unopened = self.ledger.labels[:0]
        self.round, self.softness, self.rough = 0, SOFT, False
        self.paying: set[Family] = set()
        self.left = effort.allowance * max(len(self.ledger.x), FULL_SHARD // 2)
        self.least_lanes = min(LEAST_LANES, runner.oracle.batch_size // 4)

    def run(self, rows: Tensor, start: Tensor) -> None:
        effort, self.rows = self.effort, rows
        self.closest[rows] = start
        self._open()
        self.sample = self.runner.shuffled(self._standing()[effort.pilot :], "sample")[: effort.sample]

        # Restarts can break a row whose margin gave no hint of it.
        restarts = [self._jittered] if isinstance(self.threat, Linf) else [self._softer, self._blurred]
        gains, late = dict.fromkeys([*restarts, *self._refinements()], 0.0), 0
        for number, (steps, share) in enumerate(effort.rounds + effort.rounds[-1:] * effort.repeats):
            self.round, before = number, len(self._standing())
            if not before or (number and self.left <= 0) or (number >= len(effort.rounds) and not late):
                break
            for family in gains:
                if not self._worth_running(family, restarts):
                    continue
                if number and self.left <= 0:
                    break
                chosen = self._chosen(gains[family], share)
                gain = self._gain(family, chosen, steps)
                if len(self.ledger.standing(self.eps, chosen)) < len(chosen):
                    self.paying.add(family)
                gains[family] = max(gain, gains[family] / (2 if self.rough or effort.patient else 1))
                if number == 0 and family in restarts and self._rough(gain, ROUGH_RESTART):
                    self._screen(family, chosen)
            if effort.exact and (self.rough or len(self.ledger.standing(self.eps, self.sample)) < len(self.sample)):
                self._open_the_rest()
            # A round that was cut short says too little to clear the one before it.
            late = max(before - len(self._standing()), late * (self.left <= 0))
        fell = len(self.sample) - len(self.ledger.standing(self.eps, self.sample))
        late *= bool(len(self._standing()))
        self.counts.add(rough=self.rough, late=late, sampled=len(self.sample), sample_fell=fell)

    def _worth_running(self, family: Family, restarts: Sequence[Family]) -> bool:
        """On a smooth loss the pilot leaves only rows at the very edge, which need a finer search and no other."""
        if self.rough or family in restarts:
            return True
        goes_on = self.effort.patient or family == self._from_closest or family in self.paying
        return self.effort.exact and (not self.round or goes_on)

    def _open(self) -> None:
        """Runs the first short ascents. Plain gradients go first, so that the report can say what smoothing added."""
        effort = self.effort
        sizes, order = self.ledger.size[self.rows].sort(stable=True)
        rows = self.rows[order]
        self._gain(self._plain, rows[: max(effort.pilot, int(effort.plain * len(rows)))], effort.opening)
        within = (sizes <= effort.horizon * self.eps) | sizes.isinf()
        within |= effort.exact & (self.ledger.backward[rows] <= LEAST_GRADIENTS)
        near = self.ledger.standing(self.eps, rows[within])
        gain = self._gain(self._soft, near, effort.opening)
        edge = near[-effort.pilot :]
        self.unopened = rows[~within]
        misled = len(self.ledger.standing(self.eps, edge)) <= len(edge) / 2
        if effort.exact:
            far_off = rows[sizes > MISLEADING * self.eps]
            misled |= self._rough(gain, ROUGH_OPENING) or len(self.ledger.standing(self.eps, far_off)) < len(far_off)
        self._rough(max(gain, self._open_the_rest()) if misled else gain, ROUGH_OPENING)

    def _open_the_rest(self) -> float:
        rows, self.unopened = self.ledger.standing(self.eps, self.unopened), self.unopened[:0]
        return self._gain(self._soft, rows, self.effort.opening)

    def _rough(self, gain: float, share: float) -> bool:
        margins = self.margin[self._standing()]
        rough = gain > share * float(margins[margins.isfinite()].median().nan_to_num(math.inf))
        self.rough |= rough
        return rough

    def _screen(self, family: Family, pilot: Tensor) -> None:
        steps, share = self.effort.screen
        rows = self._standing()
        rows = rows[: math.ceil(share * len(rows))]
        self._gain(family, rows[~torch.isin(rows, pilot)], steps)
        if family == self._softer:
            self.softness = SOFTER[0]

    def _standing(self) -> Tensor:
        """Returns the rows that still stand, nearest to breaking first."""
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _chosen(self, gain: float, share: float) -> Tensor:
        """Returns the pilot, or in later rounds the rows within reach, up to a share of all. The sample joins them."""
        rows, sample = self._standing(), self.ledger.standing(self.eps, self.sample)
        if self.round:
            widened = 2 ** (len(self.sample) - len(sample))
            rows = rows[: max(self.effort.pilot, int(widened * share * len(rows)))]
            rows = rows[self.margin[rows] <= widened * self.effort.reach * gain]
            sample = sample if self.rough or self.effort.patient or widened > 1 else sample[:0]
        else:
            rows = rows[: self.effort.pilot]
        return torch.cat([rows, sample]).unique() if len(rows) else rows

    def _gain(self, family: Family, rows: Tensor, steps: int) -> float:
        return family(rows, steps) if len(rows) else 0.0

    def _attempt(self, kind: str, search: Search, rows: Tensor, **options: Tensor) -> float:
        """Runs a search, counts the rows that it breaks under `kind`, and returns the largest drop in margin."""
        before, standing = self.margin[rows], len(self.ledger.standing(self.eps))
        trial = search.attempt(self.runner, rows, self.eps, **options)
        self.left -= int(trial.backward.sum())
        self.counts.add(broken_by=Counter({kind: standing - len(self.ledger.standing(self.eps))}))
        if search.minimal:  # it also looks beyond the budget
            trial = trial[trial.size <= self.eps]
        best = trial[lowest_of_each(trial.rows, trial.margin)]
        best = best[best.margin <= self.margin[best.rows]]
        self.margin[best.rows], self.closest[best.rows] = best.margin, best.point - self.ledger.x[best.rows]
        return float((before - self.margin[rows].clamp(min=0)).nan_to_num(0, 0, 0).max())

    def _filled(self, rows: Tensor) -> Tensor:
        """Repeats the rows if they are few, since a larger batch then costs little more."""
        return rows.repeat(max(1, min(4, self.least_lanes // len(rows))))

    def _refinements(self) -> list[Family]:
        """Returns the families that run after the restarts in each round."""
        if not self.effort.exact:
            return [self._towards_rivals, self._from_closest]
        sparse = [self._sparse] if isinstance(self.threat, L1 | L0) else []
        square = [] if self.runner.oracle.random else [self._square]  # it would compare margins that differ by chance
        return [self._towards_rivals, *sparse, self._from_closest, *square]

    def _plain(self, rows: Tensor, steps: int) -> float:
        return self._attempt("plain", SmoothedAscent(steps=steps), rows, start=self.closest[rows])

    def _soft(self, rows: Tensor, steps: int) -> float:
        search = SmoothedAscent(steps=steps, first_step=1, last_step=0.08, soften=SOFT, loss="soft")
        return self._attempt("smoothed", search, rows)

    def _softer(self, rows: Tensor, steps: int) -> float:
        search = SmoothedAscent(steps=steps, first_step=1, soften=SOFTER[self.round % len(SOFTER)], loss="soft")
        return self._attempt("smoothed", search, rows)

    def _jittered(self, rows: Tensor, steps: int) -> float:
        """Ascends with noise, which smooths any model, also one whose ReLUs cannot be reached."""
        search = SmoothedAscent(steps=steps, last_step=0.1, soften=SOFT, jitter=JITTER, random_start=True, loss="soft")
        return self._attempt("smoothed", search, self._filled(rows))

    def _blurred(self, rows: Tensor, steps: int) -> float:
        search = SmoothedAscent(steps=steps, soften=SOFT, blur=BLURS[self.round % len(BLURS)])
        return self._attempt("smoothed", search, self._filled(rows))

    def _towards_rivals(self, rows: Tensor, steps: int) -> float:
        """Aims at each row's next wrong classes, nearest first. Other searches may all be drawn to the same one."""
        steps = max(8, 2 * steps // 5)
        search = SmoothedAscent(steps=steps, first_step=1, soften=self.softness, random_start=self.round > 2)
        if self.rivals is None:
            return self._attempt("smoothed", search, self._filled(rows))
        count = min(self.rivals.shape[1], max(3, self.least_lanes // len(rows)))
        ranks = (self.rivals_tried[rows] + torch.arange(count, device=rows.device)[:, None]) % self.rivals.shape[1]
        self.rivals_tried[rows] += count
        return self._attempt("smoothed", search, rows.repeat(count), rivals=self.rivals[rows, ranks].flatten())

    def _from_closest(self, rows: Tensor, steps: int) -> float:
        search = SmoothedAscent(steps=steps, first_step=0.3, last_step=0.02, soften=SOFT / 2, jitter=0.3)
        return self._attempt("smoothed", search, rows, start=self.closest[rows])

    def _sparse(self, rows: Tensor, steps: int) -> float:
        if isinstance(self.threat, L0):
            return self._attempt("plain", SigmaZero(steps=2 * steps), rows)
        return self._attempt("plain", APGD(steps=steps, loss="margin"), self._filled(rows))

    def _square(self, rows: Tensor, steps: int) -> float:
        """Runs Square, at first briefly from the closest point to see if it adds anything, and later afresh."""
        if self.round < 2:
            return self._attempt("square", Square(queries=QUERIES_PER_STEP * steps), rows, start=self.closest[rows])
        return self._attempt("square", Square(queries=3 * QUERIES_PER_STEP * steps), rows)
