"""Check the solver's copy of the trees against the target that the judge asks.

The copy is evaluated as the program has it: by cuts in raw columns, and by the options of each choice. It is asked
about real rows, and about a row on either side of each split that a proof passes through.
"""

from dataclasses import replace

import numpy as np
import scipy
import torch

from unmask.criteria.base import Criterion
from unmask.data.npz import Array
from unmask.errors import first_line
from unmask.provers.base import Disagreement, NoProof
from unmask.provers.trees.problem import Problem
from unmask.provers.trees.splits import Splits

OFFSET_ROWS = 3
WALKED = 1 << 21  # pairs of a row and a tree at a time


class Agreement:
    def __init__(self, splits: Splits, real_rows: Array) -> None:
        self.splits, self.offset, target = splits, splits.offset(real_rows[:OFFSET_ROWS]), splits.case.target
        self.target = replace(target, reader=replace(target.reader, criterion=Criterion()))  # the model's own scores
        self.deciding_offset = self.offset - self._decision(target.criterion)
        self.choices, count = splits.case.constraints.choices, len(splits.ensemble.nodes.left)
        self.column, self.cut, self.high_left = np.full(count, -1), np.zeros(count), np.zeros(count, bool)
        for at, (nodes, cuts, high_left) in splits.by_column.items():
            self.column[nodes], self.cut[nodes], self.high_left[nodes] = at, cuts, high_left
        self.choice, self.place = np.full(count, -1), np.zeros(count, np.int64)  # in the choice's list of nodes
        for index, (nodes, _) in enumerate(splits.by_choice):
            self.choice[nodes], self.place[nodes] = index, np.arange(len(nodes))
        self.checked = np.zeros(count, bool)
        self._compare(real_rows, splits.sums(real_rows), "a row of the table")

    def check_splits(self, problem: Problem, queries: float) -> int:
        """Checks the problem's row and each side of its open splits. Returns the queries spent, or 0 if too few."""
        nodes, tree = np.flatnonzero(problem.open & ~self.checked), self.splits.ensemble.nodes
        rows, reached = self._leading_to(problem, np.concatenate([tree.left[nodes], tree.right[nodes]]))
        rows = np.concatenate([problem.original[None], rows[reached]])
        rows = rows[np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_index=True)[1]]
        if len(rows) > queries:
            return 0
        step = WALKED // len(self.splits.ensemble.roots) + 1
        sums = [self._sums(problem, rows[start : start + step]) for start in range(0, len(rows), step)]
        self._compare(rows, np.concatenate(sums), "a row beside a split")
        self.checked[nodes[reached.reshape(2, -1).all(0)]] = True
        return len(rows)

    def _decision(self, criterion: Criterion) -> Array:
        """The lead that each class needs for the criterion to choose it."""
        if not criterion.reads_probabilities:
            return np.zeros(len(self.offset))
        middle = (self.splits.sums(self.splits.case.table.values[self.splits.case.numbers[:1]]) + self.offset).mean()

        def odds(lead: float) -> float:
            probabilities = self.splits.ensemble.probabilities(middle + np.array([[-lead / 2, lead / 2]]))
            return float(criterion.decision_scores(torch.from_numpy(probabilities).clamp(min=1e-300).log())[0, 1])

        return np.array([0, scipy.optimize.brentq(odds, -1e6, 1e6, xtol=1e-12, maxiter=500)])

    def _leading_to(self, problem: Problem, nodes: Array) -> tuple[Array, Array]:
        """For each node, a row that comes to it just past its parent's cut, and whether the problem has such a row."""
        splits, original, columns = self.splits, problem.original, np.array(list(self.splits.by_column), np.int64)
        slot = np.zeros(len(original), np.int64)
        slot[columns] = np.arange(len(columns))
        terms = [problem.encoder.column(at) for at in columns.tolist()]
        low, high = (np.tile([getattr(term, end) for term in terms], (len(nodes), 1)) for end in ("low", "high"))
        whole, wanted = np.array([term.whole for term in terms], bool), np.tile(original[columns], (len(nodes), 1))
        allowed = [np.ones((len(nodes), 1 + len(options)), bool) for options, _ in problem.picks]  # staying is first
        paths, child, first = np.arange(len(nodes)), nodes, True
        while len(paths):
            parent = splits.parent[child]
            left, live = splits.ensemble.nodes.left[parent] == child, problem.open[parent]
            at = np.flatnonzero(live & (self.column[parent] >= 0))
            cells, cut = (paths[at], slot[self.column[parent[at]]]), self.cut[parent[at]]
            above, cut = left[at] == self.high_left[parent[at]], np.where(whole[cells[1]], np.ceil(cut), cut)
            below = np.where(whole[cells[1]], cut - 1, np.nextafter(cut, -np.inf))
            low[cells] = np.where(above, np.maximum(low[cells], cut), low[cells])
            high[cells] = np.where(above, high[cells], np.minimum(high[cells], below))
            if first:
                wanted[cells] = np.where(above, cut, below)
            for index, ((_, lefts), (options, _)) in enumerate(zip(splits.by_choice, problem.picks, strict=True)):
                at = np.flatnonzero(live & (self.choice[parent] == index))
                ways = np.vstack([problem.spec.leftward[parent[at]], lefts[:, self.place[parent[at]]][options]])
                allowed[index][paths[at]] &= (ways == left[at]).T
            paths, child, first = paths[splits.parent[parent] >= 0], parent[splits.parent[parent] >= 0], False
        rows, reached = np.tile(original, (len(nodes), 1)), ~(low > high).any(1)
        rows[:, columns] = np.clip(wanted, low, high)
        for choice, (options, _), ways in zip(self.choices, problem.picks, allowed, strict=True):
            rows[:, choice.columns] = np.vstack([original[choice.columns], choice.options[options]])[ways.argmax(1)]
            reached &= ways.any(1)
        return rows, np.asarray(reached)

    def _sums(self, problem: Problem, rows: Array) -> Array:
        """The sums of the leaves that changes to the problem's row reach."""
        held = [choice.held(rows) for choice in self.choices]

        def goes_left(paths: Array, nodes: Array) -> Array:
            values, left = rows[paths, self.column[nodes]], problem.spec.leftward[nodes]
            by_cut = (self.column[nodes] >= 0) & np.isfinite(values)
            left = np.where(by_cut, (values >= self.cut[nodes]) == self.high_left[nodes], left)
            for index, (_, lefts) in enumerate(self.splits.by_choice):
                at = np.flatnonzero((self.choice[nodes] == index) & (held[index][paths] >= 0))
                left[at] = lefts[held[index][paths[at]], self.place[nodes[at]]]
            return left

        return self.splits.ensemble.sums(len(rows), goes_left)

    def _compare(self, rows: Array, sums: Array, what: str) -> None:
        try:
            answered = self.target.scores(torch.from_numpy(rows)).double().numpy()
        except ValueError as error:
            raise NoProof(f"the model fails on {what} ({first_line(error)})") from error
        scores, slack = sums + self.offset, self.splits.slack
        if answered.shape != scores.shape:
            raise Disagreement("the model does not score the classes that its trees do")
        lead = scores.max(1) - scores[np.arange(len(rows)), Criterion().answer(torch.from_numpy(answered)).numpy()]
        if (lead > slack).any():
            raise Disagreement(f"the model gives another class to {what} than its trees do")
        # Near a tie a hinge's probabilities may be either, so each class is moved by the slack in turn.
        moved = [scores + sign * slack * unit for unit in np.eye(scores.shape[1]) for sign in (-2, 2)]
        if self.target.reader.form == "probabilities":
            ends, found, room = np.array([*map(self.splits.ensemble.probabilities, moved)]), np.exp(answered), 1e-6
        else:
            ends, found = np.array([each - each[:, :1] for each in moved]), answered - answered[:, :1]
            room = 4 * self.target.precision * float(np.abs(scores).max())
        if not ((ends.min(0) - room <= found) & (found <= ends.max(0) + room)).all():
            raise Disagreement(f"the model gives other scores to {what} than its trees do")
