"""The search at one budget: a short ascent for every row, then longer searches where they can still pay.

Each family of search starts on a pilot: the rows nearest to breaking, and a random sample of the others. The
largest drop in margin that it achieves says how far it reaches on this model, and in the next round it gets the
rows within that reach. So a family that gains nothing costs one pilot, and a fall in the sample widens it.

Where a fresh start gains much on the pilot, margins say little about which rows will fall. Every row then gets
that search before the rounds go on.
"""

import math
from collections import Counter

import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.effort import FULL_SHARD, BudgetEffort
from unmask.core.ledger import lowest_of_each
from unmask.core.results import SearchCounts
from unmask.schedule.families import Families, Family

# The loss is rough if some margin falls by this share of the median one: in the opening, or in a later fresh start.
ROUGH_OPENING, ROUGH_RESTART = 0.25, 0.1


class Rounds:
    """Runs the families of search at one budget, on the rows that each can still reach."""

    def __init__(
        self, runner: Runner, eps: float, effort: BudgetEffort, rivals: Tensor | None, counts: SearchCounts
    ) -> None:
        self.runner, self.ledger, self.eps, self.counts = runner, runner.ledger, eps, counts
        self.effort = effort.scaled(len(self.ledger.x))
        self.margin = torch.full_like(self.ledger.x[:, 0], torch.inf)
        self.families = Families(runner, rivals, torch.zeros_like(self.ledger.x))
        self.rows = self.sample = self.ledger.labels[:0]
        self.rough = False
        self.left = effort.allowance * max(len(self.ledger.x), FULL_SHARD // 2)

    def run(self, rows: Tensor, start: Tensor) -> None:
        effort, families, self.rows = self.effort, self.families, rows
        families.closest[rows] = start
        self._open()
        self.sample = self.runner.shuffled(self._standing()[effort.pilot :], "sample")[: effort.sample]

        gains = dict.fromkeys([*families.screens(), *families.refinements(every=effort.exact)], 0.0)
        late = 0
        for number, (steps, share) in enumerate(effort.rounds + effort.rounds[-1:] * effort.repeats):
            families.begin_round(number)
            before = len(self._standing())
            if not before or (families.round and self.left <= 0) or (families.round >= len(effort.rounds) and not late):
                break
            for family in gains:
                if not (effort.exact or self.rough or family in families.screens()):
                    continue
                if families.round and self.left <= 0:
                    break
                chosen = self._chosen(gains[family], share)
                gain = self._gain(family, chosen, steps)
                gains[family] = max(gain, gains[family] / 2)
                if families.round == 0 and family in families.screens() and self._rough(gain, ROUGH_RESTART):
                    self._screen(family, chosen)
            # A round that was cut short says too little to clear the one before it.
            late = max(before - len(self._standing()), late * (self.left <= 0))
        fell = len(self.sample) - len(self.ledger.standing(self.eps, self.sample))
        self.counts.add(
            rough=self.rough, late=late * bool(len(self._standing())), sampled=len(self.sample), sample_fell=fell
        )

    def _open(self) -> None:
        """Plain gradients go first on the nearest rows, so that the report can say what smoothing added."""
        effort, families = self.effort, self.families
        sizes, order = self.ledger.size[self.rows].sort(stable=True)
        rows = self.rows[order]
        self._gain(families.plain, rows[: max(effort.pilot, int(effort.plain * len(rows)))], effort.opening)
        within = (sizes <= effort.horizon * self.eps) | sizes.isinf()
        near = self.ledger.standing(self.eps, rows[within])
        gain = self._gain(families.soft, near, effort.opening)
        edge = near[-effort.pilot :]
        if len(self.ledger.standing(self.eps, edge)) <= len(edge) / 2:  # the sizes misled, so the rest may fall too
            gain = max(gain, self._gain(families.soft, rows[~within], effort.opening))
        self._rough(gain, ROUGH_OPENING)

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
        if family == self.families.softer:
            self.families.soften_further()

    def _standing(self) -> Tensor:
        """The rows that still stand, nearest to breaking first."""
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _chosen(self, gain: float, share: float) -> Tensor:
        """The pilot; later, the rows within reach, up to a share of all. The sample goes wherever others do."""
        rows, sample = self._standing(), self.ledger.standing(self.eps, self.sample)
        if self.families.round:
            widened = 2 ** (len(self.sample) - len(sample))
            rows = rows[: max(self.effort.pilot, int(widened * share * len(rows)))]
            rows = rows[self.margin[rows] <= widened * self.effort.reach * gain]
        else:
            rows = rows[: self.effort.pilot]
        return torch.cat([rows, sample]).unique() if len(rows) else rows

    def _gain(self, family: Family, rows: Tensor, steps: int) -> float:
        """Run a family on some rows, and return the largest drop in margin."""
        if not len(rows):
            return 0.0
        move, before, standing = family(rows, steps), self.margin[rows], len(self.ledger.standing(self.eps))
        trial = self.runner.attempt(move.search, move.rows, self.eps, start=move.start, rivals=move.rivals)
        self.left -= int(trial.backward.sum())
        self.counts.add(broken_by=Counter({move.kind: standing - len(self.ledger.standing(self.eps))}))
        if move.search.minimal:  # it also looks beyond the budget
            trial = trial[trial.size <= self.eps]
        best = trial[lowest_of_each(trial.rows, trial.margin)]
        best = best[best.margin <= self.margin[best.rows]]
        self.margin[best.rows], self.families.closest[best.rows] = best.margin, best.point - self.ledger.x[best.rows]
        return float((before - self.margin[rows].clamp(min=0)).nan_to_num(0, 0, 0).max())
