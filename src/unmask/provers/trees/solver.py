"""Solve each row's program, offer its solutions to the judge, and raise the row's floor to its bound.

A relaxed program can have solutions that are no evasions. Its box is then halved, which narrows the ranges of whatever
was relaxed, and each half is solved in turn. A floor stands only once the copy of the trees has agreed with the target.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.tables.search import TableSearch
from unmask.core.effort import TableEffort
from unmask.core.shard import Shard
from unmask.core.stage import Need
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.provers.base import NoProof, Prover
from unmask.provers.trees.agreement import OFFSET_ROWS, Agreement
from unmask.provers.trees.problem import Box, Problem, Spec
from unmask.provers.trees.splits import Splits
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.threat import TABLE

GUARD = 1e-5  # of a range: how far from every boundary a second solve stays
CHECKED_ROWS = 32
UNAFFORDABLE = "max_queries left too few queries to check the solver's copy of them against the model"


@dataclass
class TreeSolver(Prover):
    """Finds each row's cheapest evasion of a tree model exactly, as a mixed-integer program."""

    name = "exact"
    kind = TABLE
    needs = (
        *Prover.needs,
        Need("the trees themselves", lambda facts: facts.granted is None, lambda _: "the access was limited"),
        Need("a model that rejects nothing", lambda facts: not facts.rejects),
    )
    reads_copy = True

    splits: Splits | NoProof | None = None  # or why there are none

    def run(self, shard: Shard, rows: Tensor, eps: float) -> None:
        if self.splits is None:
            try:
                self.splits = Splits(cast(TableCase, shard.case))
            except NoProof as refusal:
                self.splits = refusal
        if isinstance(self.splits, NoProof):
            raise self.splits
        solve_rows(TableSearch(shard), self.splits, rows.numpy(), self.effort.table, 0.5)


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
            agreement = Agreement(splits, samples)
            for specs in _specs(search, agreement, rows):
                search.shard.log.announce("exact")
                solver = _RowSolver(search, specs[0].row, effort)
                if solver.within(specs, search.eps) and not solver.relaxed:
                    solver.within(specs, 2 * search.eps)
        proved = np.flatnonzero((search.floor > earlier) & (search.ledger.safe() | search.ledger.smallest()).numpy())
        floors = search.floor.copy()
    finally:
        search.floor[:] = earlier
    with search.running("exact", "trees", rows[:0], search.eps, share, **settings):
        _raise_floors(search, agreement, proved, floors, search.affordable(1, share))


def _specs(search: TableSearch, agreement: Agreement, rows: Array) -> Iterator[list[Spec]]:
    """Yields each row's specifications, one for each way to evade."""
    splits, offset, originals = agreement.splits, agreement.deciding_offset, search.moves.originals
    # The program cannot hold a row in which a derived column that may change is not finite.
    rows = rows[np.isfinite(originals[rows][:, search.moves.constraints.moving]).all(1)]
    for row, features in zip(rows.tolist(), splits.features(originals[rows]) if len(rows) else (), strict=True):
        leftward = splits.leftward(features)
        ways = _ways_to_evade(int(search.labels[row]), search.case.required_goal, len(offset))
        yield [Spec(splits, search.moves, row, leftward, offset, contests) for contests in ways]


def _raise_floors(search: TableSearch, agreement: Agreement, rows: Array, floors: Array, queries: float) -> None:
    """Raise the floors of the rows whose splits the `queries` suffice to check, if all of those agree."""
    admitted = []
    for spec, *_ in _specs(search, agreement, rows):
        radius = floors[[spec.row]]
        (down,), (up,) = search.moves.room(np.array([spec.row]), radius, searchable=False)
        if spent := agreement.check_splits(Problem(spec, Box(down, up), float(radius[0])), queries):
            queries -= spent
            admitted.append(spec.row)
    search.floor[admitted] = floors[admitted]
    if len(admitted) < len(rows):
        raise NoProof(UNAFFORDABLE)


def _ways_to_evade(label: int, goal: int | None, classes: int) -> list[list[tuple[int, int]]]:
    if goal is None:
        return [[(label, rival)] for rival in range(classes) if rival != label]
    return [[(rival, goal) for rival in range(classes) if rival != goal]]


class _RowSolver:
    def __init__(self, search: TableSearch, row: int, effort: TableEffort) -> None:
        self.search, self.moves, self.row, self.effort, self.relaxed = search, search.moves, row, effort, False

    def within(self, specs: list[Spec], budget: float) -> bool:
        """Raises the row's floor, and returns whether there proved to be no evasion within the budget."""
        search, row = self.search, self.row
        if len(search.unsettled(np.array([row]), budget)):
            search.floor[row] = max(search.floor[row], min(self._floor(spec, budget) for spec in specs))
        return bool(search.floor[row] >= limit(budget))

    def _floor(self, spec: Spec, budget: float) -> float:
        search, row, order = self.search, self.row, itertools.count()
        radius = min(limit(budget), float(search.cost[row]))
        (down,), (up,) = self.moves.room(np.array([row]), np.array([radius]), searchable=False)
        boxes, solves, least = [(-math.inf, next(order), Box(down, up))], self.effort.solves, radius
        for _ in range(self.effort.boxes):
            if not boxes or solves <= 0 or (self.relaxed and search.cost[row] <= limit(budget)):
                break
            search.target.meter.clock.check()
            bound, _, box = heapq.heappop(boxes)
            problem = Problem(spec, box, radius)
            self.relaxed |= problem.encoder.relaxed
            if self._least_cost(box) > radius or problem.infeasible:
                continue
            halves = self._halves(box, problem.encoder.relaxed_columns)
            if len(problem.leaves) <= self.effort.leaves:
                solves -= 1
                bound = max(bound, self._bound(problem))
            if bound < math.inf and not halves:
                least = min(least, bound)
            for half in halves if bound < math.inf else ():
                heapq.heappush(boxes, (bound, next(order), half))
        return min([least, *(bound for bound, _, _ in boxes)])

    def _solve(self, problem: Problem) -> tuple[float, bool]:
        """Offers the problem's solution to the judge. Returns the bound, and whether there was a solution."""

        def ask() -> tuple[torch.Tensor, ...]:
            bound, solution = problem.solve(self.effort.nodes)
            return (torch.from_numpy(np.append(bound, [] if solution is None else solution)),)

        problem.build()
        key = np.concatenate([[self.row, problem.radius, problem.guard], problem.box.down, problem.box.up])
        answer = self.search.target.meter.logged(torch.from_numpy(key), ask)[0].numpy()  # a resumed run reads the log
        if found := len(answer) > 1:
            self.search.attempt(np.array([self.row]), problem.changes(answer[1:])[None], np.array([np.inf]))
        return float(answer[0]), found

    def _bound(self, problem: Problem) -> float:
        bound, found = self._solve(problem)
        if found and self.search.cost[self.row] > bound * (1 + 10 * GUARD) and not problem.encoder.relaxed:
            self._solve(Problem(problem.spec, problem.box, problem.radius, GUARD))
        # A solution at the very edge of the budget must not pass for a proof.
        return bound if bound == math.inf else min(bound, math.nextafter(problem.radius, -1))

    def _least_cost(self, box: Box) -> float:
        """The cost of getting into the box at all."""
        nearest = np.zeros((1, self.moves.width))
        nearest[0, : self.moves.count] = np.clip(0, box.down, box.up)
        return float(self.moves.cost(nearest)[0])

    def _halves(self, box: Box, relaxed_columns: set[int]) -> list[Box]:
        """Halves the box across the number whose ends differ by the largest factor, which most widens a ratio."""
        numbers = self.moves.numbers_behind(relaxed_columns)
        if not len(numbers := numbers[np.isfinite(width := (box.up - box.down)[numbers]) & (width > 0)]):
            return []
        start = self.moves.start[self.row, numbers]
        low, high = start + box.down[numbers], start + box.up[numbers]
        at = int(((high - low) / np.maximum(np.minimum(np.abs(low), np.abs(high)), 1e-3 * (high - low))).argmax())
        middle = math.sqrt(low[at] * high[at]) if low[at] > 0 else (low[at] + high[at]) / 2
        whole = self.moves.whole[numbers[at]] and float(start[at]).is_integer()
        up, down = box.up.copy(), box.down.copy()
        up[numbers[at]] = (math.floor(middle) if whole else middle) - start[at]
        down[numbers[at]] = up[numbers[at]] + whole
        return [Box(box.down, up), Box(down, box.up)]
