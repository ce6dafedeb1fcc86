"""The default searches of a table. Each passes over every row that it could not improve."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.tables.ascent import ascend
from unmask.attacks.tables.evolution import evolve
from unmask.attacks.tables.search import TableSearch
from unmask.attacks.tables.trimming import trim
from unmask.checks.checklist import Checklist
from unmask.core.counts import Relaxed
from unmask.core.doubt import shortfalls
from unmask.core.ledger import Ledger
from unmask.core.stage import Need, Stage
from unmask.core.table_case import TableCase
from unmask.data.npz import Array
from unmask.engine.step import Scope, Step
from unmask.errors import ServiceError, first_line
from unmask.gradients.views import Transferred
from unmask.provers.enumeration import exhaust
from unmask.threats.tables.constraints import limit
from unmask.threats.tables.relaxations import FEATURE_SPACE
from unmask.threats.tables.threat import TABLE

CHECKED_OTHERS = 200
SURROGATE_QUERIES = 400
REACH, LABELS_REACH = 0.5, 1.0  # the share by which a stronger search may do better


class TableSearches(Step):
    """Enumeration where the changes are few, and else ascent and evolution. Evasions are then made cheaper."""

    name = "searches of a table"
    kind = TABLE
    scope = Scope.EVERY_SEARCH

    def __post_init__(self) -> None:
        self.table = TableSearch(self.shard)
        self.effort = self.shard.effort.table
        self.open = self.rows.numpy()
        self.has_converged = False  # a repeat of the last search evaded no more rows, and no cap held it back

    def search(self) -> None:
        self.shard.notes.nothing_to_query = self.table.ceiling == math.inf
        search, rows, eps, queries, late = self.table, self.open, self.eps, self.effort.queries, 0
        self.shard.log.note_starved(search.stops_early and search.affordable(len(rows), 1) < queries)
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
        self.shard.result.searches.late += late
        self.ledger.doubt.say(self.name, "queries", self.rows)
        self.has_converged = late == 0 and self.table.affordable(len(rows), 1) >= queries

    def curve(self) -> None:
        """Search at twice the budget and at any budget, and then for cheaper evasions of the rows within twice."""
        search, rows, eps, queries = self.table, self.open, self.eps, self.effort.queries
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

    def settle(self) -> None:
        """The cheapest evasion at any cost speaks for a row, and so does its margin. With neither, it is in doubt."""
        rows, doubt = self.ledger.standing(self.eps, self.rows), self.ledger.doubt
        if not len(rows) or not self.has_converged:
            return
        beyond = self.ledger.size[rows] / self.eps - 1
        if self.table.target.reader.labels_only:
            doubt.say(self.name, "queries", rows, beyond.nan_to_num(0, 0), LABELS_REACH)
            return
        with self.shard.if_affordable():
            by_margin = shortfalls(self.shard.clean_margins[rows], torch.from_numpy(self.table.lowest_margin)[rows])
            doubt.say(self.name, "queries", rows, by_margin.minimum(beyond), REACH)

    def shrink(self, rows: Tensor) -> None:
        trim(self.table, rows.numpy(), 2, 0.5)

    def briefly(self) -> None:
        exhaust(self.table, self.open, self.eps, self.effort.queries // 2, 0.5)
        self._ascend(self.open, self.eps, self.effort.queries // 4, 0.4)
        evolve(self.table, self.open, self.eps, self.effort.queries // 3, 1)

    def _ascend(self, rows: Array, budget: float, queries: int, share: float) -> None:
        ascend(self.table, rows, budget, queries, share, gradients=self.shard.oracle.access == "gradients")

    def _without_example(self, rows: Array) -> Array:
        return np.asarray(rows[np.isinf(self.table.cost[rows])])


class OtherClasses(Stage):
    name = "answers to rows of other classes"
    kind = TABLE


def check_other_classes(case: TableCase, checklist: Checklist) -> None:
    """Warn of a detector that flags everything. It cannot be evaded, which the attacked rows alone would not show."""
    others = case.data.others
    if (count := int(min(len(others), CHECKED_OTHERS, (case.setup.max_queries or 1e9) // 50))) >= 10:
        rows = torch.from_numpy(case.table.values[others[np.linspace(0, len(others) - 1, count).astype(int)]])
        if (flagged := int(np.isin(case.target.answer(rows).numpy(), case.labels).sum())) > count / 2:
            checklist.report(
                "near-chance", f"The model gives an attacked class to {flagged} of {count} rows of other classes."
            )


class TableTransfer(Step):
    name = "ascent on a table along a surrogate"
    kind = TABLE
    option = "surrogate"

    def begin(self) -> None:
        assert self.audit.surrogate is not None
        if self.eps:
            shard = self.shard.beside("transfer", Transferred(self.shard.oracle, self.audit.surrogate))
            ascend(TableSearch(shard), self.rows.numpy(), self.eps, SURROGATE_QUERIES, 0.3, gradients=True)


class Relaxations(Step):
    """Searches briefly with each kind of constraint lifted, to show what the constraints are worth."""

    name = "searches with a constraint lifted"
    kind = TABLE
    needs = (Need("relax", lambda facts: "relax" not in facts.asked, lambda _: "that was switched off"),)

    def close(self) -> None:
        ledger, result = self.judged.ledger, self.judged.result
        table = TableSearch(self.judged)
        wanted = {name: looser for name, looser in table.case.relaxations.items() if looser is not None}
        evaded = dict[str, Tensor]()
        for done, (name, constraints) in enumerate(wanted.items()):
            looser = replace(table.case, threat=replace(table.case.threat, constraints=constraints))
            lifted = ledger.blank(case=looser)
            # A row that is broken stays so with a constraint lifted, but feature space is another threat.
            rows = ledger.open.nonzero()[:, 0] if name == FEATURE_SPACE else ledger.standing(self.eps)
            ceiling = table.target.meter.forward + table.affordable(1, 0.9 / (len(wanted) - done))
            refusal = self._search(name, lifted, rows, ceiling)
            if refusal is not None:
                result.refused[name] = refusal
                continue
            evaded[name] = lifted.broken()
            if name != FEATURE_SPACE:
                _try_without_relaxation(table, lifted, rows[evaded[name][rows]].numpy())
        for name, broken in evaded.items():
            fallen = broken if name == FEATURE_SPACE else broken | ledger.broken()
            result.relaxed[name] = Relaxed(shards=1, evaded=int(fallen.sum()))

    def _search(self, name: str, lifted: Ledger, rows: Tensor, ceiling: float) -> str | None:
        """Returns why the search could not be made, if so."""
        shard = self.judged.aside(lifted, name, ceiling=ceiling)
        try:
            TableSearches(self.audit, shard, shard, rows).briefly()
        except Exception as error:  # these rows are impossible, and the model may say so
            if type(error) is ServiceError or isinstance(error, OSError):
                raise
            return first_line(error)
        if len(rows) and not (lifted.forward.any() or lifted.safe().any()):
            return "no queries were left for it"
        return None


def _try_without_relaxation(table: TableSearch, lifted: Ledger, rows: Array) -> None:
    if len(rows):
        with table.running("from a relaxation", "labels", rows, table.eps, 0.5):
            changes = table.moves.towards(rows, lifted.example[rows].numpy())
            table.attempt(rows, changes[:, None], np.full(len(rows), np.inf))
