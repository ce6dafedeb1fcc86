"""The default schedule where gradients can be followed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.attacks.climb import Climb, Tighten
from unmask.attacks.reach import Reach, shortlist
from unmask.attacks.siege import Siege
from unmask.schedule.effort import Plan, Preset, in_proportion
from unmask.schedule.families import BLURS, JITTER, SOFT, SOFTER
from unmask.schedule.ladder import Ladder
from unmask.schedule.progress import Progress

PILOT_ROWS = 16


@dataclass
class GradientSchedule:
    siege: Siege
    preset: Preset
    progress: Progress
    rivals: Tensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.ledger, self.threat = self.siege.ledger, self.siege.ledger.case.threat
        self.rows = self.ledger.standing(0)
        self.linear_move = torch.zeros_like(self.ledger.x)
        self.from_row = torch.zeros_like(self.ledger.open)  # broken, at any size, by gradients from the row itself

    def survey(self) -> None:
        """A first smallest example for every row, and its nearest wrong classes."""
        targeted = self.ledger.goals is not None
        if self.preset.thrifty and not targeted:
            self._survey(self.rows, self.siege.rivals[self.rows, :1])
        if not len(rows := self._unsettled()):
            return
        nearest_first = self._survey(rows, None if targeted else shortlist(self.siege, rows, self.preset.rivals))
        if nearest_first is not None:
            self.rivals = rows.new_zeros(len(self.ledger.x), nearest_first.shape[1])
            self.rivals[rows] = nearest_first

    def at_budget(self) -> None:
        eps = self.threat.eps
        self.survey()
        self.progress.attacked += len(self.rows)
        self.progress.broken_by["plain"] += len(self.rows) - len(self.ledger.standing(eps))
        self._ladder(eps, self.preset.main, self.rows, self.progress)

    def curve(self) -> None:
        eps = self.threat.eps
        self._ladder(2 * eps, self.preset.flank, self.rows, Progress())
        self._unbounded()
        self._tighten_pinned()
        self._polish()
        self._ladder(eps / 2, self.preset.flank, self.ledger.broken(eps).nonzero()[:, 0], Progress())

    def _survey(self, rows: Tensor, rivals: Tensor | None) -> Tensor | None:
        reach = Reach(rivals)
        self.from_row[rows] |= self.siege.attempt(reach, rows, 0, stop_early=False).won
        self.linear_move[rows] = reach.move
        self.from_row[rows] |= self._tighten(rows, Tighten(steps=self.preset.survey, first_step=1), reach.move)
        return reach.rivals

    def _unsettled(self) -> Tensor:
        """The rows whose smallest example is worth more work."""
        return self.ledger.standing(self.threat.eps / 2, self.rows) if self.preset.thrifty else self.rows

    def _best_guess(self, rows: Tensor) -> Tensor:
        found = self.ledger.size[rows, None].isfinite()
        return torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], self.linear_move[rows])

    def _ladder(self, eps: float, plan: Plan, rows: Tensor, progress: Progress) -> None:
        if eps > 0 and len(rows := self.ledger.standing(eps, rows)):
            Ladder(self.siege, eps, plan, self.rivals, progress).climb(rows, self._best_guess(rows))

    def _tighten(self, rows: Tensor, search: Tighten, start: Tensor) -> Tensor:
        return self.siege.attempt(search, rows, 0, start=start, stop_early=False).won

    def _polish(self) -> None:
        """Longer, smoothed searches for the smallest example. Each gets all rows only if it pays on a pilot."""
        rows = self._unsettled()
        for steps, least_gain in self.preset.polish if len(rows) else ():
            searches = [Tighten(steps=steps, soften=SOFT)]
            if self.threat.name != "linf":
                searches = [
                    Tighten(steps=steps, soften=SOFTER[1], first_step=1),
                    Tighten(steps=steps, soften=SOFT, blur=BLURS[0], first_step=0.3),
                ]
            if not sum(self._tighten_if_it_pays(rows, search, least_gain) for search in searches):
                return

    def _tighten_if_it_pays(self, rows: Tensor, search: Tighten, least_gain: float) -> bool:
        shuffled, count = self.siege.shuffled(rows, "pilot"), in_proportion(PILOT_ROWS, len(rows))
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
        soft = Climb(steps=8, soften=SOFT if linf else SOFTER[1])
        noisy = Climb(steps=20, jitter=JITTER) if linf else Climb(steps=20, blur=BLURS[0])
        attempts = [(soft, diameter / 8)] * (diameter / 8 > 2 * self.threat.eps) + [(soft, diameter / 2)]
        for search, eps in [
            *attempts,
            (noisy, diameter / 2),
            (Climb(steps=20, first_step=0.25), diameter),
            (noisy, diameter),
        ]:
            if len(rows := self.rows[~self.from_row[self.rows]]):
                self.from_row[rows] = self.siege.attempt(search, rows, eps).won
        self.progress.unbounded_tried += len(self.rows)
        self.progress.unbounded_failed += int((~self.from_row[self.rows]).sum())

    def _tighten_pinned(self) -> None:
        """An example from a search at a fixed budget is as large as that budget, however small it could be."""
        if len(rows := self.ledger.found_by("climb", "square")):
            self._tighten(rows, Tighten(steps=self.preset.survey, first_step=0.5, soften=SOFT), self._best_guess(rows))
