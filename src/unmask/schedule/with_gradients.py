"""The default schedule where gradients can be followed."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from unmask.attacks.linear_step import linear_step, shortlist
from unmask.attacks.smoothed_ascent import MinimumNormAscent, SmoothedAscent
from unmask.attacks.smoothing import BLURS, JITTER, SOFT, SOFTER
from unmask.core.effort import BudgetEffort, in_proportion
from unmask.core.results import SearchCounts
from unmask.schedule.base import Schedule
from unmask.schedule.rounds import Rounds
from unmask.threats import Linf

PILOT_ROWS = 16
SURVEYED_VALUES = 1 << 20  # at once, since a search holds a dozen copies of its rows
FAR = 2.5  # budgets; the curve is only sketched out there


class GradientSchedule(Schedule):
    """A survey of each row's smallest example, then rounds of searches at each budget, then smaller examples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.linf = isinstance(self.threat, Linf)  # other norms can spend the budget on a few features
        self.rivals: Tensor | None = None
        self.linear_move = torch.zeros_like(self.ledger.x)
        self.from_row = torch.zeros_like(self.ledger.open)  # broken, at any size, by gradients from the row itself

    def survey(self) -> None:
        """Find a first smallest example for every row, and its nearest wrong classes."""
        targeted, rows = self.ledger.goals is not None, self.rows
        if first := self.preset.nearest_first and not targeted and len(rows) > 0:
            for part in rows.split(max(self.runner.oracle.batch_size, SURVEYED_VALUES // self.case.space.features)):
                self._step(part, None)
                self._tighten(part)
        if not len(rows := self._unsettled()):
            return
        nearest_first = self._step(rows, None if targeted else shortlist(self.runner, rows, self.preset.rivals))
        if nearest_first is not None:
            self.rivals = rows.new_zeros(len(self.ledger.x), nearest_first.shape[1])
            self.rivals[rows] = nearest_first
            rows = rows[nearest_first[:, 0] != self.runner.rivals[rows, 0]] if first else rows
        self._tighten(rows)

    def at_budget(self) -> None:
        self.survey()
        fallen = len(self.rows) - len(self.ledger.standing(self.eps))
        self.counts.add(attacked=len(self.rows), broken_by=Counter(plain=fallen))
        if not (self.preset.sparing and self.runner.oracle.random):  # the race has spent those draws better
            self.runner.prove_cheaply()
            self._rounds(self.eps, self.preset.main, self.rows[~self.ledger.safe()[self.rows]], self.counts)

    def curve(self) -> None:
        if self.preset.sparing:  # the race has searched the other budgets
            self._unbounded()
            return
        self._rounds(2 * self.eps, self.preset.curve, self.rows, SearchCounts())
        self._unbounded()
        if longer := self.counts.rough or not self.linf:  # there the polish also breaks rows
            self._shrink_climbs()
        self._polish(10 if longer and self.preset.may_economise else 0)
        self._shrink_climbs()
        # What is smooth within the budget is smooth within half of it.
        half = (
            self.preset.curve
            if self.counts.rough or self.preset.main.patient
            else replace(self.preset.curve, rounds=())
        )
        self._rounds(self.eps / 2, half, self.ledger.broken().nonzero()[:, 0], SearchCounts())

    def _shrink_climbs(self) -> None:
        """Shrinks the examples that are as large as their search's budget."""
        if len(rows := self.ledger.found_by("climb", "square")):
            self._minimise(rows, MinimumNormAscent(steps=self.preset.survey, soften=SOFT))

    def _step(self, rows: Tensor, rivals: Tensor | None) -> Tensor | None:
        move, won, nearest_first = linear_step(self.runner, rows, rivals)
        self.linear_move[rows], self.from_row[rows] = move, self.from_row[rows] | won
        return nearest_first

    def _tighten(self, rows: Tensor) -> None:
        if len(rows := self._unsettled(rows)):
            far = FAR if self.linf and self.eps and self.preset.may_economise else None
            search = MinimumNormAscent(steps=self.preset.survey, first_step=1, far=far)
            self.from_row[rows] |= self._minimise(rows, search, self.linear_move[rows])

    def _unsettled(self, rows: Tensor | None = None) -> Tensor:
        """Returns the rows whose smallest example is worth more work."""
        return self.ledger.standing(self.preset.small_enough * self.eps, self.rows if rows is None else rows)

    def _best_guess(self, rows: Tensor) -> Tensor:
        found = self.ledger.size[rows, None].isfinite()
        return torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], self.linear_move[rows])

    def _rounds(self, eps: float, effort: BudgetEffort, rows: Tensor, counts: SearchCounts) -> None:
        if eps > 0 and len(rows := self.ledger.standing(eps, rows)):
            Rounds(self.runner, eps, effort, self.rivals, counts).run(rows, self._best_guess(rows))

    def _minimise(self, rows: Tensor, search: MinimumNormAscent, start: Tensor | None = None) -> Tensor:
        """Searches for smaller examples, until they are small enough. Returns the rows for which it found any."""
        enough = self.preset.small_enough * self.eps
        return search.attempt(self.runner, rows, enough, start=self._best_guess(rows) if start is None else start).won

    def _polish(self, extra_steps: int) -> None:
        """Runs longer, smoothed searches for the smallest example. Each gets all rows only if it pays on a pilot."""
        rows = self._unsettled()
        for steps, least_gain in self.preset.polish if len(rows) else ():
            searches = [MinimumNormAscent(steps=steps + extra_steps, soften=SOFT)]
            if not self.linf:
                searches = [
                    MinimumNormAscent(steps=steps + extra_steps, soften=SOFTER[1], first_step=1),
                    MinimumNormAscent(steps=steps + extra_steps, soften=SOFT, blur=BLURS[0], first_step=0.3),
                ]
            if not sum(self._minimise_if_it_pays(rows, search, least_gain) for search in searches):
                return

    def _minimise_if_it_pays(self, rows: Tensor, search: MinimumNormAscent, least_gain: float) -> bool:
        shuffled, count = self.runner.shuffled(rows, "pilot"), in_proportion(PILOT_ROWS, len(rows))
        pilot, rest = shuffled[:count], shuffled[count:]
        before = self.ledger.size[pilot]
        self._minimise(pilot, search)
        pays = bool((1 - self.ledger.size[pilot] / before).nan_to_num(0).mean() >= least_gain)
        if pays and len(rest):
            self._minimise(rest, search)
        return pays

    def _unbounded(self) -> None:
        """Let the budget grow to the whole input space for rows that gradients have not broken from the row itself."""
        diameter = self.threat.diameter(self.case.space)
        self.from_row[self.ledger.found_by("climb", "lead")] = True
        # A rough loss traps a plain ascent at any budget. Smoothing frees it, but cannot revive a dead gradient.
        soft = SmoothedAscent(steps=8, soften=SOFT if self.linf else SOFTER[1])
        noisy = SmoothedAscent(steps=20, jitter=JITTER) if self.linf else SmoothedAscent(steps=20, blur=BLURS[0])
        plain = SmoothedAscent(steps=20, first_step=0.25)
        attempts = [(soft, diameter / 8)] if diameter / 8 > 2 * self.eps else []
        attempts += [(soft, diameter / 2), (noisy, diameter / 2), (plain, diameter), (noisy, diameter)]
        for search, eps in attempts:
            if len(rows := self.rows[~self.from_row[self.rows]]):
                self.from_row[rows] = search.attempt(self.runner, rows, eps).won
        self.counts.add(unbounded_tried=len(self.rows), unbounded_failed=int((~self.from_row[self.rows]).sum()))
