"""Solve each row's program, offer its solutions to the judge, and raise the row's floor to its bound.

A relaxed program can have solutions that are no evasions. Its box is then halved, which narrows the ranges of whatever
was relaxed, and each half is solved in turn. A floor stands only once the copy of the trees has agreed with the target.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.attacks.tables.search import TableSearch
from unmask.core.case import Case
from unmask.core.effort import TableEffort
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.provers.base import NoProof, Prover
from unmask.provers.trees.agreement import Agreement
from unmask.provers.trees.problem import Box, Problem, Question
from unmask.provers.trees.program import Solved
from unmask.provers.trees.splits import Splits
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.threat import ConstrainedChanges

GUARD = 1e-5
CHECKED_ROWS = 32
OFFSET_ROWS = 3
UNAFFORDABLE = "max_queries left too few queries to check the solver's copy of them against the model"


@dataclass
class TreeSolver(Prover):
    """Finds each row's cheapest evasion of a tree model exactly, as a mixed-integer program."""

    name, threats, reads_copy = "exact", ConstrainedChanges, True

    splits: Splits | str | None = None  # or why there are none

    def obstacle(self, case: Case[Any]) -> str | None:
        if not isinstance(case, TableCase) or case.setup.access is not None or case.target.reject_column is not None:
            return ""
        if self.splits is None:
            try:
                self.splits = Splits(case)
            except NoProof as reason:
                self.splits = str(reason)
        return self.splits if isinstance(self.splits, str) else None

    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        assert isinstance(self.splits, Splits)
        solve_rows(TableSearch(runner), self.splits, rows.numpy(), self.effort.table, 0.5)


def solve_rows(search: TableSearch, splits: Splits, rows: Array, effort: TableEffort, share: float) -> None:
    if not len(rows := search.unsettled(rows, 2 * search.eps)):
        return
    settings: dict[str, Any] = {"solver": "HiGHS", "nodes": effort.nodes, "solves": effort.solves}
    samples = np.concatenate([search.example[rows[:CHECKED_ROWS]], search.case.donors()[:CHECKED_ROWS]])
    if search.affordable(1, share) < OFFSET_ROWS + len(samples):
        raise NoProof(UNAFFORDABLE)
    earlier = search.floor.copy()
    try:
        with search.running("exact", "trees", rows, search.eps, share, **settings):
            agreement = Agreement(splits, splits.offset(samples[:OFFSET_ROWS]))
            agreement.check_real(samples)
            for questions in _questions(search, agreement, rows):
                search.runner.log.announce("exact")
                solver = _RowSolver(search, questions[0].row, effort)
                if solver.within(questions, search.eps) and not solver.relaxed:
                    solver.within(questions, 2 * search.eps)
        proved, floors = (
            np.flatnonzero((search.floor > earlier) & (search.ledger.safe() | search.ledger.smallest()).numpy()),
            search.floor.copy(),
        )
    finally:
        search.floor[:] = earlier
    with search.running("exact", "trees", rows[:0], search.eps, share, **settings):
        _admit(search, agreement, proved, floors, search.affordable(1, share))


def _questions(search: TableSearch, agreement: Agreement, rows: Array) -> Iterator[list[Question]]:
    """For each row, one question for each way to evade."""
    splits, offset, originals = agreement.splits, agreement.deciding_offset, search.moves.originals
    rows = rows[
        np.isfinite(originals[rows][:, search.moves.constraints.moving]).all(1)
    ]  # else it can leave the numbers
    for row, features in zip(rows.tolist(), splits.features(originals[rows]) if len(rows) else (), strict=True):
        leftward, ways = (
            splits.leftward(features),
            _ways(int(search.labels[row]), search.case.required_goal, len(offset)),
        )
        yield [Question(splits, search.moves, row, leftward, offset, contests) for contests in ways]


def _admit(search: TableSearch, agreement: Agreement, rows: Array, floors: Array, queries: float) -> None:
    """Raise the floors of the rows whose splits the `queries` suffice to check, if all of those agree."""
    admitted = []
    for question, *_ in _questions(search, agreement, rows):
        radius = floors[[question.row]]
        (down,), (up,) = search.moves.room(np.array([question.row]), radius, searchable=False)
        probes, nodes = agreement.probes(problem := Problem(question, Box(down, up), float(radius[0])))
        if len(probes) <= queries:
            agreement.check_probes(problem, probes, nodes)
            queries -= len(probes)
            admitted.append(question.row)
    search.floor[admitted] = floors[admitted]
    if len(admitted) < len(rows):
        raise NoProof(UNAFFORDABLE)


def _ways(label: int, goal: int | None, classes: int) -> list[list[tuple[int, int]]]:
    if goal is None:
        return [[(label, rival)] for rival in range(classes) if rival != label]
    return [[(rival, goal) for rival in range(classes) if rival != goal]]


class _RowSolver:
    def __init__(self, search: TableSearch, row: int, effort: TableEffort) -> None:
        self.search, self.moves, self.row, self.effort, self.relaxed = search, search.moves, row, effort, False

    def within(self, questions: list[Question], budget: float) -> bool:
        """Whether there proved to be no evasion."""
        search, row = self.search, self.row
        if len(search.unsettled(np.array([row]), budget)):
            search.floor[row] = max(search.floor[row], min(self._floor(question, budget) for question in questions))
        return bool(search.floor[row] >= limit(budget))

    def _floor(self, question: Question, budget: float) -> float:
        search, row, order = self.search, self.row, itertools.count()
        radius = min(limit(budget), float(search.cost[row]))
        (down,), (up,) = self.moves.room(np.array([row]), np.array([radius]), searchable=False)
        boxes, solves, least = [(-math.inf, next(order), Box(down, up))], self.effort.solves, radius
        for _ in range(self.effort.boxes):
            if not boxes or solves <= 0 or (self.relaxed and search.cost[row] <= limit(budget)):
                break
            bound, _, box = heapq.heappop(boxes)
            problem = Problem(question, box, radius)
            self.relaxed |= problem.encoder.relaxed
            if self._entry(box) > radius or problem.hopeless:
                continue
            halves = self._halves(box, problem.encoder.blurred)
            if len(problem.leaves) <= self.effort.leaves:
                solves -= 1
                bound = max(bound, self._solved(problem))
            if bound < math.inf and not halves:
                least = min(least, bound)
            for half in halves if bound < math.inf else ():
                heapq.heappush(boxes, (bound, next(order), half))
        return min([least, *(bound for bound, _, _ in boxes)])

    def _solve(self, problem: Problem) -> Solved:
        """Solve through the shard's log, so that a resumed run does not solve it again."""

        def ask() -> tuple[torch.Tensor, ...]:
            bound, solution = problem.solve(self.effort.nodes)
            return (torch.from_numpy(np.append(bound, [] if solution is None else solution)),)

        problem.build()
        question = np.concatenate([[self.row, problem.radius, problem.guard], problem.box.down, problem.box.up])
        answer = self.search.target.meter.logged(torch.from_numpy(question), ask)[0].numpy()
        return Solved(float(answer[0]), answer[1:] if len(answer) > 1 else None)

    def _solved(self, problem: Problem) -> float:
        bound, solution = self._solve(problem)
        if solution is not None:
            self._offer(problem, solution)
            if self.search.cost[self.row] > bound * (1 + 10 * GUARD) and not problem.encoder.relaxed:
                guarded = Problem(problem.question, problem.box, problem.radius, GUARD)
                if (solution := self._solve(guarded).solution) is not None:
                    self._offer(guarded, solution)
        # A solution at the very edge of the budget must not pass for a proof.
        return bound if bound == math.inf else min(bound, math.nextafter(problem.radius, -1))

    def _offer(self, problem: Problem, solution: Array) -> None:
        self.search.attempt(np.array([self.row]), problem.changes(solution)[None], np.array([np.inf]))

    def _entry(self, box: Box) -> float:
        """The cost of getting into the box at all."""
        nearest = np.zeros((1, self.moves.width))
        nearest[0, : self.moves.count] = np.clip(0, box.down, box.up)
        return float(self.moves.cost(nearest)[0])

    def _halves(self, box: Box, blurred: set[int]) -> list[Box]:
        """The box, halved across the number whose ends differ by the largest factor, as the ranges of ratios and products then do."""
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
