"""The search at one budget: a short climb for every row, then longer searches where they can still pay.

Each family of search starts on a pilot: the rows nearest to breaking, and a random sample of the others. The
largest drop in margin that it achieves says how far it reaches on this model, and in the next round it gets the
rows within that reach. So a family that gains nothing costs one pilot, and a fall in the sample widens it.

Where a fresh start gains much on the pilot, margins say little about which rows will fall. Every row then gets
that search before the rounds go on.
"""

import math

import torch
from torch import Tensor

from unmask.attacks.siege import Siege
from unmask.ledger.book import lowest_of_each
from unmask.schedule.effort import FULL_SHARD, Plan
from unmask.schedule.families import SOFTER, Families, Family
from unmask.schedule.progress import Progress

# The loss is rough if some margin falls by this share of the median one: in the opening, or in a later fresh start.
ROUGH_OPENING, ROUGH_RESTART = 0.25, 0.1


class Ladder:
    def __init__(self, siege: Siege, eps: float, plan: Plan, rivals: Tensor | None, progress: Progress) -> None:
        self.siege, self.ledger, self.eps, self.progress = siege, siege.ledger, eps, progress
        self.plan = plan.scaled(len(self.ledger.x))
        self.margin = torch.full_like(self.ledger.x[:, 0], torch.inf)
        self.families = Families(siege, rivals, torch.zeros_like(self.ledger.x))
        self.rows = self.sample = self.ledger.labels[:0]
        self.rough = False
        self.left = plan.allowance * max(len(self.ledger.x), FULL_SHARD // 2)

    def climb(self, rows: Tensor, start: Tensor) -> None:
        plan, families, self.rows = self.plan, self.families, rows
        families.closest[rows] = start
        self._open()
        self.sample = self.siege.shuffled(self._standing()[plan.pilot :], "sample")[: plan.sample]

        gains = dict.fromkeys([*families.screens(), *families.refinements(every=plan.exact)], 0.0)
        late = 0
        for families.round, (steps, share) in enumerate(plan.rounds + plan.rounds[-1:] * plan.repeats):
            before = len(self._standing())
            if not before or (families.round and self.left <= 0) or (families.round >= len(plan.rounds) and not late):
                break
            for family in gains:
                if not (plan.exact or self.rough or family in families.screens()):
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
        self.progress.rough |= self.rough
        self.progress.late += late if len(self._standing()) else 0
        self.progress.sampled += len(self.sample)
        self.progress.sample_fell += len(self.sample) - len(self.ledger.standing(self.eps, self.sample))

    def _open(self) -> None:
        """Plain gradients go first on the nearest rows, so that the report can say what smoothing added."""
        plan, families = self.plan, self.families
        sizes, order = self.ledger.size[self.rows].sort(stable=True)
        rows = self.rows[order]
        self._gain(families.plain, rows[: max(plan.pilot, int(plan.plain * len(rows)))], plan.opening)
        within = (sizes <= plan.horizon * self.eps) | sizes.isinf()
        near = self.ledger.standing(self.eps, rows[within])
        gain = self._gain(families.soft, near, plan.opening)
        edge = near[-plan.pilot :]
        if len(self.ledger.standing(self.eps, edge)) <= len(edge) / 2:  # the sizes misled, so the rest may fall too
            gain = max(gain, self._gain(families.soft, rows[~within], plan.opening))
        self._rough(gain, ROUGH_OPENING)

    def _rough(self, gain: float, share: float) -> bool:
        margins = self.margin[self._standing()]
        rough = gain > share * float(margins[margins.isfinite()].median().nan_to_num(math.inf))
        self.rough |= rough
        return rough

    def _screen(self, family: Family, pilot: Tensor) -> None:
        steps, share = self.plan.screen
        rows = self._standing()
        rows = rows[: math.ceil(share * len(rows))]
        self._gain(family, rows[~torch.isin(rows, pilot)], steps)
        if family == self.families.softer:
            self.families.softness = SOFTER[0]

    def _standing(self) -> Tensor:
        """Nearest to breaking first."""
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _chosen(self, gain: float, share: float) -> Tensor:
        """The pilot; later, the rows within reach, up to a share of all. The sample goes wherever others do."""
        rows, sample = self._standing(), self.ledger.standing(self.eps, self.sample)
        if self.families.round:
            widened = 2 ** (len(self.sample) - len(sample))
            rows = rows[: max(self.plan.pilot, int(widened * share * len(rows)))]
            rows = rows[self.margin[rows] <= widened * self.plan.reach * gain]
        else:
            rows = rows[: self.plan.pilot]
        return torch.cat([rows, sample]).unique() if len(rows) else rows

    def _gain(self, family: Family, rows: Tensor, steps: int) -> float:
        """Run a family on some rows, and return the largest drop in margin."""
        if not len(rows):
            return 0.0
        move, before, standing = family(rows, steps), self.margin[rows], len(self.ledger.standing(self.eps))
        trial = self.siege.attempt(move.search, move.rows, self.eps, start=move.start, rivals=move.rivals)
        self.left -= int(trial.backward.sum())
        self.progress.broken_by[move.kind] += standing - len(self.ledger.standing(self.eps))
        if move.search.minimal:  # it also looks beyond the budget
            trial = trial[trial.size <= self.eps]
        best = trial[lowest_of_each(trial.rows, trial.margin)]
        best = best[best.margin <= self.margin[best.rows]]
        self.margin[best.rows], self.families.closest[best.rows] = best.margin, best.point - self.ledger.x[best.rows]
        return float((before - self.margin[rows].clamp(min=0)).nan_to_num(0, 0, 0).max())
