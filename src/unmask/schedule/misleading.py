"""The default schedule for scores, which first tests whether they can be believed.

A service can change its scores so that the margin rises on the way to a wrong answer (Chen et al. 2022). Its labels
cannot lie, so they show where the boundary is, and the scores on a line towards it show which way they lean.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unmask.attacks import Square
from unmask.attacks.turning_square import TurningSquare
from unmask.checks.codes import finding
from unmask.checks.statistics import beats
from unmask.record import Finding
from unmask.schedule.without_gradients import QuerySchedule, moves_to_wrong_points

LINES, HALVINGS, POINTS = 8, 8, 24
REVERSED, DOUBTFUL = 0.7, 0.3  # the share of steps towards the boundary on which the margin rises
JUMP = 8  # times the median step


class Leaning(NamedTuple):
    rising: int
    steps: int  # on which the margin moved at all
    jump: float  # a larger change is the edge of a piece

    def exceeds(self, share: float) -> bool:
        return self.steps >= 2 * POINTS and self.rising >= share * self.steps


class ScoreSchedule(QuerySchedule):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.leaning, self.misleads = Leaning(0, 0, 0.0), False

    def at_budget(self) -> None:
        self.leaning = self._leaning()
        self.misleads = self.leaning.exceeds(REVERSED)
        if self.misleads:
            self._squares(self.eps, self.rows, share=0.8)
            self._by_labels(self._standing(), self.queries // 3, share=0.9, eps=self.eps)
            return
        super().at_budget()
        rows = self._standing()
        if self.leaning.exceeds(DOUBTFUL) and len(rows) and (queries := self.affordable(rows, self.queries, 0.4)) > 0:
            won = TurningSquare(queries=queries, jump=self.leaning.jump).attempt(self.runner, rows, self.eps).won
            if beats(int(won.sum()), 0, 0.05):  # more queries alone might have done as much
                again = Square(queries=queries).attempt(self.runner.beside("comparison"), rows[won], self.eps).won
                self.misleads = beats(int((~again).sum()), 0, 0.05)

    def curve(self) -> None:
        if self.misleads:
            self.queries //= 4
        super().curve()

    def square(self, queries: int) -> Square:
        return TurningSquare(queries=queries, jump=self.leaning.jump) if self.misleads else super().square(queries)

    def findings(self) -> list[Finding]:
        message = (
            f"The scores are reversed, so they lead a search astray: the margin rose on {self.leaning.rising} of "
            f"{self.leaning.steps} small steps towards a wrong answer."
        )
        return [
            finding("misleading-scores", message, kind="wrong", repair="read small changes in reverse")
        ] * self.misleads

    def _leaning(self) -> Leaning:
        oracle, rows, cost = self.runner.oracle, self.rows[:LINES], HALVINGS + POINTS + 1
        plain = self.has_scores and not oracle.random and oracle.reject_column is None and self.ledger.goals is None
        if not (plain and self.eps and len(rows) and self.affordable(rows, cost, 0.05) == cost):
            return self.leaning
        x, labels, move = self.ledger.x[rows], self.ledger.labels[rows], moves_to_wrong_points(self.runner, rows)

        def margins(shares: Tensor) -> Tensor:
            points = self.case.space.on_grid(self.case.space.clip((x + shares[..., None] * move).flatten(0, 1)))
            return oracle.criterion.margin(oracle.scores(points), labels.repeat(len(shares))).view_as(shares)

        right = x.new_zeros(1, len(x))
        for halving in range(1, HALVINGS + 1):
            right += 0.5**halving * (margins(right + 0.5**halving) > 0)
        seen = margins(right * torch.linspace(0.5, 1, POINTS + 1).to(x)[:, None])
        changes = seen.diff(dim=0)[(seen[1:] > 0) & (seen[:-1] > 0)].nan_to_num(0, 0, 0)
        if not len(changes := changes[changes != 0]):
            return self.leaning
        jumps = changes.abs()[changes.abs() > JUMP * changes.abs().median()]
        return Leaning(int((changes > 0).sum()), len(changes), float(jumps.median()) / 4 if len(jumps) else 1e30)
