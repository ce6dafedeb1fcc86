"""Where a row has few enough changes within the budget, try them all, cheapest first. That is a proof for any model."""

import math

import numpy as np

from unmask.data.npz import Array
from unmask.tabular.constraints import limit
from unmask.tabular.hunt import Hunt
from unmask.tabular.moves import Moves

GROUP = 200_000  # changes held at a time


def exhaust(hunt: Hunt, rows: Array, budget: float, most: int, share: float) -> None:
    if hunt.case.target.random or not len(rows := hunt.unsettled(rows, budget)):
        return
    most, lists = int(min(most, hunt.affordable(len(rows), share))), dict[int, Array]()
    for row in rows.tolist():
        if (changes := _all_changes(hunt.moves, row, min(limit(budget), hunt.cost[row]), most)) is not None:
            lists[row] = changes
        if lists and (row == rows[-1] or sum(map(len, lists.values())) > GROUP):
            with hunt.stage("enumeration", "labels", np.array(list(lists)), budget, share):
                _try_all(hunt, lists, budget)
            lists = {}


def _try_all(hunt: Hunt, lists: dict[int, Array], budget: float) -> None:
    waiting, size, doubt = dict(lists), 16, dict.fromkeys(lists, math.inf)
    while waiting:
        lanes = np.concatenate([np.full(min(size, len(changes)), row) for row, changes in waiting.items()])
        made = hunt.moves.as_they_are(lanes, np.concatenate([changes[:size] for changes in waiting.values()]))
        # A tie, a near tie or a score that is not finite may be an evasion that the judge would not count.
        doubtful = np.isfinite(made.costs) & ~(((margins := hunt.offer(made)) > 0) & np.isfinite(margins))
        for row, cost in zip(lanes[doubtful].tolist(), made.costs[doubtful].tolist(), strict=True):
            doubt[row] = min(doubt[row], cost) if hunt.narrow[row] or hunt.unusable[row] else doubt[row]
        for row, changes in list(waiting.items()):
            rest = changes[size:]
            waiting[row] = rest[hunt.moves.cost(rest) < hunt.cost[row]]
            if not len(waiting[row]):
                del waiting[row]
                floor = min(limit(budget), hunt.cost[row], math.nextafter(doubt[row] * (1 - 1e-9), -1))
                hunt.floor[row] = max(hunt.floor[row], floor)
        size *= 3


def _all_changes(moves: Moves, row: int, radius: float, most: int) -> Array | None:
    """None if there are more than `most`."""
    (down,), (up,) = moves.room(np.array([row]), np.array([radius]), searchable=False)
    if (up - down > np.where(moves.whole, most, 0)).any():
        return None
    changes, costs = np.zeros((1, moves.width)), np.zeros(1)
    for gene in range(moves.width):
        if gene < moves.count:
            start = moves.start[row, gene]
            values = np.arange(math.ceil(start + down[gene] - 1e-9), math.floor(start + up[gene] + 1e-9) + 1) - start
            values = values[(values != 0) & (up[gene] > down[gene])]
            prices = moves.fixed[gene] + moves.unit[gene] * np.abs(values)
        else:
            values = np.setdiff1d(
                np.arange(moves.options[gene - moves.count]) + 1.0, moves.held[row, gene - moves.count]
            )
            prices = np.full(len(values), moves.fixed[gene])
        order = prices.argsort(kind="stable")
        fitting = np.searchsorted(prices[order], radius - costs, "right")
        if len(costs) + fitting.sum() > most + 1:
            return None
        parents = np.arange(len(costs)).repeat(fitting)
        picks = order[np.arange(len(parents)) - (fitting.cumsum() - fitting)[parents]]
        more = changes[parents]
        more[:, gene] = values[picks]
        changes, costs = np.concatenate([changes, more]), np.concatenate([costs, costs[parents] + prices[picks]])
    return np.asarray(changes[costs.argsort(kind="stable")[1:]])
