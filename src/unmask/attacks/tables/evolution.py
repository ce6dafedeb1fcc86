"""An evolutionary search over the free columns, for every row at once.

Each row keeps the few changes with the lowest margin. Once it has an evasion, its budget drops to just under that
one's cost, so the same search goes on to cheaper ones. With labels only all margins are equal, which leaves random
draws and variations on the evasion.
"""

import numpy as np

from unmask.attacks.tables.search import TableSearch
from unmask.data.npz import Array

ELITE = 6
OFFSPRING = 48  # of a row in one generation
FRESH = 0.25  # the share of the offspring that have no parents


def evolve(search: TableSearch, rows: Array, budget: float, queries: int, share: float) -> None:
    if not len(rows := search.unsettled(rows, budget)):
        return
    queries = int(min(queries, search.affordable(len(rows), 0.9 * share)))
    offspring = min(OFFSPRING, max(1, queries // 8))
    generations, donors = queries // offspring, search.case.donors()
    elite = np.zeros((len(search.labels), ELITE, search.moves.width))
    costs, margins = np.zeros(elite.shape[:2]), np.full(elite.shape[:2], np.inf)
    access = "labels" if search.target.reader.labels_only else "scores"
    with search.running("evolution", access, rows, budget, share, queries=queries):
        for generation in range(generations):
            if not len(rows := search.unsettled(rows, budget)):
                return
            early = generation < generations / 8
            tried = search.attempt(rows, *_children(search, rows, elite[rows], budget, offspring, donors, early=early))
            # Children come first, so that they replace their equals and drift across a plateau.
            pool = [np.hstack([new, old[rows]]) for new, old in zip(tried, (elite, costs, margins), strict=True)]
            pool[2][pool[1] >= search.cost[rows, None]] = np.inf
            kept = np.arange(len(rows))[:, None], pool[2].argsort(1, kind="stable")[:, :ELITE]
            elite[rows], costs[rows], margins[rows] = (part[kept] for part in pool)


def _children(
    search: TableSearch, rows: Array, elite: Array, budget: float, offspring: int, donors: Array, *, early: bool
) -> tuple[Array, Array]:
    """Breeds changes for each row by crossover and mutation. Returns them with a budget for each."""
    moves, rng, count, unguided = search.moves, search.rng, search.moves.count, search.target.reader.labels_only
    owners, radius = rows.repeat(offspring), search.radius(rows, budget)
    down, up = (side.repeat(offspring, 0) for side in moves.room(rows, radius))
    total, found = len(owners), np.isfinite(search.cost[owners])

    fresh = rng.random(total) < np.where(found, FRESH, 1 if early or unguided else FRESH)
    ranks = (ELITE * rng.random((2, total)) ** 2).astype(int)
    parent, mate = elite[np.arange(len(rows)).repeat(offspring), ranks]
    from_evasion = found & (rng.random(total) < (1 if unguided else 0.4))
    parent = np.where(from_evasion[:, None], search.best[owners], parent)
    child = np.where((rng.random((total, 1)) < 0.2) & (rng.random(parent.shape) < 0.5), mate, parent)
    child[fresh] = 0

    drawn, way = _random_changes(search, owners, down, up, donors), rng.random(child.shape)
    step = (up - down) * 3e-3 ** rng.random((total, 1)) * rng.standard_normal(down.shape) / 2  # of log-uniform scale
    varied = np.where(way < 0.25, 0, drawn)
    stepped = child[:, :count] + _rounded_outward(step, moves.whole)
    varied[:, :count] = np.where(way[:, :count] > 0.55, stepped, varied[:, :count])
    # Mostly a few features mutate, but sometimes all; in a variation, more often those that are in use.
    density = ((0.3 / moves.width) ** rng.random((total, 1))) ** np.where(fresh, 0.7, 1.3)[:, None]
    draw = rng.random(child.shape)
    weighted = draw * np.where((child != 0) & (rng.random((total, 1)) < 0.5), 1e-3, 1)
    mutated = (draw < density) | (weighted == weighted.min(1, keepdims=True))
    child = np.where(mutated, np.where(fresh[:, None], drawn, varied), child)

    radius = radius.repeat(offspring)
    stretched = ~fresh & np.isfinite(radius) & (rng.random(total) < 0.15)
    child[stretched, :count] *= 2  # so that it uses the whole budget once it is shrunk to fit
    inner = rng.random(total) < np.where(fresh, 0.4, 0.25 * found)
    radius = radius * np.where(inner, 1 - rng.random(total) ** np.where(fresh, 1, 3), 1)
    return child.reshape(len(rows), offspring, -1), radius


def _random_changes(search: TableSearch, rows: Array, down: Array, up: Array, donors: Array) -> Array:
    """Draws a value for every feature: at the end of its room, anywhere in it, near the row, or as in a real row."""
    moves, rng = search.moves, search.rng
    way = rng.random(down.shape)
    shares = [np.ones(way.shape), rng.random(way.shape), 1e-3 ** rng.random(way.shape)]
    share = np.select([way < 0.25, way < 0.6, way < 0.96], shares, 1e-7)
    moved = share * np.where((down == 0) | ((up > 0) & (rng.random(way.shape) < 0.5)), up, down)
    picks = rng.integers(1, moves.options + 1, (len(rows), len(moves.options)))
    drawn = np.hstack([_rounded_outward(moved, moves.whole), picks])
    copying = np.flatnonzero(rng.random(len(rows)) < 0.2)
    drawn[copying] = moves.towards(rows[copying], rng.choice(donors, len(copying)))
    return drawn


def _rounded_outward(moved: Array, whole: Array) -> Array:
    return np.where(whole, np.sign(moved) * np.ceil(np.abs(moved)), moved)
