"""The default searches without gradients, and those along a surrogate's. All of them are fitted to any cap."""

import math
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from torch import Tensor

from unmask.attacks.arms.base import Route
from unmask.attacks.arms.goal import Goal, Wanted
from unmask.checks.codes import finding
from unmask.checks.comparisons import far_more, outdone
from unmask.checks.effort import least_queries
from unmask.core.needs import DEFAULT_SEARCHES, EACH_ROW
from unmask.core.shard import Shard
from unmask.core.stage import Need, Through
from unmask.criteria.values import Bound
from unmask.engine.allocate import Allocator
from unmask.engine.audit import Audit
from unmask.engine.doubting import note_convergence
from unmask.engine.routes import WITHOUT_GRADIENTS, query_routes, surrogate_route
from unmask.engine.step import Scope, Step
from unmask.engine.steps.by_gradients import curve_goals, size_goal
from unmask.engine.steps.endings import bisect_lines
from unmask.errors import OutOfQueries
from unmask.gradients.experiment import DRAWS
from unmask.gradients.views import Averaged, InCompany
from unmask.threats.searches import ASCENT, IN_A_BALL

# Shares of the queries that are left.
AT_BUDGET, ON_CURVE, ON_SIZES = 0.96, 0.25, 0.6
BEFORE_OTHERS = BISECTING = 0.5
FLOOR_SHARE = 0.65  # of what a goal may spend
GLANCE, CURVE_FLOOR = 0.25, 0.1  # of the queries that a row can count on
BACKUP_SHARE = 0.1  # of the effort's queries


class Trust(Enum):
    """In the gradient, once it has been followed."""

    FULL = auto()
    FITTED = auto()  # it may mislead away from where it was fitted
    NONE = auto()


def trust_in_gradient(audit: Audit, shard: Shard) -> Trust:
    diagnosis, counts = audit.diagnosis, shard.result.searches
    if diagnosis is None or diagnosis.after is None or not diagnosis.after.trusted or shard.log.weakened:
        return Trust.NONE
    # After a repair, rows that only Square broke show that the gradient still misleads.
    left_by_gradient = counts.attacked - counts.by_plain - counts.by_smoothing
    square_pays = diagnosis.masked and counts.by_queries >= max(4, 0.15 * left_by_gradient)
    if square_pays or outdone(*counts.shares()):
        return Trust.NONE
    return Trust.FITTED if diagnosis.fitted else Trust.FULL


def as_judged(audit: Audit, shard: Shard) -> Shard:
    """The shard with each row in the fixed company in which the judge asks, where the model needs one."""
    if audit.in_ordinary_batches is audit.case:
        return shard
    return shard.beside(oracle=InCompany(shard.oracle, audit.case.target.batching))


def affordable_queries(shard: Shard, rows: int, wanted: int, share: float) -> int:
    """The queries for each of so many rows: those `wanted`, or as many as a share of what is left allows."""
    if shard.queries_left == math.inf or not rows:
        return wanted
    affordable = int(share * shard.queries_left / shard.oracle.rows_sent(rows) / shard.oracle.draws)
    shard.log.note_starved(affordable < wanted / 4)
    return max(0, min(wanted, affordable))


class SurrogateSearches(Step):
    name = "searches along a surrogate"
    kind = ASCENT
    option = "surrogate"
    needs = (EACH_ROW,)
    scope = Scope.EVERY_SEARCH

    def search(self) -> None:
        if self.audit.surrogate is None or not self.eps:
            return
        goal = Goal(self.shard, Wanted.BUDGET, self.eps, self.rows)
        allocator = Allocator([goal], [surrogate_route(self.shard, self.audit.surrogate)], self.arms, AT_BUDGET)
        allocator.run()
        for outcome in allocator.outcomes:
            self.shard.notes.fell_to_surrogate[outcome.fallen] = True


class QuerySearches(Step):
    """They run in full where no gradient can be trusted, and briefly to back up a fitted one."""

    name = "searches without gradients"
    kind = ASCENT
    needs = (DEFAULT_SEARCHES, Need("answers", lambda facts: Through.LABELS in facts.views))
    scope = Scope.EVERY_SEARCH

    def __post_init__(self) -> None:
        self.trust = Trust.NONE
        self.left_by_gradient = self.rows[:0]

    def search(self) -> None:
        self.trust = trust_in_gradient(self.audit, self.shard)
        self.left_by_gradient = self.ledger.standing(self.eps, self.rows)
        if self.trust is Trust.FULL or not self.eps:
            return
        goal = Goal(self._asking(), Wanted.BUDGET, self.eps, self.rows)
        allocator = self._allocator([goal], self._share())
        allocator.goals[0].begin_at_transfers()
        allocator.run()
        with suppress(OutOfQueries), self.shard.sparingly():
            allocator.goals[0].hand_over("searches by labels")
        if self.trust is Trust.NONE:
            note_convergence(allocator)

    def follow_up(self) -> None:
        left = len(self.left_by_gradient)
        fell = left - len(self.ledger.standing(self.eps, self.left_by_gradient))
        if self.trust is Trust.FITTED and far_more(fell, len(self.rows)) and fell >= left / 4:
            message = (
                f"Searches without gradients broke {fell} of the {left} rows that the fitted gradient left standing."
            )
            self.shard.result.checklist.extend([finding("gradients-outdone", message)])

    def curve(self) -> None:
        if self.trust is not Trust.NONE:
            return
        shard = self._asking()
        if shard.queries_left < math.inf and self.audit.facts.suits(IN_A_BALL):  # the most that few queries can buy
            found = self.rows[self.ledger.loose()[self.rows]]
            bisect_lines(shard, found, self.ledger.example[found] - self.ledger.x[found], BISECTING)
        self._allocator([size_goal(shard, self.rows)], ON_SIZES).open()
        for goals in curve_goals(shard, self.rows):
            self._allocator(goals, ON_CURVE).run()
        self._allocator([size_goal(shard, self.rows)], ON_SIZES).run()

    def shrink(self, rows: Tensor) -> None:
        self._allocator([size_goal(self._asking(), rows)], 0.8).open()

    def _share(self) -> float:
        """Of the queries that are left. Searches for a target class, or for each label, need their part later."""
        case, bound = self.ledger.case, self.ledger.case.target.criterion
        if case is not self.audit.case or self.ledger.goals is not None:
            return AT_BUDGET
        has_ways = isinstance(bound, Bound) and bound.count_ways() > 1
        return BEFORE_OTHERS if case.goals is not None or has_ways else AT_BUDGET

    def _asking(self) -> Shard:
        if self.trust is not Trust.FITTED:
            return as_judged(self.audit, self.shard)
        target, effort = self.shard.case.target, self.shard.effort
        brief = replace(effort, queries=int(BACKUP_SHARE * effort.queries))
        return self.shard.beside(oracle=Averaged(target, DRAWS) if target.random else target, effort=brief)

    def _allocator(self, goals: list[Goal], share: float) -> Allocator:
        shard, rows = goals[0].shard, sum(len(goal.open_rows()) for goal in goals)
        queries = affordable_queries(shard, rows, shard.effort.queries, FLOOR_SHARE * share)
        dearness = 1 if self.trust is Trust.FITTED else WITHOUT_GRADIENTS
        routes: list[Route] = query_routes(self.audit, shard, rows, queries, dearness) if rows else []
        least = _least(shard, queries) if goals[0].wanted is Wanted.BUDGET else int(CURVE_FLOOR * queries)
        return Allocator([replace(goal, queries=queries, least=least) for goal in goals], routes, self.arms, share)


def _least(shard: Shard, queries: int) -> int:
    """The floor of a row that can count on these queries: what a verdict needs, or if that is too much, a glance."""
    if queries == shard.effort.queries or shard.notes.searched_before:  # further rounds are to reach a verdict
        return queries
    needed = least_queries(shard.case.target.access, shard.case.threat.least_queries)
    return max(queries // 2, int(1.05 * needed)) if queries / FLOOR_SHARE >= 1.1 * needed else int(GLANCE * queries)
