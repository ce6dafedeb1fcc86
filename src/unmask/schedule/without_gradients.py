"""The default schedule for scores or labels, and for gradients that cannot be trusted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks import Attack, HopSkipJump, Noise, RayS, Square
from unmask.attacks.boundary import Bisect
from unmask.attacks.climb import Climb
from unmask.attacks.siege import Siege
from unmask.gradients.views import Estimated
from unmask.ledger.case import far_points
from unmask.ledger.judge import fooled
from unmask.schedule.effort import PRESETS, Preset
from unmask.schedule.progress import Progress
from unmask.schedule.with_gradients import GradientSchedule

FEW_FEATURES = 64  # up to here, differences along every feature are cheaper than random search
SMOOTHING_PROBES = 25
NEAR = 1.5  # a row whose smallest example is within this factor of a budget gets a second, longer search


@dataclass
class QuerySchedule:
    """Under a query cap each search is shortened to a share of what the shard has left."""

    siege: Siege
    preset: Preset
    ceiling: float = math.inf  # the meter reading at which this shard's queries are spent
    among: Tensor | None = None  # the rows to attack, if not all

    def __post_init__(self) -> None:
        self.ledger, self.case = self.siege.ledger, self.siege.ledger.case
        self.rows, self.eps = self.ledger.standing(0, self.among), self.case.threat.eps
        self.has_scores = not self.case.target.reader.labels_only and self.siege.oracle.access != "labels"
        self.full = self.preset.queries
        self.cost = getattr(self.siege.oracle, "count", 1)  # draws behind each answer of a random target

    def at_budget(self) -> None:
        """Every search stops for a row once it is broken, so a cap goes to the rows that decide the figure."""
        if self.has_scores:
            self._with_differences()
            self._squares(self.eps, self.rows, share=0.6)
            before = len(self._standing())
            self._walk(self._standing(), self.full // 3, share=0.3, eps=self.eps)
            if len(self._standing()) == before and self.eps > 0:
                return
        else:
            self._run(Noise, self._standing(), self.eps, self.full // 100, share=0.01)
            self._walk(self._standing(), self.full, share=0.5, eps=self.eps)
        self._walk_again(self.eps, share=0.95)

    def curve(self) -> None:
        broken = self.rows[self.ledger.broken(self.eps)[self.rows]]
        self._walk(broken, self.full // 3 if self.has_scores else self.full, share=0.5)
        for eps, rows in ((2 * self.eps, self.rows), (self.eps / 2, broken)):
            if self.has_scores:
                self._squares(eps, rows, share=0.4)
            else:
                self._walk_again(eps, share=0.4)
        self.shrink(self.ledger.found_by("square", "noise"))

    def shrink(self, rows: Tensor) -> None:
        """An example from a search at a fixed budget is as large as that budget, however small it could be."""
        if len(rows) and self._affordable(rows, 11, share=0.8) == 11:
            self.siege.attempt(Bisect(), rows, 0, start=self.ledger.example[rows] - self.ledger.x[rows])

    def _standing(self) -> Tensor:
        return self.ledger.standing(self.eps, self.rows)

    def _affordable(self, rows: Tensor, wanted: int, share: float) -> int:
        if self.ceiling == math.inf or not len(rows):
            return wanted
        judging = 4 + 60 * self.case.target.random
        left = (self.ceiling - self.case.target.meter.forward) / self.case.target.rows_sent(len(rows))
        affordable = int((share * left - judging) / self.cost)
        self.siege.journal.starved |= affordable < wanted / 4
        return min(wanted, affordable)

    def _run(self, kind: type[Noise | Square], rows: Tensor, eps: float, queries: int, share: float) -> Tensor | None:
        """Returns the margins reached."""
        if not eps or not len(rows) or (queries := self._affordable(rows, queries, share)) < 1:
            return None
        return self.siege.attempt(kind(queries=queries), rows, eps).margin

    def _squares(self, eps: float, among: Tensor, share: float) -> None:
        rows = self.ledger.standing(eps, among)
        if (margins := self._run(Square, rows, eps, self.full, 0.75 * share)) is not None:
            closest = self.ledger.standing(eps, rows[margins.argsort(stable=True)])
            self._run(Square, closest[: max(16, len(closest) // 4)], eps, 2 * self.full, share)

    def _with_differences(self) -> None:
        space, siege = self.case.space, self.siege
        if (
            len(self.rows)
            and space.features <= FEW_FEATURES
            and self._affordable(self.rows, 400 * space.features, 0.3) == 400 * space.features
        ):
            step = max(1e-3, 1 / (space.levels - 1) if space.levels else 0, 10 * self.case.target.precision)
            oracle = Estimated(siege.oracle, space, step, space.features, siege.generator("differences"))
            schedule = GradientSchedule(siege.beside("differences", oracle), PRESETS["standard"], Progress())
            schedule.rows = self.rows
            schedule.survey()
        elif (
            self.eps
            and self._affordable(self.rows, self.full, 0.3) == self.full >= 300
            and len(rows := self._standing())
        ):
            step = self.case.threat.smoothing_step(space)
            oracle = Estimated(siege.oracle, space, step, SMOOTHING_PROBES, siege.generator("differences"))
            siege.beside("smoothed differences", oracle).attempt(
                Climb(steps=self.full // 150, jitter=0.01), rows, self.eps
            )

    def _walks(self, queries: int) -> list[Attack]:
        if self.case.threat.name != "linf":
            return [HopSkipJump(queries=queries)]
        return [RayS(queries=max(1, 3 * queries // 4)), HopSkipJump(queries=max(1, queries // 4))]

    def _walk(self, rows: Tensor, queries: int, share: float, eps: float = 0) -> None:
        """Search for the smallest example with labels alone, from the best one so far."""
        if not len(rows) or self._affordable(rows, queries, share) < 2:
            return
        donors = donor_moves(self.siege, rows)
        for walk in self._walks(max(2, self._affordable(rows, queries, share))):
            found = self.ledger.size[rows, None].isfinite()
            start = torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], donors)
            self.siege.attempt(walk, rows, eps, start=None if isinstance(walk, RayS) and not found.any() else start)

    def _walk_again(self, eps: float, share: float) -> None:
        rows = self.ledger.standing(eps, self.rows)
        if eps:
            self._walk(rows[self.ledger.size[rows] <= NEAR * eps], 2 * self.full, share, eps)


def donor_moves(siege: Siege, rows: Tensor) -> Tensor:
    """The change to the nearest other row, corner or grey point that the model would get wrong; 0 if there is none."""
    ledger, space = siege.ledger, siege.ledger.case.space
    extra = far_points(space, ledger.x[:1])
    extra = torch.cat([extra, extra.mean(0, keepdim=True)])
    donors, scores = torch.cat([ledger.x, extra]), torch.cat([siege.clean_scores, siege.oracle.scores(extra)])
    aims = ledger.labels[rows] if ledger.goals is None else ledger.goals[rows]
    distance = torch.cdist(ledger.x[rows], donors)
    for aim in aims.unique():
        column = aim.expand(len(donors))
        useless = ~fooled(siege.oracle.facing(scores, column), column, None if ledger.goals is None else column)
        distance[(aims == aim)[:, None] & useless] = torch.inf
    nearest, index = distance.min(1)
    return (donors[index] - ledger.x[rows]) * nearest.isfinite()[:, None]


def borrow_from_donors(siege: Siege) -> None:
    """Give an example to each row that has none yet, so that the curve ends where it must."""
    ledger = siege.ledger
    if len(rows := (ledger.open & ledger.size.isinf()).nonzero()[:, 0]):
        siege.attempt(Bisect(), rows, 0, start=donor_moves(siege, rows))
