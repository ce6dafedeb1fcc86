"""Which search gets which rows, and for how long. A search passes over every row that it could not improve."""

import math

import numpy as np

from unmask.data.npz import Array
from unmask.tabular.ascent import ascend
from unmask.tabular.constraints import limit
from unmask.tabular.enumeration import exhaust
from unmask.tabular.evolution import evolve
from unmask.tabular.hunt import Hunt
from unmask.tabular.plans import Plan
from unmask.tabular.trimming import trim


def at_budget(hunt: Hunt, rows: Array, plan: Plan) -> int:
    """Returns the rows that the last search still evaded."""
    eps, queries = hunt.eps, plan.queries
    for budget, share in ((2 * eps, 0.2), (eps, 0.5)):
        exhaust(hunt, rows, budget, queries, share)
    _ascend(hunt, rows, eps, queries // 6, 0.15)
    evolve(hunt, rows, eps, queries // 2, 0.35)
    # An evasion at any price is a start from which to walk back into the budget.
    evolve(hunt, _without_example(hunt, hunt.unsettled(rows, eps)), math.inf, queries // 8, 0.1)
    beyond = hunt.unsettled(rows[~hunt.broken[rows] & np.isfinite(hunt.cost[rows])], eps)
    trim(hunt, beyond, 2, 0.1)
    evolve(hunt, beyond, math.inf, queries // 4, 0.15)
    late = 0
    for _ in range(plan.repeats):
        standing = rows[~hunt.broken[rows]]
        evolve(hunt, standing, eps, queries // 2, 0.4)
        if not (late := int(hunt.broken[standing].sum())):
            break
    return late


def towards_cheapest(hunt: Hunt, rows: Array, plan: Plan) -> None:
    """For the curve: twice the budget, any budget, and then cheaper evasions of the rows within twice."""
    eps, queries = hunt.eps, plan.queries
    dear = rows[hunt.cost[rows] > limit(2 * eps)]
    _ascend(hunt, dear, 2 * eps, queries // 12, 0.05)
    evolve(hunt, dear, 2 * eps, queries // 4, 0.1)
    _ascend(hunt, _without_example(hunt, rows), math.inf, queries // 20, 0.05)
    evolve(hunt, _without_example(hunt, rows), math.inf, queries // 8, 0.05)
    trim(hunt, rows, 2, 0.1)
    near = rows[hunt.cost[rows] <= limit(2 * eps)]
    _ascend(hunt, near, 2 * eps, queries // 4, 0.1)
    for _ in range(1 + plan.repeats):
        before = hunt.cost[near]
        evolve(hunt, near, 2 * eps, queries // 2, 0.15)
        trim(hunt, near, plan.rounds, 0.15)
        near = near[hunt.cost[near] < 0.99 * before]


def by_enumeration(hunt: Hunt, rows: Array, plan: Plan) -> None:
    for budget in (hunt.eps, 2 * hunt.eps):
        exhaust(hunt, rows, budget, plan.listed if budget == hunt.eps else plan.listed // 4, 0.3)


def under_relaxation(hunt: Hunt, rows: Array, plan: Plan) -> None:
    exhaust(hunt, rows, hunt.eps, plan.queries // 2, 0.5)
    _ascend(hunt, rows, hunt.eps, plan.queries // 4, 0.4)
    evolve(hunt, rows, hunt.eps, plan.queries // 3, 1)


def _ascend(hunt: Hunt, rows: Array, budget: float, queries: int, share: float) -> None:
    ascend(hunt, rows, budget, queries, share, gradients=hunt.case.target.access == "gradients")


def _without_example(hunt: Hunt, rows: Array) -> Array:
    return np.asarray(rows[np.isinf(hunt.cost[rows])])
