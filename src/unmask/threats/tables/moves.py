"""The variable that searches move: one entry for each feature, with 0 for no change.

For a number the entry is its change. For a choice it is the position of the new option, counted from 1.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unmask.data.npz import Array
from unmask.threats.tables.constraints import Constraints, deviation, differs, limit

REPAIRS = 4
MIXTURES = 32
FAR = 10  # where neither a range nor the budget limits a column, searches go this many times its spread


class Proposals(NamedTuple):
    rows: Array  # the index of the row that each changes
    changes: Array
    examples: Array
    costs: Array  # infinite where it could not be made legal


class Moves:
    def __init__(self, constraints: Constraints, originals: Array) -> None:
        self.constraints, self.originals = constraints, originals
        numbers, choices, values = constraints.numbers, constraints.choices, constraints.table.values
        self.count, self.width = len(numbers), len(numbers) + len(choices)
        self.columns = np.array([number.column for number in numbers], np.int64)
        self.whole = np.array([number.feature.type == "integer" for number in numbers], bool)
        self.unit = np.array([number.feature.cost or 0 for number in numbers], np.float64)
        self.fixed = np.array([*(number.feature.fixed_cost or 0 for number in numbers), *(c.price for c in choices)])
        self.scale = np.array([deviation(values[:, at]) or 1 for at in self.columns], np.float64)
        self.start = np.nan_to_num(originals[:, self.columns], nan=0, posinf=0, neginf=0)
        self.far = FAR * np.maximum(6 * self.scale, np.abs(self.start))
        self.low, self.high = np.empty_like(self.start), np.empty_like(self.start)
        for at, number in enumerate(numbers):
            ends = number.ends(column := originals[:, number.column])
            self.low[:, at], self.high[:, at] = (np.where(np.isfinite(column), end, 0) for end in ends)
        self.options = np.array([len(choice.options) for choice in choices], np.int64)
        self.held = np.array([1 + choice.held(originals) for choice in choices]).reshape(-1, len(originals)).T
        self.allowances = [clause.allowance(originals) for clause in constraints.clauses]
        self.adjustable = [self.numbers_behind(clause.excess.columns) for clause in constraints.clauses]

    def numbers_behind(self, columns: Iterable[int]) -> Array:
        """The positions of the numbers on which these columns depend."""
        return np.flatnonzero(np.isin(self.columns, list(self.constraints.sources(columns))))

    def room(self, rows: Array, radius: Array, *, searchable: bool = True) -> tuple[Array, Array]:
        """How far down and up each number can go on its own. Unless it must be `searchable`, that may be infinite."""
        left = radius[:, None] - self.fixed[: self.count]
        with np.errstate(all="ignore"):
            reach = np.where(left < 0, 0, np.where(self.unit > 0, left / self.unit, np.inf))
        down = np.maximum(self.low[rows] - self.start[rows], -reach)
        up = np.minimum(self.high[rows] - self.start[rows], reach)
        if searchable:
            down, up = np.where(np.isinf(down), -self.far[rows], down), np.where(np.isinf(up), self.far[rows], up)
        return self._rounded(rows, down), self._rounded(rows, up)

    def simplest(self, radius: Array, rng: np.random.Generator) -> Iterator[Array]:
        """Yields a change for every row: each of one feature, and then mixtures, which a rule may call for."""
        down, up = self.room(np.arange(len(radius)), radius)
        one_unit = [np.where(self.whole, side.clip(-1, 1), side / 1000) for side in (down, up)]
        single = np.eye(self.width)
        for moved in (down, up, *one_unit):
            yield from (moved[:, [at]] * single[at] for at in range(self.count))
        for at, options in enumerate(self.options, self.count):
            yield from (np.tile(pick * single[at], (len(radius), 1)) for pick in range(1, options + 1))
        for _ in range(MIXTURES if self.constraints.clauses else 0):
            picks = rng.integers(self.options + 1, size=(len(radius), len(self.options)))
            changes = np.hstack([rng.uniform(down, up), picks])
            yield np.where(rng.random(changes.shape) < max(2 / self.width, 0.25), changes, 0)

    def cost(self, changes: Array) -> Array:
        return np.asarray(np.abs(changes[:, : self.count]) @ self.unit + (changes != 0) @ self.fixed)

    def render(self, rows: Array, changes: Array) -> Array:
        originals, moved = self.originals[rows], changes[:, : self.count]
        examples, values = originals.copy(), self.start[rows] + moved
        values = np.where(self.whole, values.round(), values).clip(self.low[rows], self.high[rows])
        examples[:, self.columns] = np.where(moved != 0, values, originals[:, self.columns])
        for choice, picks in zip(self.constraints.choices, changes[:, self.count :].T.astype(np.int64), strict=True):
            examples[np.ix_(picks > 0, choice.columns)] = choice.options[picks[picks > 0] - 1]
        self.constraints.recompute(originals, examples)
        return examples

    def towards(self, rows: Array, examples: Array) -> Array:
        """The changes that copy the free columns of these examples. They need not be legal."""
        picks = [1.0 + choice.held(examples)[:, None] for choice in self.constraints.choices]
        return np.hstack([np.nan_to_num(examples[:, self.columns] - self.start[rows], posinf=0, neginf=0), *picks])

    def unrepaired(self, rows: Array, changes: Array) -> Proposals:
        examples = self.render(rows, changes)
        return Proposals(rows, changes, examples, np.where(self._legal(rows, examples), self.cost(changes), np.inf))

    def legalised(self, rows: Array, changes: Array, radius: Array, rng: np.random.Generator) -> Proposals:
        """Clips and rounds the changes, shrinks them to their budgets, and moves them back within the rules."""
        changes = self._fitted(rows, self.clipped(rows, changes), radius, rng)
        examples = self.render(rows, changes)
        legal = self._legal(rows, examples)
        for _ in range(REPAIRS if any(map(len, self.adjustable)) else 0):
            if not len(bad := np.flatnonzero(~legal)):
                break
            mended = self._repaired(rows[bad], changes[bad], rng)
            changes[bad] = self._fitted(rows[bad], mended, radius[bad], rng)
            examples[bad] = self.render(rows[bad], changes[bad])
            legal[bad] = self._legal(rows[bad], examples[bad])
        costs = self.cost(changes)
        return Proposals(rows, changes, examples, np.where(legal & (costs <= limit(1) * radius), costs, np.inf))

    def clipped(self, rows: Array, changes: Array) -> Array:
        start, picks = self.start[rows], changes[:, self.count :]
        moved = changes[:, : self.count].clip(self.low[rows] - start, self.high[rows] - start)
        return np.hstack([self._rounded(rows, moved), np.where(picks == self.held[rows], 0, picks)])

    def _rounded(self, rows: Array, moved: Array) -> Array:
        """Rounds whole numbers towards the row, so that no cost rises. A change too small to show becomes none."""
        start = self.start[rows]
        values = start + moved
        whole = np.where(moved > 0, np.floor(values + 1e-9), np.ceil(values - 1e-9)) - start
        whole = np.where(np.sign(whole) == np.sign(moved), whole, 0)
        return np.where(self.whole, whole, np.where(values == start, 0, moved))

    def _fitted(self, rows: Array, changes: Array, radius: Array, rng: np.random.Generator) -> Array:
        if len(over := np.flatnonzero(self.cost(changes) > limit(1) * radius)):
            part, left = changes[over], radius[over]
            if self.fixed.any():  # keep a random few of the changes that have a price of their own
                order, fees = rng.random(part.shape).argsort(1), (part != 0) * self.fixed
                fees[fees > limit(1) * left[:, None]] = np.nan
                spent = np.empty_like(fees)
                np.put_along_axis(spent, order, np.nancumsum(np.take_along_axis(fees, order, 1), 1), 1)
                part[np.isnan(fees) | ((spent > limit(1) * left[:, None]) & (fees > 0))] = 0
            moved, left = part[:, : self.count], np.maximum(0, left - (part != 0) @ self.fixed)
            factor = np.minimum(1, left / np.maximum(np.abs(moved) @ self.unit, 1e-300))
            part[:, : self.count] = self._rounded(rows[over], moved * np.where(self.unit > 0, factor[:, None], 1))
            changes[over] = part
        return changes

    def _legal(self, rows: Array, examples: Array) -> Array:
        derived, before = (each[:, self.constraints.moving] for each in (examples, self.originals[rows]))
        legal = (np.isfinite(derived) | ~differs(derived, before)).all(1)
        for clause, allowance in zip(self.constraints.clauses, self.allowances, strict=True):
            legal &= clause.over(examples, allowance[rows]) <= 0
        return np.asarray(legal)

    def _repaired(self, rows: Array, changes: Array, rng: np.random.Generator) -> Array:
        """Takes one secant step for each broken clause, in one of the numbers that it depends on."""
        for clause, allowance, numbers in zip(self.constraints.clauses, self.allowances, self.adjustable, strict=True):
            over = clause.over(self.render(rows, changes), allowance[rows])
            if not len(numbers) or not len(bad := np.flatnonzero((over > 0) & np.isfinite(over))):
                continue
            row, at, each = rows[bad], rng.choice(numbers, len(bad)), np.arange(len(bad))
            value, whole = self.start[row, at] + changes[bad, at], self.whole[at]
            size = np.where(whole, 1, 1e-2 * np.minimum(self.scale[at], self.high[row, at] - self.low[row, at]))
            probe, step = changes[bad], np.where(value + size <= self.high[row, at], size, -size)
            probe[each, at] += step
            with np.errstate(all="ignore"):
                move = over[bad] * step / (over[bad] - clause.over(self.render(row, probe), allowance[row]))
            move = np.nan_to_num(move, posinf=0, neginf=0)
            length = np.abs(move)
            length = np.where(whole, np.ceil(length - 1e-4), length + 2e-13 * (np.abs(value) + length))
            changes[bad, at] += np.sign(move) * np.maximum(length, whole)
            changes[bad] = self.clipped(row, changes[bad])
        return changes
