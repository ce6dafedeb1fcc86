"""Take back as much of each evasion as it can spare: whole changes, then all numbers together, then one at a time."""

import math

import numpy as np

from unmask.attacks.tables.search import TableSearch
from unmask.data.npz import Array

POINTS = 5  # tried at once between a share that fails and one that works
MOST_FEATURES = 8


def trim(search: TableSearch, rows: Array, rounds: int, share: float) -> None:
    if not len(rows := search.unsettled(rows[np.isfinite(search.cost[rows])], math.inf)):
        return
    count = search.moves.count
    with search.running("trimming", "labels", rows, math.inf, share, rounds=rounds):
        _drop(search, rows)
        numbers = np.arange(search.moves.width) < count
        several = rows[(search.best[rows, :count] != 0).sum(1) > 1]
        _shrink(search, several, np.tile(numbers, (len(several), 1)), min(rounds, 3))
        spent = np.abs(search.best[rows, :count]) * search.moves.unit
        for feature in (-spent).argsort(1, kind="stable").T[:MOST_FEATURES]:
            used = spent[np.arange(len(rows)), feature] > 0
            _shrink(search, rows[used], np.arange(search.moves.width) == feature[used, None], rounds)


def _drop(search: TableSearch, rows: Array) -> None:
    """Tries each evasion without one of its changes, and without random halves of them."""
    for _ in range(2 * MOST_FEATURES):
        best, before = search.best[rows], search.cost[rows]
        if (most := int((best != 0).sum(1).max(initial=0))) < 2:
            return
        order = np.where(best != 0, search.rng.random(best.shape), 1).argsort(1)[:, : min(most, 2 * MOST_FEATURES)]
        dropped = order[..., None] == np.arange(best.shape[1])
        if most > 3:
            dropped = np.concatenate([dropped, search.rng.random((len(rows), 4, best.shape[1])) < 0.5], 1)
        search.attempt(rows, np.where(dropped, 0, best[:, None]), before)
        rows = rows[search.cost[rows] < before]


def _shrink(search: TableSearch, rows: Array, scaled: Array, rounds: int) -> None:
    """Finds the smallest share of the `scaled` features' changes that still evades."""
    base, low, high = search.best[rows], np.zeros(len(rows)), np.ones(len(rows))
    for _ in range(rounds if len(rows) else 0):
        gap = (high - low) / (POINTS + 1)
        shares = low[:, None] + gap[:, None] * np.arange(1, POINTS + 1)
        tries, before = base[:, None] * np.where(scaled[:, None], shares[..., None], 1), search.cost[rows]
        costs = search.attempt(rows, tries, before)[1]
        works = np.isclose(costs, search.cost[rows, None], rtol=1e-9, atol=0)
        high = np.where(works.any(1), shares[np.arange(len(rows)), works.argmax(1)], high)
        low = high - gap
