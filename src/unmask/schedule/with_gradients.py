"""The default schedule where gradients can be followed."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.linear_step import LinearStep, shortlist
from unmask.attacks.smoothed_ascent import MinimumNormAscent, SmoothedAscent
from unmask.core.effort import BudgetEffort, in_proportion
from unmask.core.results import SearchCounts
from unmask.schedule.base import Schedule
from unmask.schedule.families import BLURS, JITTER, SOFT, SOFTER
from unmask.schedule.rounds import Rounds

PILOT_ROWS = 16


@dataclass
class GradientSchedule(Schedule):
    """A survey of each row's smallest example, then rounds of searches at each budget, then smaller examples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threat = self.case.threat
        self.rivals: Tensor | None = None
        self.linear_move = torch.zeros_like(self.ledger.x)
        self.from_row = torch.zeros_like(self.ledger.open)  # broken, at any size, by gradients from the row itself

    def survey(self) -> None:
        """Find a first smallest example for every row, and its nearest wrong classes."""
        targeted = self.ledger.goals is not None
        if self.preset.thrifty and not targeted:
            self._survey(self.rows, self.runner.rivals[self.rows, :1])
        if not len(rows := self._unsettled()):
            return
        nearest_first = self._survey(rows, None if targeted else shortlist(self.runner, rows, self.preset.rivals))
        if nearest_first is not None:
            self.rivals = rows.new_zeros(len(self.ledger.x), nearest_first.shape[1])
            self.rivals[rows] = nearest_first

    def at_budget(self) -> None:
        eps = self.threat.eps
        self.survey()
        fallen = len(self.rows) - len(self.ledger.standing(eps))
        self.counts.add(attacked=len(self.rows), broken_by=Counter(plain=fallen))
        self._rounds(eps, self.preset.main, self.rows, self.counts)

    def curve(self) -> None:
        eps = self.threat.eps
        self._rounds(2 * eps, self.preset.curve, self.rows, SearchCounts())
        self._unbounded()
        self._shrink_full_size()
        self._polish()
        self._rounds(eps / 2, self.preset.curve, self.ledger.broken(eps).nonzero()[:, 0], SearchCounts())

    def _survey(self, rows: Tensor, rivals: Tensor | None) -> Tensor | None:
        reach = LinearStep(rivals)
        self.from_row[rows] |= self.runner.attempt(reach, rows, 0, stop_early=False).won
        self.linear_move[rows] = reach.move
        self.from_row[rows] |= self._tighten(
            rows, MinimumNormAscent(steps=self.preset.survey, first_step=1), reach.move
        )
        return reach.rivals

    def _unsettled(self) -> Tensor:
        """The rows whose smallest example is worth more work."""
        return self.ledger.standing(self.threat.eps / 2, self.rows) if self.preset.thrifty else self.rows

    def _best_guess(self, rows: Tensor) -> Tensor:
        found = self.ledger.size[rows, None].isfinite()
        return torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], self.linear_move[rows])

    def _rounds(self, eps: float, effort: BudgetEffort, rows: Tensor, counts: SearchCounts) -> None:
        if eps > 0 and len(rows := self.ledger.standing(eps, rows)):
            Rounds(self.runner, eps, effort, self.rivals, counts).run(rows, self._best_guess(rows))

    def _tighten(self, rows: Tensor, search: MinimumNormAscent, start: Tensor) -> Tensor:
        return self.runner.attempt(search, rows, 0, start=start, stop_early=False).won

    def _polish(self) -> None:
        """Longer, smoothed searches for the smallest example. Each gets all rows only if it pays on a pilot."""
        rows = self._unsettled()
        for steps, least_gain in self.preset.polish if len(rows) else ():
            searches = [MinimumNormAscent(steps=steps, soften=SOFT)]
            if self.threat.name != "linf":
                searches = [
                    MinimumNormAscent(steps=steps, soften=SOFTER[1], first_step=1),
                    MinimumNormAscent(steps=steps, soften=SOFT, blur=BLURS[0], first_step=0.3),
                ]
            if not sum(self._tighten_if_it_pays(rows, search, least_gain) for search in searches):
                return

    def _tighten_if_it_pays(self, rows: Tensor, search: MinimumNormAscent, least_gain: float) -> bool:
        shuffled, count = self.runner.shuffled(rows, "pilot"), in_proportion(PILOT_ROWS, len(rows))
        pilot, rest = shuffled[:count], shuffled[count:]
        before = self.ledger.size[pilot]
        self._tighten(pilot, search, self._best_guess(pilot))
        pays = bool((1 - self.ledger.size[pilot] / before).nan_to_num(0).mean() >= least_gain)
        if pays and len(rest):
            self._tighten(rest, search, self._best_guess(rest))
        return pays

    def _unbounded(self) -> None:
        """Let the budget grow to the whole input space for rows that gradients have not broken from the row itself."""
        diameter, linf = self.threat.diameter(self.ledger.case.space), self.threat.name == "linf"
        self.from_row[self.ledger.found_by("climb")] = True
        # A rough loss traps a plain ascent at any budget. Smoothing frees it, but cannot revive a dead gradient.
        soft = SmoothedAscent(steps=8, soften=SOFT if linf else SOFTER[1])
        noisy = SmoothedAscent(steps=20, jitter=JITTER) if linf else SmoothedAscent(steps=20, blur=BLURS[0])
        attempts = [(soft, diameter / 8)] * (diameter / 8 > 2 * self.threat.eps) + [(soft, diameter / 2)]
        for search, eps in [
            *attempts,
            (noisy, diameter / 2),
            (SmoothedAscent(steps=20, first_step=0.25), diameter),
            (noisy, diameter),
        ]:
            if len(rows := self.rows[~self.from_row[self.rows]]):
                self.from_row[rows] = self.runner.attempt(search, rows, eps).won
        self.counts.add(unbounded_tried=len(self.rows), unbounded_failed=int((~self.from_row[self.rows]).sum()))

    def _shrink_full_size(self) -> None:
        """Shrink the examples from searches at a fixed budget, which are as large as that budget."""
        if len(rows := self.ledger.found_by("climb", "square")):
            self._tighten(
                rows, MinimumNormAscent(steps=self.preset.survey, first_step=0.5, soften=SOFT), self._best_guess(rows)
            )
