"""Linear terms with known ranges, and the program that constrains them. HiGHS solves it, through SciPy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy  # its parts load on first use, which an audit of a network never makes

from unmask.data.npz import Array

WIDEST_INTEGER = 1e5  # past this range a whole number is left to rounding, as the solver's tolerances would blur it
NEGLIGIBLE = 1e-8  # beside the largest weight of a constraint
BETTER = 1e-4  # of an objective that is at most 1: by this much a second solve tries to beat the first


@dataclass(frozen=True)
class Term:
    constant: float
    low: float
    high: float
    whole: bool
    weights: dict[int, float] = field(default_factory=dict)  # by variable

    @classmethod
    def of(cls, value: float) -> "Term":
        return cls(value := float(value), value, value, value.is_integer())

    @property
    def fixed(self) -> bool:
        return not self.weights

    def times(self, factor: float) -> "Term":
        if not factor:
            return Term.of(0)
        low, high = sorted((self.low * factor, self.high * factor))
        weights = {variable: weight * factor for variable, weight in self.weights.items()}
        return Term(self.constant * factor, low, high, self.whole and float(factor).is_integer(), weights)

    def __add__(self, other: "Term | float") -> "Term":
        return total([self, other if isinstance(other, Term) else Term.of(other)])

    def __sub__(self, other: "Term | float") -> "Term":
        return self + (other.times(-1) if isinstance(other, Term) else -other)

    def at(self, solution: Array) -> float:
        return self.constant + sum(weight * float(solution[variable]) for variable, weight in self.weights.items())


def total(terms: Iterable[Term]) -> Term:
    constant, low, high, whole, weights = 0.0, 0.0, 0.0, True, dict[int, float]()
    for term in terms:
        constant, low, high, whole = constant + term.constant, low + term.low, high + term.high, whole and term.whole
        for variable, weight in term.weights.items():
            weights[variable] = weights.get(variable, 0) + weight
    return Term(constant, low, high, whole, weights)


class Solved(NamedTuple):
    bound: float  # on the objective; infinite if there is no solution
    solution: Array | None


class Program:
    def __init__(self) -> None:
        self.bounds: list[tuple[float, float]] = []
        self.integer: list[bool] = []
        self.impossible = False
        self._entries: list[tuple[Any, Any, Any]] = []
        self._ranges: list[tuple[float, float]] = []

    def variable(self, low: float, high: float, *, whole: bool = False) -> Term:
        """Adds a variable, which is scaled to [0, 1] where it can be, since columns come in any size."""
        if low == high:
            return Term.of(low)
        index, width = len(self.bounds), high - low
        integer = whole and width <= WIDEST_INTEGER
        self.integer.append(integer)
        if math.isinf(width):
            self.bounds.append((low, high))
            return Term(0, low, high, whole, {index: 1})
        self.bounds.append((0, width if integer else 1))
        return Term(low, low, high, whole, {index: 1 if integer else width})

    def switch(self) -> Term:
        return self.variable(0, 1, whole=True)

    def block(self, count: int, *, whole: bool) -> Array:
        """Adds `count` variables on [0, 1], and returns their indices."""
        self.bounds += [(0, 1)] * count
        self.integer += [whole] * count
        return np.arange(len(self.bounds) - count, len(self.bounds))

    def at_most(self, term: Term, bound: float = 0) -> None:
        """Adds the constraint term <= bound. It is left out if anything in it is infinite, which only allows more."""
        room, largest = bound - term.constant, max(map(abs, term.weights.values()), default=0)
        if not math.isfinite(room) or not all(map(math.isfinite, term.weights.values())):
            return
        if not largest:
            self.impossible |= room < 0
            return
        kept, room = {}, room / largest
        for variable, weight in term.weights.items():
            most = abs(weight / largest) * max(map(abs, self.bounds[variable])) if weight else 0
            if abs(weight / largest) >= NEGLIGIBLE:
                kept[variable] = weight / largest
            elif math.isinf(room := room + most):
                return
        self.rows(np.zeros(len(kept), int), np.array(list(kept)), np.array(list(kept.values())), [(-math.inf, room)])

    def rows(self, lines: Array, variables: Array, weights: Array, ranges: list[tuple[float, float]]) -> None:
        self._entries.append((lines + len(self._ranges), variables, weights))
        self._ranges += ranges

    def minimise(self, objective: Term, most_nodes: int) -> Solved:
        if self.impossible:
            return Solved(math.inf, None)
        lines, variables, weights = map(np.concatenate, zip(*self._entries, strict=True))
        places, shape = (lines.astype(np.int32), variables.astype(np.int32)), (len(self._ranges), len(self.bounds))
        costs = np.zeros(len(self.bounds))
        costs[list(objective.weights)] = list(objective.weights.values())
        stated = scipy.optimize.LinearConstraint(
            scipy.sparse.csc_array((weights, places), shape), *np.array(self._ranges).T
        )

        def solve(constraints: list[Any], *, presolve: bool) -> Any:
            return scipy.optimize.milp(
                costs,
                integrality=np.array(self.integer, int),
                bounds=scipy.optimize.Bounds(*np.array(self.bounds).T),
                constraints=constraints,
                options={"node_limit": most_nodes, "mip_rel_gap": 1e-6, "presolve": presolve},
            )

        result = solve([stated], presolve=True)
        # HiGHS cuts off the best solution of about one program in a thousand, and of others without its presolve.
        if result.status == 0 or _infeasible(result):
            better = (
                [scipy.optimize.LinearConstraint(costs[None], ub=result.fun - BETTER)] if result.status == 0 else []
            )
            second = solve([stated, *better], presolve=False)
            result = result if second.x is None else second
        if _infeasible(result):
            return Solved(math.inf, None)
        bound = result.fun if result.status == 0 and not any(self.integer) else result.mip_dual_bound
        known = bound is not None and math.isfinite(bound)
        return Solved(bound + objective.constant if known else -math.inf, result.x)


def _infeasible(result: Any) -> bool:
    """SciPy gives a model that HiGHS refuses the same status as an infeasible one."""
    return bool(result.status == 2 and "infeasible" in result.message.lower())
