"""Whether the scores can be believed.

A service can change its scores so that the margin rises on the way to a wrong answer (Chen et al. 2022). Its labels
cannot lie, so they show where the boundary is, and the scores on a line towards it show which way they lean.
"""

import torch
from torch import Tensor

from unmask.attacks import Square
from unmask.attacks.arms.by_labels import WrongPoints
from unmask.attacks.turning_square import TurningSquare
from unmask.checks.codes import finding
from unmask.checks.statistics import beats
from unmask.core.needs import BUDGET, DEFAULT_SEARCHES, STEADY
from unmask.core.notes import Leaning
from unmask.core.shard import Shard
from unmask.core.stage import Need, Through
from unmask.engine.step import Scope, Step
from unmask.engine.steps.by_queries import Trust, affordable_queries, as_judged, trust_in_gradient
from unmask.threats.searches import SQUARES

LINES, FEWEST_LINES, HALVINGS, POINTS = 8, 2, 8, 24
REVERSED, DOUBTFUL = 0.7, 0.3  # the share of steps towards the boundary on which the margin rises
JUMP = 8  # times the median step
SIGNIFICANCE = 0.05
SHARE_OF_CHECKS = 0.8


class ScoreTest(Step):
    name = "test of the scores"
    kind = SQUARES
    needs = (
        Need("scores", lambda facts: Through.SCORES in facts.views),
        Need("a model that rejects nothing", lambda facts: not facts.rejects),
        STEADY,
        BUDGET,
        DEFAULT_SEARCHES,
    )
    scope = Scope.EVERY_SEARCH

    def search(self) -> None:
        target = self.shard.case.target
        if trust_in_gradient(self.audit, self.shard) is not Trust.NONE or self.ledger.goals is not None:
            return
        if target.coarse or target.reader.top_k == 1:  # the searches by labels run in full anyway
            return
        shard, queries = as_judged(self.audit, self.shard), HALVINGS + POINTS + 1
        with shard.sparingly():
            rows = self.rows[: int(min(LINES, SHARE_OF_CHECKS * shard.queries_left / (queries + 1)))]
            fits = shard.oracle.rows_sent(len(rows)) * (queries + 1) <= SHARE_OF_CHECKS * shard.queries_left
            if fits and len(rows) >= FEWEST_LINES:
                shard.notes.leaning = _leaning(shard, rows)


class MisleadingScores(Step):
    """Where the test was not clear, reading the scores in reverse is tried on the rows that still stand."""

    name = "search against misleading scores"
    kind = SQUARES
    needs = ScoreTest.needs
    scope = Scope.EVERY_SEARCH

    def search(self) -> None:
        shard, leaning = as_judged(self.audit, self.shard), self.shard.notes.leaning
        rows = self.ledger.standing(self.eps, self.rows)
        if leaning.reversed or not leaning.doubtful or not len(rows):
            return
        queries = affordable_queries(shard, len(rows), shard.effort.queries, 0.4)
        if not queries:
            return
        fell = rows[TurningSquare(queries=queries, jump=leaning.jump).attempt(shard, rows, self.eps).won]
        if beats(len(fell), 0, SIGNIFICANCE):  # more queries alone might have done as much
            again = Square(queries=queries).attempt(shard.beside("comparison"), fell, self.eps).won
            shard.notes.leaning = leaning._replace(reversed=beats(int((~again).sum()), 0, SIGNIFICANCE))

    def follow_up(self) -> None:
        leaning = self.shard.notes.leaning
        if not leaning.reversed:
            return
        message = (
            f"The scores are reversed, so they lead a search astray: the margin rose on {leaning.rising} of "
            f"{leaning.steps} small steps towards a wrong answer."
        )
        found = finding("misleading-scores", message, kind="wrong", repair="read small changes in reverse")
        self.shard.result.checklist.extend([found])


def _leaning(shard: Shard, rows: Tensor) -> Leaning:
    oracle, space = shard.oracle, shard.case.space
    x, labels = shard.ledger.x[rows], shard.ledger.labels[rows]
    (move,) = WrongPoints(shard).moves(rows)

    def margins(shares: Tensor) -> Tensor:
        points = space.on_grid(space.clip((x + shares[..., None] * move).flatten(0, 1)))
        return oracle.criterion.margin(oracle.scores(points), labels.repeat(len(shares))).view_as(shares)

    still_right = x.new_zeros(1, len(x))
    for halving in range(1, HALVINGS + 1):
        further = still_right + 0.5**halving
        still_right = torch.where(margins(further) > 0, further, still_right)
    seen = margins(still_right * torch.linspace(0.5, 1, POINTS + 1).to(x)[:, None])
    changes = seen.diff(dim=0)[(seen[1:] > 0) & (seen[:-1] > 0)].nan_to_num(0, 0, 0)
    changes = changes[changes != 0]
    if len(changes) < 2 * POINTS:
        return Leaning()
    jumps = changes.abs()[changes.abs() > JUMP * changes.abs().median()]
    rising, steps = int((changes > 0).sum()), len(changes)
    jump = float(jumps.median()) / 4 if len(jumps) else 1e30
    return Leaning(rising, steps, jump, doubtful=rising >= DOUBTFUL * steps, reversed=rising >= REVERSED * steps)
