"""The default schedule for scores or labels, and for gradients that cannot be trusted."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from unmask.attacks import HopSkipJump, Noise, RayS, Square
from unmask.attacks.base import Search
from unmask.attacks.hopskipjump import Bisect
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.core.effort import PRESETS, Preset
from unmask.core.results import ShardResult
from unmask.errors import OutOfQueries
from unmask.gradients.views import Estimated
from unmask.options import Options
from unmask.schedule.base import Schedule
from unmask.schedule.with_gradients import GradientSchedule

FEW_FEATURES = 64  # up to here, differences along every feature are cheaper than random search
SMOOTHING_PROBES = 25
NEAR = 1.5  # a row whose smallest example is within this factor of a budget gets a second, longer search


class QuerySchedule(Schedule):
    """Searches that only query the target. Under a cap, each is shortened to a share of what the shard has left."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_scores = not self.case.target.reader.labels_only and self.runner.oracle.access != "labels"
        self.queries = self.preset.queries

    def at_budget(self) -> None:
        """Runs each search on a row only until it is broken, so that a cap goes to the rows that decide the figure."""
        if self.has_scores:
            self.runner.prove_cheaply()
            self._with_differences()
            self._squares(self.eps, self._standing(), share=0.6)
            before = len(self._standing())
            self._by_labels(self._standing(), self.queries // 3, share=0.3, eps=self.eps)
            if len(self._standing()) == before and self.eps > 0:
                return
        else:
            self._run(lambda count: Noise(queries=count), self._standing(), self.eps, self.queries // 100, share=0.01)
            self._by_labels(self._standing(), self.queries, share=0.5, eps=self.eps)
        self._by_labels_again(self.eps, share=0.95)

    def curve(self) -> None:
        broken = self.rows[self.ledger.broken()[self.rows]]
        self._by_labels(broken, self.queries // 3 if self.has_scores else self.queries, share=0.5)
        for eps, rows in ((2 * self.eps, self.rows), (self.eps / 2, broken)):
            if self.has_scores:
                self._squares(eps, rows, share=0.4)
            else:
                self._by_labels_again(eps, share=0.4)
        self.shrink(self.ledger.found_by(self.square(1).name, "noise"))

    def shrink(self, rows: Tensor) -> None:
        if len(rows) and self.affordable(rows, 11, share=0.8) == 11:
            Bisect().attempt(self.runner, rows, 0, start=self.ledger.example[rows] - self.ledger.x[rows])

    def square(self, queries: int) -> Square:
        """Returns the random search by scores."""
        return Square(queries=queries)

    def _standing(self) -> Tensor:
        return self.ledger.standing(self.eps, self.rows[~self.ledger.safe()[self.rows]])

    def _run(
        self, search: Callable[[int], Search], rows: Tensor, eps: float, queries: int, share: float
    ) -> Tensor | None:
        """Run one search, and return the margins that it reached."""
        if not eps or not len(rows) or (queries := self.affordable(rows, queries, share)) < 1:
            return None
        return search(queries).attempt(self.runner, rows, eps).margin

    def _squares(self, eps: float, among: Tensor, share: float) -> None:
        rows = self.ledger.standing(eps, among)
        if (margins := self._run(self.square, rows, eps, self.queries, 0.75 * share)) is not None:
            closest = self.ledger.standing(eps, rows[margins.argsort(stable=True)])
            self._run(self.square, closest[: max(16, len(closest) // 4)], eps, 2 * self.queries, share)

    def _with_differences(self) -> None:
        """Follows gradients that are estimated by differences: along every feature if they are few, else at random."""
        space, runner, rows = self.case.space, self.runner, self._standing()
        wanted = 400 * space.features
        if len(self.rows) and space.features <= FEW_FEATURES and self.affordable(self.rows, wanted, 0.3) == wanted:
            step = max(1e-3, 1 / (space.levels - 1) if space.levels else 0, 10 * self.case.target.precision)
            oracle = Estimated(runner.oracle, space, step, space.features, runner.generator("differences"))
            GradientSchedule(runner.beside("differences", oracle), PRESETS["standard"], among=self.rows).survey()
        elif self.eps and self.affordable(self.rows, self.queries, 0.3) == self.queries >= 300 and len(rows):
            step = self.threat.smoothing_step(space)
            oracle = Estimated(runner.oracle, space, step, SMOOTHING_PROBES, runner.generator("differences"))
            search = SmoothedAscent(steps=self.queries // 150, jitter=0.01)
            search.attempt(runner.beside("smoothed differences", oracle), rows, self.eps)

    def _by_labels(self, rows: Tensor, queries: int, share: float, eps: float = 0) -> None:
        """Searches for the smallest example with labels alone, from the best one so far."""
        if not len(rows) or self.affordable(rows, queries, share) < 2:
            return
        to_wrong_points = moves_to_wrong_points(self.runner, rows)
        queries = max(2, self.affordable(rows, queries, share))  # finding those points has spent some
        searches: list[Search] = [HopSkipJump(queries=queries)]
        if self.threat.name in RayS.norms:
            searches = [RayS(queries=3 * queries // 4), HopSkipJump(queries=max(1, queries // 4))]
        for search in searches:
            found = self.ledger.size[rows, None].isfinite()
            start = torch.where(found, self.ledger.example[rows] - self.ledger.x[rows], to_wrong_points)
            search.attempt(self.runner, rows, eps, start=start if found.any() or not isinstance(search, RayS) else None)

    def _by_labels_again(self, eps: float, share: float) -> None:
        rows = self.ledger.standing(eps, self.rows)
        if eps:
            self._by_labels(rows[self.ledger.size[rows] <= NEAR * eps], 2 * self.queries, share, eps)


def moves_to_wrong_points(runner: Runner, rows: Tensor) -> Tensor:
    """Returns the change to the nearest other row, corner or grey point that the model would get wrong, or else 0."""
    ledger, space = runner.ledger, runner.ledger.case.space
    extra = space.far_points(ledger.x[:1])
    extra = torch.cat([extra, extra.mean(0, keepdim=True)])
    points, scores = torch.cat([ledger.x, extra]), torch.cat([runner.clean_scores, runner.oracle.scores(extra)])
    aims = ledger.labels[rows] if ledger.goals is None else ledger.goals[rows]
    distance = torch.cdist(ledger.x[rows], points)
    for aim in aims.unique():
        column = aim.expand(len(points))
        goal, read = None if ledger.goals is None else column, runner.oracle.attacker_scores(scores, column)
        useless = ~runner.oracle.criterion.fooled(read, column, goal)
        distance[(aims == aim)[:, None] & useless] = torch.inf
    nearest, index = distance.min(1)
    return (points[index] - ledger.x[rows]) * nearest.isfinite()[:, None]


def start_from_other_rows(runner: Runner, preset: Preset, options: Options, result: ShardResult | None) -> None:
    """Give an example to each row that has none yet, so that the curve ends where it must."""
    if options.attack is None and len(rows := (runner.ledger.open & runner.ledger.size.isinf()).nonzero()[:, 0]):
        with suppress(OutOfQueries):  # the curve then shows that it has not reached zero
            Bisect().attempt(runner, rows, 0, start=(moves := moves_to_wrong_points(runner, rows)))
            if runner.oracle.random:  # at the boundary its vote is a toss-up
                ledger, lacking = runner.ledger, runner.ledger.size[rows].isinf()
                ledger.offer(rows[lacking], ledger.case.space.nearest((ledger.x[rows] + moves)[lacking]), Bisect.name)
