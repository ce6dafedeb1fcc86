"""Solve each row's program, offer its solutions to the judge, and raise the row's floor to its bound.

A relaxed program can have solutions that are no evasions. Its box is then halved, which narrows the ranges of whatever
was relaxed, and each half is solved in turn. A floor stands only once the copy of the trees has agreed with the target.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from unmask.data.npz import Array
from unmask.tabular.constraints import limit
from unmask.tabular.exact.agreement import Agreement
from unmask.tabular.exact.problem import Box, Problem, Subject
from unmask.tabular.exact.program import Solved
from unmask.tabular.exact.splits import Splits
from unmask.tabular.exact.stock import NotExact
from unmask.tabular.hunt import Hunt
from unmask.tabular.plans import Plan

GUARD = 1e-5
CHECKED_ROWS = 32
OFFSET_ROWS = 3
UNAFFORDABLE = "max_queries left too few queries to check the solver's copy of them against the model"


def solve_rows(hunt: Hunt, splits: Splits, rows: Array, plan: Plan, share: float) -> None:
    if not len(rows := hunt.unsettled(rows, 2 * hunt.eps)):
        return
    settings: dict[str, Any] = {"solver": "HiGHS", "nodes": plan.nodes, "solves": plan.solves}
    samples = np.concatenate([hunt.example[rows[:CHECKED_ROWS]], hunt.case.donors()[:CHECKED_ROWS]])
    if hunt.affordable(1, share) < OFFSET_ROWS + len(samples):
        raise NotExact(UNAFFORDABLE)
    earlier = hunt.floor.copy()
    try:
        with hunt.stage("exact", "trees", rows, hunt.eps, share, **settings):
            agreement = Agreement(splits, splits.offset(samples[:OFFSET_ROWS]))
            agreement.check_real(samples)
            for subjects in _subjects(hunt, agreement, rows):
                hunt.journal.announce("exact")
                search = _RowSearch(hunt, subjects[0].row, plan)
                if search.within(subjects, hunt.eps) and not search.relaxed:
                    search.within(subjects, 2 * hunt.eps)
        proved, floors = np.flatnonzero((hunt.floor > earlier) & (hunt.safe | hunt.cheapest)), hunt.floor.copy()
    finally:
        hunt.floor[:] = earlier
    with hunt.stage("exact", "trees", rows[:0], hunt.eps, share, **settings):
        _admit(hunt, agreement, proved, floors, hunt.affordable(1, share))


def _subjects(hunt: Hunt, agreement: Agreement, rows: Array) -> Iterator[list[Subject]]:
    """For each row, one for each way to evade."""
    splits, offset, originals = agreement.splits, agreement.offset, hunt.moves.originals
    rows = rows[np.isfinite(originals[rows][:, hunt.moves.constraints.moving]).all(1)]  # else it can leave the numbers
    for row, features in zip(rows.tolist(), splits.features(originals[rows]) if len(rows) else (), strict=True):
        leftward, ways = splits.leftward(features), _ways(int(hunt.labels[row]), hunt.case.goal, len(offset))
        yield [Subject(splits, hunt.moves, row, leftward, offset, contests) for contests in ways]


def _admit(hunt: Hunt, agreement: Agreement, rows: Array, floors: Array, queries: float) -> None:
    """Raise the floors of the rows whose splits the `queries` suffice to check, if all of those agree."""
    admitted = []
    for subject, *_ in _subjects(hunt, agreement, rows):
        radius = floors[[subject.row]]
        (down,), (up,) = hunt.moves.room(np.array([subject.row]), radius, searchable=False)
        probes, nodes = agreement.probes(problem := Problem(subject, Box(down, up), float(radius[0])))
        if len(probes) <= queries:
            agreement.check_probes(problem, probes, nodes)
            queries -= len(probes)
            admitted.append(subject.row)
    hunt.floor[admitted] = floors[admitted]
    if len(admitted) < len(rows):
        raise NotExact(UNAFFORDABLE)


def _ways(label: int, goal: int | None, classes: int) -> list[list[tuple[int, int]]]:
    if goal is None:
        return [[(label, rival)] for rival in range(classes) if rival != label]
    return [[(rival, goal) for rival in range(classes) if rival != goal]]


class _RowSearch:
    def __init__(self, hunt: Hunt, row: int, plan: Plan) -> None:
        self.hunt, self.moves, self.row, self.plan, self.relaxed = hunt, hunt.moves, row, plan, False

    def within(self, subjects: list[Subject], budget: float) -> bool:
        """Whether there proved to be no evasion."""
        hunt, row = self.hunt, self.row
        if len(hunt.unsettled(np.array([row]), budget)):
            hunt.floor[row] = max(hunt.floor[row], min(self._floor(subject, budget) for subject in subjects))
        return bool(hunt.floor[row] >= limit(budget))

    def _floor(self, subject: Subject, budget: float) -> float:
        hunt, row, order = self.hunt, self.row, itertools.count()
        radius = min(limit(budget), float(hunt.cost[row]))
        (down,), (up,) = self.moves.room(np.array([row]), np.array([radius]), searchable=False)
        boxes, solves, least = [(-math.inf, next(order), Box(down, up))], self.plan.solves, radius
        for _ in range(self.plan.boxes):
            if not boxes or solves <= 0 or (self.relaxed and hunt.cost[row] <= limit(budget)):
                break
            bound, _, box = heapq.heappop(boxes)
            problem = Problem(subject, box, radius)
            self.relaxed |= problem.encoder.relaxed
            if self._entry(box) > radius or problem.hopeless:
                continue
            halves = self._halves(box, problem.encoder.blurred)
            if len(problem.leaves) <= self.plan.leaves:
                solves -= 1
                bound = max(bound, self._solved(problem))
            if bound < math.inf and not halves:
                least = min(least, bound)
            for half in halves if bound < math.inf else ():
                heapq.heappush(boxes, (bound, next(order), half))
        return min([least, *(bound for bound, _, _ in boxes)])

    def _solve(self, problem: Problem) -> Solved:
        """Through the shard's log, so that a resumed run does not solve it again."""

        def ask() -> tuple[torch.Tensor, ...]:
            bound, solution = problem.solve(self.plan.nodes)
            return (torch.from_numpy(np.append(bound, [] if solution is None else solution)),)

        problem.build()
        question = np.concatenate([[self.row, problem.radius, problem.guard], problem.box.down, problem.box.up])
        answer = self.hunt.case.target.meter.logged(torch.from_numpy(question), ask)[0].numpy()
        return Solved(float(answer[0]), answer[1:] if len(answer) > 1 else None)

    def _solved(self, problem: Problem) -> float:
        bound, solution = self._solve(problem)
        if solution is not None:
            self._offer(problem, solution)
            if self.hunt.cost[self.row] > bound * (1 + 10 * GUARD) and not problem.encoder.relaxed:
                guarded = Problem(problem.subject, problem.box, problem.radius, GUARD)
                if (solution := self._solve(guarded).solution) is not None:
                    self._offer(guarded, solution)
        # A solution at the very edge of the budget must not pass for a proof.
        return bound if bound == math.inf else min(bound, math.nextafter(problem.radius, -1))

    def _offer(self, problem: Problem, solution: Array) -> None:
        self.hunt.attempt(np.array([self.row]), problem.changes(solution)[None], np.array([np.inf]))

    def _entry(self, box: Box) -> float:
        """The cost of getting into the box at all."""
        nearest = np.zeros((1, self.moves.width))
        nearest[0, : self.moves.count] = np.clip(0, box.down, box.up)
        return float(self.moves.cost(nearest)[0])

    def _halves(self, box: Box, blurred: set[int]) -> list[Box]:
        """Across the number whose ends differ by the largest factor, as the ranges of ratios and products then do."""
        genes = self.moves.genes_behind(self.moves.constraints.sources(blurred))
        if not len(genes := genes[np.isfinite(width := (box.up - box.down)[genes]) & (width > 0)]):
            return []
        start = self.moves.start[self.row, genes]
        low, high = start + box.down[genes], start + box.up[genes]
        at = int(((high - low) / np.maximum(np.minimum(np.abs(low), np.abs(high)), 1e-3 * (high - low))).argmax())
        middle = math.sqrt(low[at] * high[at]) if low[at] > 0 else (low[at] + high[at]) / 2
        whole = self.moves.whole[genes[at]] and float(start[at]).is_integer()
        up, down = box.up.copy(), box.down.copy()
        up[genes[at]] = (math.floor(middle) if whole else middle) - start[at]
        down[genes[at]] = up[genes[at]] + whole
        return [Box(box.down, up), Box(down, box.up)]
