"""Where a row has few enough changes within the budget, try them all, cheapest first.

That is a proof for any model whose answers repeat. Noise, or a dependence on the batch, may show only near the
boundary. So the closest calls are asked again, together and alone, before a proof stands.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.attacks.tables.search import TableSearch
from unmask.data.npz import Array
from unmask.provers.base import Prover
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.moves import Moves, Proposals
from unmask.threats.tables.threat import ConstrainedChanges

GROUP = 200_000  # changes held at a time
CLOSEST = 32  # changes that are asked again, and as many evasions
REPEATED = 256  # answers, at most
REPEATS = 8
ALONE = 12  # of those changes, which get a call each
SPARE = 0.1  # of the queries, for those answers


@dataclass
class _Listing:
    """What trying the changes of some rows has shown."""

    floors: dict[int, float] = field(default_factory=dict)  # of the rows that are finished
    misses: list[tuple[float, float, int, Array]] = field(default_factory=list)  # margin, minus cost, row, changed row

    def note_misses(self, made: Proposals, margins: Array) -> None:
        """With labels alone all margins are the same, and the dearest changes are taken for the closest."""
        at = np.flatnonzero((margins > 0) & np.isfinite(margins))
        at = at[np.lexsort([-made.costs[at], margins[at]])[:CLOSEST]]
        self.misses += zip(margins[at], -made.costs[at], made.lanes[at], made.rows[at], strict=True)
        self.misses = sorted(self.misses, key=lambda miss: miss[:2])[:CLOSEST]


class Enumeration(Prover):
    """Tries every change that a row has within the budget, and then within twice that."""

    name, threats = "enumeration", ConstrainedChanges

    def run(self, runner: Runner, rows: Tensor, eps: float) -> None:
        search, most = TableSearch(runner), self.effort.table.listed
        for budget in (eps, 2 * eps):
            exhaust(search, rows.numpy(), budget, most if budget == eps else most // 4, 0.3)


def exhaust(search: TableSearch, rows: Array, budget: float, most: int, share: float) -> None:
    if search.target.random or not len(rows := search.unsettled(rows, budget)):
        return
    most, lists = int(min(most, search.affordable(len(rows), share))), dict[int, Array]()
    for row in rows.tolist():
        if (changes := _all_changes(search.moves, row, min(limit(budget), search.cost[row]), most)) is not None:
            lists[row] = changes
        if lists and (row == rows[-1] or sum(map(len, lists.values())) > GROUP):
            with search.running("enumeration", "labels", np.array(list(lists)), budget, share):
                _try_all(search, lists, budget, listing := _Listing())
            with search.running("enumeration", "labels", rows[:0], budget, SPARE):
                _admit(search, listing)
            lists = {}


def _try_all(search: TableSearch, lists: dict[int, Array], budget: float, listing: _Listing) -> None:
    waiting, size, doubt = dict(lists), 16, dict.fromkeys(lists, math.inf)
    # Estimators differ in which class they give to a decision function of exactly 0.
    ties_unknown = getattr(search.target.function, "__name__", "") == "decision_function"
    while waiting:
        lanes = np.concatenate([np.full(min(size, len(changes)), row) for row, changes in waiting.items()])
        made = search.moves.as_they_are(lanes, np.concatenate([changes[:size] for changes in waiting.values()]))
        listing.note_misses(made, margins := search.offer(made))
        # A tie, a near tie or a score that is not finite may be an evasion that the judge would not count.
        lost_tie = (margins == 0) & (ties_unknown | search.ledger.narrow.numpy()[lanes])
        doubtful = np.isfinite(made.costs) & ((margins < 0) | lost_tie | ~np.isfinite(margins))
        for row, cost in zip(lanes[doubtful].tolist(), made.costs[doubtful].tolist(), strict=True):
            doubt[row] = min(doubt[row], cost)
        for row, changes in list(waiting.items()):
            rest = changes[size:]
            waiting[row] = rest[search.moves.cost(rest) < search.cost[row]]
            if not len(waiting[row]):
                del waiting[row]
                listing.floors[row] = min(limit(budget), search.cost[row], math.nextafter(doubt[row] * (1 - 1e-9), -1))
        size *= 3


def _admit(search: TableSearch, listing: _Listing) -> None:
    """Raise the floors if the model's answers repeat. If they do not, no floor holds. A relaxation proves nothing."""
    if listing.floors and not search.stops_early and not _answers_repeat(search, listing):
        search.floor[:] = -np.inf
        return
    for row, floor in listing.floors.items():
        search.floor[row] = max(search.floor[row], floor)


def _answers_repeat(search: TableSearch, listing: _Listing) -> bool:
    queries = int(min(REPEATED, search.affordable(search.target.query_cost, SPARE)))
    evaded = np.flatnonzero(np.isfinite(search.cost))[: min(CLOSEST, queries // 4)].tolist()
    misses = listing.misses[: max(1, queries // 2 - len(evaded))]
    if not len(lanes := np.array([*evaded, *(miss[2] for miss in misses)], np.int64)):
        return True
    rows, wrong = (
        np.array([*search.example[evaded], *(miss[3] for miss in misses)]),
        np.arange(len(lanes)) < len(evaded),
    )
    alone = np.unique(np.linspace(0, len(lanes) - 1, min(ALONE, queries // 2)).astype(int))
    repeats = min(REPEATS, max(1, (queries - len(alone)) // len(lanes)))
    for batches in [[np.arange(len(lanes))]] * repeats + [[*alone[:, None]]]:
        search.reserve(sum(map(len, batches)))
        for at in batches:
            if len(changed := lanes[at][search.ask(rows[at], lanes[at]).wrong.numpy() != wrong[at]]):
                search.ledger.note("unsteady", torch.from_numpy(changed))
                return False
    return True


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
