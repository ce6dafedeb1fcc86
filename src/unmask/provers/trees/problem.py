"""One row's program: its features within a box, the derived columns, the rules, the cost, and the trees."""

import math
from typing import NamedTuple

import numpy as np

from unmask.data.npz import Array
from unmask.provers.trees.encoding import Encoder
from unmask.provers.trees.program import Program, Solved, Term, total
from unmask.provers.trees.splits import Splits
from unmask.threats.arrays import PULL_BACK
from unmask.threats.tables.moves import Moves


class Spec(NamedTuple):
    """One way in which one row may evade the trees. It is the same in every box."""

    splits: Splits
    moves: Moves
    row: int
    leftward: Array  # where each node sends the row as it is
    offset: Array
    contests: list[tuple[int, int]]  # for an evasion, each first class must score at most the second


class Box(NamedTuple):
    """The range of each number's change."""

    down: Array
    up: Array


class Problem:
    """With a `guard`, a solution keeps that share of each range clear of every boundary, and bounds prove nothing."""

    def __init__(self, spec: Spec, box: Box, radius: float, guard: float = 0) -> None:
        self.spec, self.box, self.radius, self.guard = spec, box, radius, guard
        self.moves, self.splits, self.program = spec.moves, spec.splits, Program()
        self.original = self.moves.originals[spec.row]
        self.terms: dict[int, Term] = {}
        self.encoder = Encoder(self.program, lambda at: self.terms.get(at) or Term.of(self.original[at]))
        self.costs: list[Term] = []
        self.picks: list[tuple[Array, Array]] = []  # for each choice, its affordable options and their variables
        self.steps: dict[int, tuple[Array, Array]] = {}  # for each column, its cuts and whether it reaches each
        self._add_features()
        self._add_derived_and_rules()
        self._prune()

    @property
    def infeasible(self) -> bool:
        """Whether it is plain without solving that there is no evasion, as when even the best leaves would not do."""
        for gaps, needed in map(self._contest, self.spec.contests):
            least = np.full(len(self.splits.ensemble.roots), np.inf)
            np.minimum.at(least, self.splits.tree[self.leaves], gaps)
            if least.sum() > needed:
                return True
        return self.program.impossible

    def build(self) -> None:
        """Adds the trees and the cost, the larger part of the program, which an infeasible box can do without."""
        self._add_trees()
        self._add_costs()

    def solve(self, most_nodes: int) -> Solved:
        cost, scale = total(self.costs), self.radius or 1
        self.program.at_most(cost, self.radius * (1 - self.guard * (not self.moves.whole.all())))
        bound, solution = self.program.minimise(cost.times(1 / scale), most_nodes)
        return Solved(bound * scale, solution)

    def changes(self, solution: Array) -> Array:
        """Reads a solution three ways: as near the row as its cuts allow, as solved, and far enough in for a tie."""
        moves, start = self.moves, self.moves.start[self.spec.row]
        readings = np.zeros((3, moves.width))
        for feature, at in enumerate(moves.columns.tolist()):
            if (term := self.terms.get(at)) is None:
                continue
            cuts, variables = self.steps[at]
            passed = int(solution[variables].round().sum())
            low = cuts[passed - 1] if passed else -math.inf
            high = cuts[passed] if passed < len(cuts) else math.inf
            ways = (start[feature], 1e-8), (term.at(solution), 1e-8), (start[feature], 2 * PULL_BACK)
            for reading, (wanted, clearance) in enumerate(ways):
                if abs(wanted - start[feature]) < 1e-9 * min(term.high - term.low, moves.scale[feature]):
                    wanted = start[feature]
                if wanted != start[feature] or not low <= wanted < high:
                    inside = _inside(wanted, low, high, start[feature], moves.whole[feature], clearance)
                    readings[reading, feature] = inside - start[feature]
        for feature, (options, variables) in enumerate(self.picks, moves.count):
            readings[:, feature] = (options + 1) @ solution[variables].round()
        return readings

    def _add_features(self) -> None:
        moves, program, row = self.moves, self.program, self.spec.row
        for feature, at in enumerate(moves.columns.tolist()):
            start, down, up = (float(side[feature]) for side in (moves.start[row], self.box.down, self.box.up))
            if down or up:
                whole = bool(moves.whole[feature]) and start.is_integer()
                self.terms[at] = program.variable(start + down, start + up, whole=whole)
        for choice, held in zip(moves.constraints.choices, moves.held[row], strict=True):
            options = np.flatnonzero((np.arange(len(choice.options)) + 1 != held) & (choice.price <= self.radius))
            self.picks.append((options, variables := program.block(len(options), whole=True)))
            if not len(options):
                continue
            program.at_most(changed := _weighted(variables, np.ones(len(options))), 1)
            self.costs.append(changed.times(choice.price))
            for at, values in zip(choice.columns, choice.options[options].T, strict=True):
                every = np.append(values, real := float(self.original[at]))
                weights = dict(zip(variables.tolist(), (values - real).tolist(), strict=True))
                self.terms[at] = Term(real, every.min(), every.max(), bool((every == every.round()).all()), weights)

    def _add_derived_and_rules(self) -> None:
        constraints, encoder = self.moves.constraints, self.encoder
        for at in constraints.moving:
            formula, real = constraints.derived[at], float(self.original[at])
            if not (reads := sorted(read for read in formula.columns if read in self.terms)):
                continue
            term = encoder.term(formula)
            computed = Encoder(self.program, lambda read: Term.of(self.original[read])).term(formula).constant
            forced = any(self.terms[r].low > self.original[r] or self.terms[r].high < self.original[r] for r in reads)
            if not forced and computed != real:  # the real value holds until something that it reads changes
                term = encoder.either(untouched := self.program.switch(), Term.of(real), term)
                for read in reads:
                    encoder.zero_if(untouched, self.terms[read] - float(self.original[read]))
            self.terms[at] = term
        for clause, allowance in zip(constraints.clauses, self.moves.allowances, strict=True):
            if clause.excess.columns & self.terms.keys():
                excess = encoder.term(clause.excess)
                room = 0 if excess.whole or len(clause.both_sides) > 1 else self._room(excess)
                self.program.at_most(excess, float(allowance[self.spec.row]) - room)

    def _room(self, term: Term) -> float:
        return self.guard * width if math.isfinite(width := term.high - term.low) else self.guard

    def _prune(self) -> None:
        ensemble, leftward = self.splits.ensemble, self.spec.leftward
        can_left, can_right = leftward.copy(), ~leftward
        for at, (nodes, cuts, high_left) in self.splits.by_column.items():
            if (term := self.terms.get(at)) is not None:
                can_low, can_high = ~(term.low >= cuts), ~(term.high < cuts)
                can_left[nodes] = np.where(high_left, can_high, can_low)
                can_right[nodes] = np.where(high_left, can_low, can_high)
        for (nodes, lefts), (options, _) in zip(self.splits.by_choice, self.picks, strict=True):
            can_left[nodes] |= lefts[options].any(0)
            can_right[nodes] |= ~lefts[options].all(0)
        reached = ensemble.reachable(can_left, can_right)
        self.leaves, self.open = reached[ensemble.nodes.left[reached] < 0], np.zeros(len(leftward), bool)
        self.open[reached] = (can_left & can_right)[reached]

    def _contest(self, classes: tuple[int, int]) -> tuple[Array, float]:
        """What each leaf adds to the first class's lead, and the most that they may add up to."""
        (ahead, behind), values, offset = classes, self.splits.ensemble.nodes.value[self.leaves], self.spec.offset
        gaps, needed = values[:, ahead] - values[:, behind], float(offset[behind] - offset[ahead])
        # Votes tie often, and a tie goes to the earlier class.
        if self.splits.ensemble.votes and ahead < behind and abs(needed) < 1e-9 and (values == values.round()).all():
            return gaps, -0.5
        return gaps, needed + self.splits.slack * (-1 if self.guard else 1) - 10 * self.guard * np.abs(gaps).max()

    def _add_trees(self) -> None:
        program, splits = self.program, self.splits
        self.weights = program.block(len(self.leaves), whole=False)
        count = len(splits.ensemble.roots)
        program.rows(splits.tree[self.leaves], self.weights, np.ones(len(self.leaves)), [(1, 1)] * count)
        for gaps, needed in map(self._contest, self.spec.contests):
            program.at_most(_weighted(self.weights, gaps), needed)
        for at, (nodes, cuts, high_left) in splits.by_column.items():
            if (term := self.terms.get(at)) is not None:
                live = self.open[nodes]
                cuts, which = np.unique(np.ceil(cuts[live]) if term.whole else cuts[live], return_inverse=True)
                self.steps[at] = cuts, (variables := program.block(len(cuts), whole=True))
                self._link(term, cuts, variables)
                signs = np.where(high_left[live], 1.0, -1.0)
                self._branch(nodes[live], ~high_left[live], np.arange(len(which)), variables[which], signs)
        for (nodes, lefts), (options, variables) in zip(splits.by_choice, self.picks, strict=True):
            live = self.open[nodes]
            base = self.spec.leftward[nodes[live]]
            flips = lefts[options][:, live].T - base[:, None].astype(float)
            lines, picked = flips.nonzero()
            self._branch(nodes[live], base, lines, variables[picked], flips[lines, picked])

    def _branch(self, nodes: Array, base: Array, lines: Array, variables: Array, weights: Array) -> None:
        """Sends each node left by `base` plus its weighted variables, and allows only the leaves on the side taken."""
        children = self.splits.ensemble.nodes
        for side, sign, most in ((children.left, -1, 1.0 * base), (children.right, 1, 1.0 - base)):
            under = self.splits.under[side[nodes]][:, self.leaves].tocoo()
            self.program.rows(
                np.concatenate([under.row, lines]),
                np.concatenate([self.weights[under.col], variables]),
                np.concatenate([under.data, sign * weights]),
                [(-math.inf, bound) for bound in most.tolist()],
            )

    def _link(self, term: Term, cuts: Array, variables: Array) -> None:
        """Makes a column reach its cuts in order, and lie between the last that it reaches and the next."""
        if not len(cuts):
            return
        lines, pairs = np.arange(len(cuts) - 1).repeat(2), np.column_stack([variables[1:], variables[:-1]]).ravel()
        self.program.rows(lines, pairs, np.tile([1.0, -1.0], len(cuts) - 1), [(-math.inf, 0)] * (len(cuts) - 1))
        room = 0 if term.whole else self._room(term)
        lows, highs = np.append(term.low, cuts + room), np.append(cuts - (term.whole or room), term.high)
        self.program.at_most(_weighted(variables, np.diff(lows)) - term, -lows[0])
        self.program.at_most(term - _weighted(variables, np.diff(highs)), highs[0])

    def _add_costs(self) -> None:
        moves, program = self.moves, self.program
        for feature, at in enumerate(moves.columns.tolist()):
            if (term := self.terms.get(at)) is None:
                continue
            start, (cuts, variables) = float(self.original[at]), self.steps[at]
            change, unit, fixed = term - start, float(moves.unit[feature]), float(moves.fixed[feature])
            # The distance to each interval between cuts bounds the cost far better than the change alone does.
            distances = np.maximum(np.append(0, cuts - start), np.append(start - cuts + term.whole, 0)).clip(0)
            if unit:
                self.costs.append(cost := program.variable(0, self.radius))
                for size in (change, change.times(-1), _weighted(variables, np.diff(distances)) + distances[0]):
                    program.at_most(size.times(unit) - cost)
            if fixed:
                self.costs.append((moved := program.switch()).times(fixed))
                self.encoder.zero_if(Term.of(1) - moved, change)
                elsewhere = 1.0 * (np.arange(len(cuts) + 1) != np.searchsorted(cuts, start, "right"))
                program.at_most(_weighted(variables, np.diff(elsewhere)) + elsewhere[0] - moved)


def _weighted(variables: Array, weights: Array) -> Term:
    return Term(0, -math.inf, math.inf, False, dict(zip(variables.tolist(), weights.tolist(), strict=True)))


def _inside(wanted: float, low: float, high: float, start: float, whole: bool, clearance: float) -> float:
    """The nearest value from `low` to just under `high`, clear of both by more than the judge will nudge it."""
    if whole:
        return float(np.clip(round(wanted), np.ceil(low), np.ceil(high) - 1))
    wanted = min(max(wanted, low), high)
    clear = min(clearance * abs(wanted - start) + 1e-11 * abs(wanted) + 1e-30, (high - low) / 2)
    return min(max(wanted, low + clear), high - clear)
