"""The variable that searches move: one entry for each feature, with 0 for no change.

For a number the entry is its change. For a choice it is the position of the new option, counted from 1.
"""

from dataclasses import dataclass

import numpy as np

from unmask.data.npz import Array
from unmask.threats.tables.constraints import Constraints, deviation, differs, limit

REPAIRS = 4
FAR = 10  # where neither a range nor the budget limits a column, searches go this many times its spread


@dataclass(frozen=True)
class Proposals:
    lanes: Array  # the row that each belongs to
    changes: Array
    rows: Array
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
        for gene, number in enumerate(numbers):
            ends = number.ends(own := originals[:, number.column])
            self.low[:, gene], self.high[:, gene] = (np.where(np.isfinite(own), end, 0) for end in ends)
        self.options = np.array([len(choice.options) for choice in choices], np.int64)
        self.held = np.array([1 + choice.held(originals) for choice in choices]).reshape(-1, len(originals)).T
        self.allowances = [clause.allowance(originals) for clause in constraints.clauses]
        self.levers = [self.genes_behind(constraints.sources(clause.excess.columns)) for clause in constraints.clauses]

    def genes_behind(self, columns: set[int]) -> Array:
        return np.flatnonzero(np.isin(self.columns, list(columns)))

    def room(self, lanes: Array, radius: Array, *, searchable: bool = True) -> tuple[Array, Array]:
        """How far down and up each number can go on its own. Unless it must be `searchable`, that may be infinite."""
        left = radius[:, None] - self.fixed[: self.count]
        with np.errstate(all="ignore"):
            reach = np.where(left < 0, 0, np.where(self.unit > 0, left / self.unit, np.inf))
        down = np.maximum(self.low[lanes] - self.start[lanes], -reach)
        up = np.minimum(self.high[lanes] - self.start[lanes], reach)
        if searchable:
            down, up = np.where(np.isinf(down), -self.far[lanes], down), np.where(np.isinf(up), self.far[lanes], up)
        return self._rounded(lanes, down), self._rounded(lanes, up)

    def cost(self, changes: Array) -> Array:
        return np.asarray(np.abs(changes[:, : self.count]) @ self.unit + (changes != 0) @ self.fixed)

    def render(self, lanes: Array, changes: Array) -> Array:
        originals, moved = self.originals[lanes], changes[:, : self.count]
        rows, values = originals.copy(), self.start[lanes] + moved
        values = np.where(self.whole, values.round(), values).clip(self.low[lanes], self.high[lanes])
        rows[:, self.columns] = np.where(moved != 0, values, originals[:, self.columns])
        for choice, picks in zip(self.constraints.choices, changes[:, self.count :].T.astype(np.int64), strict=True):
            rows[np.ix_(picks > 0, choice.columns)] = choice.options[picks[picks > 0] - 1]
        self.constraints.recompute(originals, rows)
        return rows

    def towards(self, lanes: Array, rows: Array) -> Array:
        """The changes that copy the free columns of other rows. They need not be legal."""
        picks = [1.0 + choice.held(rows)[:, None] for choice in self.constraints.choices]
        return np.hstack([np.nan_to_num(rows[:, self.columns] - self.start[lanes], posinf=0, neginf=0), *picks])

    def as_they_are(self, lanes: Array, changes: Array) -> Proposals:
        rows = self.render(lanes, changes)
        return Proposals(lanes, changes, rows, np.where(self._legal(lanes, rows), self.cost(changes), np.inf))

    def legalised(self, lanes: Array, changes: Array, radius: Array, rng: np.random.Generator) -> Proposals:
        """Clipped, rounded, shrunk to their budgets and moved back within the rules."""
        changes = self._fitted(lanes, self.clipped(lanes, changes), radius, rng)
        rows = self.render(lanes, changes)
        legal = self._legal(lanes, rows)
        for _ in range(REPAIRS if any(map(len, self.levers)) else 0):
            if not len(bad := np.flatnonzero(~legal)):
                break
            mended = self._repaired(lanes[bad], changes[bad], rng)
            changes[bad] = self._fitted(lanes[bad], mended, radius[bad], rng)
            rows[bad] = self.render(lanes[bad], changes[bad])
            legal[bad] = self._legal(lanes[bad], rows[bad])
        costs = self.cost(changes)
        return Proposals(lanes, changes, rows, np.where(legal & (costs <= limit(1) * radius), costs, np.inf))

    def clipped(self, lanes: Array, changes: Array) -> Array:
        start, picks = self.start[lanes], changes[:, self.count :]
        moved = changes[:, : self.count].clip(self.low[lanes] - start, self.high[lanes] - start)
        return np.hstack([self._rounded(lanes, moved), np.where(picks == self.held[lanes], 0, picks)])

    def _rounded(self, lanes: Array, moved: Array) -> Array:
        """Whole numbers go towards the row, so that no cost rises. A change too small to show is none."""
        start = self.start[lanes]
        values = start + moved
        whole = np.where(moved > 0, np.floor(values + 1e-9), np.ceil(values - 1e-9)) - start
        whole = np.where(np.sign(whole) == np.sign(moved), whole, 0)
        return np.where(self.whole, whole, np.where(values == start, 0, moved))

    def _fitted(self, lanes: Array, changes: Array, radius: Array, rng: np.random.Generator) -> Array:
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
            part[:, : self.count] = self._rounded(lanes[over], moved * np.where(self.unit > 0, factor[:, None], 1))
            changes[over] = part
        return changes

    def _legal(self, lanes: Array, rows: Array) -> Array:
        moving = self.constraints.moving
        legal = (np.isfinite(rows[:, moving]) | ~differs(rows[:, moving], self.originals[lanes][:, moving])).all(1)
        for clause, allowance in zip(self.constraints.clauses, self.allowances, strict=True):
            legal &= clause.over(rows, allowance[lanes]) <= 0
        return np.asarray(legal)

    def _repaired(self, lanes: Array, changes: Array, rng: np.random.Generator) -> Array:
        """For each broken clause, one secant step in one of the numbers that it depends on."""
        for clause, allowance, levers in zip(self.constraints.clauses, self.allowances, self.levers, strict=True):
            over = clause.over(self.render(lanes, changes), allowance[lanes])
            if not len(levers) or not len(bad := np.flatnonzero((over > 0) & np.isfinite(over))):
                continue
            own, gene, each = lanes[bad], rng.choice(levers, len(bad)), np.arange(len(bad))
            value, whole = self.start[own, gene] + changes[bad, gene], self.whole[gene]
            size = np.where(whole, 1, 1e-2 * np.minimum(self.scale[gene], self.high[own, gene] - self.low[own, gene]))
            probe, step = changes[bad], np.where(value + size <= self.high[own, gene], size, -size)
            probe[each, gene] += step
            with np.errstate(all="ignore"):
                move = over[bad] * step / (over[bad] - clause.over(self.render(own, probe), allowance[own]))
            move = np.nan_to_num(move, posinf=0, neginf=0)
            length = np.where(
                whole, np.ceil(np.abs(move) - 1e-4), np.abs(move) + 2e-13 * (np.abs(value) + np.abs(move))
            )
            changes[bad, gene] += np.sign(move) * np.maximum(length, whole)
            changes[bad] = self.clipped(own, changes[bad])
        return changes
