"""The default schedule for a table. A search passes over every row that it could not improve."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.attacks.tables.ascent import ascend
from unmask.attacks.tables.evolution import evolve
from unmask.attacks.tables.search import TableSearch
from unmask.attacks.tables.trimming import trim
from unmask.checks.checklist import Checklist
from unmask.core.effort import Preset
from unmask.core.results import ShardResult
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.errors import ServiceError, first_line
from unmask.options import Options
from unmask.provers.enumeration import exhaust
from unmask.schedule.base import Schedule
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.relaxations import FEATURE_SPACE

CHECKED_OTHERS = 200


class TableSchedule(Schedule):
    """Enumeration where the changes are few, and else ascent and evolution. Evasions are then made cheaper."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.search, self.effort = TableSearch(self.runner, self.ceiling), self.preset.table
        self.open = (self.ledger.open.nonzero()[:, 0] if self.among is None else self.among).numpy()

    def at_budget(self) -> None:
        search, rows, eps, queries, late = self.search, self.open, self.eps, self.effort.queries, 0
        self.runner.log.note_starved(search.stops_early and search.affordable(len(rows), 1) < queries)
        for budget, share in ((2 * eps, 0.2), (eps, 0.5)):
            exhaust(search, rows, budget, queries, share)
        self._ascend(rows, eps, queries // 6, 0.15)
        evolve(search, rows, eps, queries // 2, 0.35)
        # An evasion at any price is a start from which to walk back into the budget.
        evolve(search, self._without_example(search.unsettled(rows, eps)), math.inf, queries // 8, 0.1)
        beyond = search.unsettled(rows[~search.broken[rows] & np.isfinite(search.cost[rows])], eps)
        trim(search, beyond, 2, 0.1)
        evolve(search, beyond, math.inf, queries // 4, 0.15)
        for _ in range(self.effort.repeats):
            evolve(search, standing := rows[~search.broken[rows]], eps, queries // 2, 0.4)
            if not (late := int(search.broken[standing].sum())):
                break
        self.counts.add(late=late)

    def curve(self) -> None:
        """Search at twice the budget and at any budget, and then for cheaper evasions of the rows within twice."""
        search, rows, eps, queries = self.search, self.open, self.eps, self.effort.queries
        self._ascend(dear := rows[search.cost[rows] > limit(2 * eps)], 2 * eps, queries // 12, 0.05)
        evolve(search, dear, 2 * eps, queries // 4, 0.1)
        self._ascend(self._without_example(rows), math.inf, queries // 20, 0.05)
        evolve(search, self._without_example(rows), math.inf, queries // 8, 0.05)
        trim(search, rows, 2, 0.1)
        self._ascend(near := rows[search.cost[rows] <= limit(2 * eps)], 2 * eps, queries // 4, 0.1)
        for _ in range(1 + self.effort.repeats):
            before = search.cost[near]
            evolve(search, near, 2 * eps, queries // 2, 0.15)
            trim(search, near, self.effort.rounds, 0.15)
            near = near[search.cost[near] < 0.99 * before]

    def shrink(self, rows: Tensor) -> None:
        trim(self.search, rows.numpy(), 2, 0.5)

    def searched(self) -> Tensor:
        """Without a cap every row counts as searched, even if never queried, since it may have no legal change."""
        return (self.ledger.forward > 0) | (self.ceiling == math.inf)

    def briefly(self) -> None:
        exhaust(self.search, self.open, self.eps, self.effort.queries // 2, 0.5)
        self._ascend(self.open, self.eps, self.effort.queries // 4, 0.4)
        evolve(self.search, self.open, self.eps, self.effort.queries // 3, 1)

    def _ascend(self, rows: Array, budget: float, queries: int, share: float) -> None:
        ascend(self.search, rows, budget, queries, share, gradients=self.runner.oracle.access == "gradients")

    def _without_example(self, rows: Array) -> Array:
        return np.asarray(rows[np.isinf(self.search.cost[rows])])


def check_other_classes(case: TableCase, checklist: Checklist) -> None:
    """Warn of a detector that flags everything. It cannot be evaded, which the attacked rows alone would not show."""
    others = case.data.others
    if (count := int(min(len(others), CHECKED_OTHERS, (case.setup.max_queries or 1e9) // 50))) >= 10:
        rows = torch.from_numpy(case.table.values[others[np.linspace(0, len(others) - 1, count).astype(int)]])
        if (flagged := int(np.isin(case.target.answer(rows).numpy(), case.labels).sum())) > count / 2:
            checklist.report(
                "near-chance", f"The model gives an attacked class to {flagged} of {count} rows of other classes."
            )


def follow_surrogate(runner: Runner, rows: Tensor, eps: float) -> None:
    ascend(TableSearch(runner), rows.numpy(), eps, 400, 0.3, gradients=True)


def search_relaxations(runner: Runner, preset: Preset, options: Options, result: ShardResult | None) -> None:
    """Search briefly with each kind of constraint lifted, to show what the constraints are worth."""
    if result is None or not options.relax:
        return
    own, ledger, found = TableSearch(runner), runner.ledger, dict[str, Tensor]()
    case, numbers = own.case, own.case.numbers[own.case.shards()[runner.key[0]]]
    wanted = {name: looser for name, looser in case.relaxations.items() if looser is not None}
    for done, (name, constraints) in enumerate(wanted.items()):
        other = ledger.blank(case=replace(case, threat=replace(case.threat, constraints=constraints)))
        rows = (ledger.open & ~(ledger.broken() & (name != FEATURE_SPACE))).nonzero()[:, 0]
        ceiling = case.target.meter.forward + own.affordable(1, 0.9 / (len(wanted) - done))
        try:
            TableSchedule(runner.beside(name, ledger=other), preset, ceiling=ceiling, among=rows).briefly()
        except Exception as error:  # these rows are impossible, and the model may say so
            if type(error) is ServiceError or isinstance(error, OSError):
                raise
            result.refused[name] = first_line(error)
            continue
        if len(rows) and not (other.forward.any() or other.safe().any()):
            result.refused[name] = "no queries were left for it"
            continue
        found[name] = other.broken()
        if name != FEATURE_SPACE and len(fell := rows[found[name][rows]].numpy()):  # some may need no relaxation
            with own.running("from a relaxation", "labels", fell, own.eps, 0.5):
                changes = own.moves.towards(fell, other.example[fell].numpy())
                own.attempt(fell, changes[:, None], np.full(len(fell), np.inf))
    for name, broken in found.items():
        result.relaxed[name] = numbers[(broken | (ledger.broken() & (name != FEATURE_SPACE))).numpy()].tolist()
