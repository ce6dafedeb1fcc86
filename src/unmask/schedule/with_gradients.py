"""The default schedule where gradients can be followed."""

from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from unmask.attacks.climb import Climb, Tighten
from unmask.attacks.reach import Reach, shortlist
from unmask.attacks.siege import Siege
from unmask.schedule.effort import Plan, Preset
from unmask.schedule.ladder import BLURS, Ladder
from unmask.schedule.progress import Progress

PILOT_ROWS = 16
WORTHWHILE_GAIN = 0.025  # in the mean size of the pilot's examples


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
        siege, rows = self.siege, self.rows
        reach = Reach(shortlist(siege, rows, self.preset.rivals) if self.ledger.goals is None else None)
        self.from_row[rows] = siege.attempt(reach, rows, 0, stop_early=False).won
        if reach.rivals is not None:
            self.rivals = rows.new_zeros(len(self.ledger.x), reach.rivals.shape[1])
            self.rivals[rows] = reach.rivals
        self.linear_move[rows] = reach.move
        self.from_row[rows] |= self._tighten(rows, Tighten(steps=self.preset.survey, first_step=1), reach.move)

    def at_budget(self) -> None:
        eps = self.threat.eps
        self.survey()
        self.progress.attacked += len(self.rows)
        self.progress.broken_by["plain"] += len(self.rows) - len(self.ledger.standing(eps))
        self._ladder(eps, self.preset.main, self.rows, self.progress)

    def curve(self) -> None:
        eps = self.threat.eps
        self._polish()
        self._ladder(2 * eps, self.preset.flank, self.rows, Progress())
        self._unbounded()
        self._tighten_pinned()
        self._ladder(eps / 2, self.preset.flank, self.ledger.broken(eps).nonzero()[:, 0], Progress())

    def _best_guess(self, rows: Tensor) -> Tensor:
        found = self.ledger.size[rows, None].isfinite()
        return torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], self.linear_move[rows])

    def _ladder(self, eps: float, plan: Plan, rows: Tensor, progress: Progress) -> None:
        if eps > 0 and len(rows := self.ledger.standing(eps, rows)):
            Ladder(self.siege, eps, plan, self.rivals, progress).climb(rows, self._best_guess(rows))

    def _tighten(self, rows: Tensor, search: Tighten, start: Tensor) -> Tensor:
        return self.siege.attempt(search, rows, 0, start=start, stop_early=False).won

    def _polish(self) -> None:
        """Longer, jittered searches for the smallest example, for as long as they pay."""
        ledger = self.ledger
        for index, steps in enumerate(self.preset.polish):
            if index % 2 or self.threat.name == "linf":
                search = Tighten(steps=steps, jitter=1, first_step=0.3 if index else 0.5)
            else:
                search = Tighten(steps=steps, blur=BLURS[index // 2 % len(BLURS)], first_step=0.3)
            shuffle = torch.randperm(len(self.rows), generator=self.siege.generator("pilot"), device=self.rows.device)
            pilot, rest = self.rows[shuffle[:PILOT_ROWS]], self.rows[shuffle[PILOT_ROWS:]]
            before = ledger.size[pilot]
            self._tighten(pilot, search, self._best_guess(pilot))
            pays = (1 - ledger.size[pilot] / before).nan_to_num(0).mean() >= WORTHWHILE_GAIN
            if not pays:
                return
            if len(rest):
                self._tighten(rest, search, self._best_guess(rest))

    def _unbounded(self) -> None:
        """Let the budget grow to the whole input space for rows that gradients have not broken from the row itself."""
        diameter = self.threat.diameter(self.ledger.case.space)
        # A rough loss traps a plain ascent at any budget. Smoothing frees it, but cannot revive a dead gradient.
        smoothed = Climb(steps=20, jitter=1.5) if self.threat.name == "linf" else Climb(steps=20, blur=BLURS[0])
        for eps, search in product(
            (diameter / 8, diameter / 2, diameter), (Climb(steps=20, first_step=0.25), smoothed)
        ):
            if len(rows := self.rows[~self.from_row[self.rows]]):
                self.from_row[rows] = self.siege.attempt(search, rows, eps).won
        self.progress.unbounded_tried += len(self.rows)
        self.progress.unbounded_failed += int((~self.from_row[self.rows]).sum())

    def _tighten_pinned(self) -> None:
        """An example from a search at a fixed budget is as large as that budget, however small it could be."""
        rows = self.rows.new_tensor([row for row, name in enumerate(self.ledger.finder) if name in ("climb", "square")])
        if len(rows):
            self._tighten(rows, Tighten(steps=2 * self.preset.survey, first_step=0.25), self._best_guess(rows))
