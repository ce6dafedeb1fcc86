"""An evolutionary search over the free columns, for every row at once.

Each row keeps the few changes with the lowest margin. Once it has an evasion, its budget drops to just under that
one's cost, so the same search goes on to cheaper ones. With labels only all margins are equal, which leaves random
draws and variations on the evasion.
"""

import numpy as np

from unmask.attacks.tables.search import TableSearch
from unmask.data.npz import Array

ELITE = 6
BROOD = 48
FRESH = 0.25  # the share of a brood that has no parents


def evolve(search: TableSearch, rows: Array, budget: float, queries: int, share: float) -> None:
    if not len(rows := search.unsettled(rows, budget)):
        return
    queries = int(min(queries, search.affordable(len(rows), 0.9 * share)))
    brood = min(BROOD, max(1, queries // 8))
    access = "labels" if search.target.reader.labels_only else "scores"
    with search.running("evolution", access, rows, budget, share, queries=queries):
        _generations(search, rows, budget, brood, queries // brood)


def _generations(search: TableSearch, rows: Array, budget: float, brood: int, count: int) -> None:
    elite = np.zeros((len(search.labels), ELITE, search.moves.width))
    costs, margins = np.zeros(elite.shape[:2]), np.full(elite.shape[:2], np.inf)
    breeder = _Breeder(search, brood)
    for generation in range(count):
        if not len(rows := search.unsettled(rows, budget)):
            return
        children, radius = breeder.children(
            rows, elite[rows], search.radius(rows, budget), first=generation < count / 8
        )
        pool = [
            np.concatenate(pair, 1)  # children first, so that they replace their equals and drift across a plateau
            for pair in zip(
                search.attempt(rows, children, radius), (elite[rows], costs[rows], margins[rows]), strict=True
            )
        ]
        pool[2][pool[1] >= search.cost[rows, None]] = np.inf
        kept = np.arange(len(rows))[:, None], pool[2].argsort(1, kind="stable")[:, :ELITE]
        elite[rows], costs[rows], margins[rows] = (part[kept] for part in pool)


class _Breeder:
    def __init__(self, search: TableSearch, brood: int) -> None:
        self.search, self.moves, self.rng, self.brood, self.donors = (
            search,
            search.moves,
            search.rng,
            brood,
            search.case.donors(),
        )

    def children(self, rows: Array, elite: Array, radius: Array, *, first: bool) -> tuple[Array, Array]:
        """Changes, and a budget for each."""
        search, count, lanes = self.search, self.moves.count, rows.repeat(self.brood)
        down, up = (side.repeat(self.brood, 0) for side in self.moves.room(rows, radius))
        found, radius = np.isfinite(search.cost[lanes]), radius.repeat(self.brood)
        unguided = search.target.reader.labels_only
        fresh = self._chance(np.where(found, FRESH, 1 if first or unguided else FRESH))
        ranks = (ELITE * self.rng.random((2, len(lanes))) ** 2).astype(int)
        mother, father = elite[np.arange(len(rows)).repeat(self.brood), ranks]
        mother = np.where(
            (found & self._chance(np.full(len(lanes), 1 if unguided else 0.4)))[:, None], search.best[lanes], mother
        )
        child = np.where(self._some(len(lanes), 0.2) & (self.rng.random(mother.shape) < 0.5), father, mother)
        child[fresh] = 0

        drawn, way = self._drawn(lanes, down, up), self.rng.random(child.shape)
        step = (up - down) * self._log_uniform((len(lanes), 1), 3e-3) * self.rng.standard_normal(down.shape) / 2
        step = np.where(self.moves.whole, np.sign(step) * np.ceil(np.abs(step)), step)
        varied = np.where(way < 0.25, 0, drawn)
        varied[:, :count] = np.where(way[:, :count] > 0.55, child[:, :count] + step, varied[:, :count])
        # A few genes mostly, but sometimes all; and in a variation, more often those that are in use.
        density = self._log_uniform((len(lanes), 1), 0.3 / self.moves.width) ** np.where(fresh, 0.7, 1.3)[:, None]
        draw = self.rng.random(child.shape)
        weighted = draw * np.where((child != 0) & self._some(len(lanes), 0.5), 1e-3, 1)
        touched = (draw < density) | (weighted == weighted.min(1, keepdims=True))
        child = np.where(touched, np.where(fresh[:, None], drawn, varied), child)

        stretched = ~fresh & np.isfinite(radius) & self._some(len(lanes), 0.15)[:, 0]
        child[stretched, :count] *= 2  # so that it uses the whole budget once it is shrunk to fit
        inner = self._chance(np.where(fresh, 0.4, 0.25 * found))
        radius = radius * np.where(inner, 1 - self.rng.random(len(lanes)) ** np.where(fresh, 1, 3), 1)
        return child.reshape(len(rows), self.brood, -1), radius

    def _drawn(self, lanes: Array, down: Array, up: Array) -> Array:
        """A new value for every gene: at the end of its room, anywhere in it, near the row, or as in a real row."""
        way, moves = self.rng.random(down.shape), self.moves
        share = np.select(
            [way < 0.25, way < 0.6, way < 0.96],
            [1, self.rng.random(way.shape), self._log_uniform(way.shape, 1e-3)],
            1e-7,
        )
        moved = share * np.where((down == 0) | ((up > 0) & (self.rng.random(way.shape) < 0.5)), up, down)
        moved = np.where(moves.whole, np.sign(moved) * np.ceil(np.abs(moved)), moved)
        drawn = np.hstack([moved, self.rng.integers(1, moves.options + 1, (len(lanes), len(moves.options)))])
        copying = np.flatnonzero(self._some(len(lanes), 0.2))
        drawn[copying] = moves.towards(lanes[copying], self.rng.choice(self.donors, len(copying)))
        return np.asarray(drawn)

    def _chance(self, chances: Array) -> Array:
        return np.asarray(self.rng.random(len(chances)) < chances)

    def _some(self, lanes: int, chance: float) -> Array:
        return np.asarray(self.rng.random((lanes, 1)) < chance)

    def _log_uniform(self, shape: tuple[int, ...], least: float) -> Array:
        return np.asarray(least ** self.rng.random(shape))
