"""Expressions as terms of a program. What is piecewise linear is exact; the rest is free within its range."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from unmask.provers.trees.program import Program, Term, total
from unmask.threats.tables.evaluation import OPERATIONS
from unmask.threats.tables.expressions import Node


@dataclass
class Encoder:
    program: Program
    column: Callable[[int], Term]
    relaxed: bool = False  # some operation was not linear
    relaxed_columns: set[int] = field(default_factory=set)  # the columns that such operations read

    def term(self, node: Node) -> Term:
        if not node.args:
            return self.column(node.value) if node.op == "column" else Term.of(node.value)
        if node.op == "where":  # the other branch may divide by zero
            condition = self._true(self.term(node.args[0]))
            if condition.fixed:
                return self.term(node.args[1 if condition.constant else 2])
            return self.either(condition, self.term(node.args[1]), self.term(node.args[2]))
        args = [self.term(arg) for arg in node.args]
        if all(arg.fixed for arg in args):
            with np.errstate(all="ignore"):
                return Term.of(OPERATIONS[node.op](*(np.float64(arg.constant) for arg in args)))
        if not all(math.isfinite(arg.constant) for arg in args):
            return self._free(-math.inf, math.inf)
        before, self.relaxed = self.relaxed, False
        result = self._operation(node.op, args)
        self.relaxed_columns |= node.columns if self.relaxed else set()
        self.relaxed |= before
        return result

    def either(self, switch: Term, on: Term, off: Term) -> Term:
        if not all(math.isfinite(branch.constant) for branch in (on, off)):
            return self._free(-math.inf, math.inf)
        low, high = min(on.low, off.low), max(on.high, off.high)
        if on.fixed and off.fixed:
            return replace(off + switch.times(on.constant - off.constant), low=low, high=high)
        result = self.program.variable(low, high, whole=on.whole and off.whole)
        self.zero_if(switch, result - on)
        self.zero_if(Term.of(1) - switch, result - off)
        return result

    def zero_if(self, switch: Term, term: Term) -> None:
        self._at_most_if(switch, term, 0)
        self._at_most_if(switch, term.times(-1), 0)

    def _operation(self, op: str, args: list[Term]) -> Term:
        first, last = args[0], args[-1]
        match op:
            case "+":
                return total(args)
            case "minus":
                return first.times(-1)
            case "*" if first.fixed or last.fixed:
                return last.times(first.constant) if first.fixed else first.times(last.constant)
            case "/" if last.fixed and last.constant:
                low, high = sorted(end / last.constant for end in (first.low, first.high))
                ratio, exact = first.times(1 / last.constant), abs(math.frexp(last.constant)[0]) == 0.5
                return replace(ratio, low=low, high=high, whole=ratio.whole and exact)  # 1 // 0.1 is 9
            case "//":
                return self._floor(self._operation("/", args), doubt=1e-12)
            case "floor" | "ceil":
                return self._floor(first) if op == "floor" else self._floor(first.times(-1)).times(-1)
            case "abs":
                return self._largest(first, first.times(-1))
            case "max" | "or":
                return reduce(self._largest, map(self._true, args) if op == "or" else args)
            case "min" | "least" | "and":
                negated = [arg.times(-1) for arg in (map(self._true, args) if op == "and" else args)]
                return reduce(self._largest, negated).times(-1)
            case "not":
                return Term.of(1) - self._true(first)
            case "<=" | ">" | ">=" | "<":
                holds = self._not_above(first - last if op in ("<=", ">") else last - first)
                return holds if "=" in op else Term.of(1) - holds
            case "==" | "!=":
                equal = self._operation("and", [self._not_above(first - last), self._not_above(last - first)])
                return equal if op == "==" else Term.of(1) - equal
            case "strict":  # among whole numbers, below 0 is at most -1
                return self.either(self._not_above(first + 1), first, first + 1e-6) if first.whole else first
            case "rounding":
                largest = max(abs(end) for arg in args for end in (arg.low, arg.high))
                return Term.of(float(OPERATIONS[op](largest, 0)))
        return self._free(*_range(op, args))

    def _free(self, low: float, high: float) -> Term:
        self.relaxed = True
        return self.program.variable(low, high)

    def _true(self, term: Term) -> Term:
        if term.fixed:
            return Term.of(term.constant != 0)
        return term if term.whole and (term.low, term.high) == (0, 1) else self._operation("!=", [term, Term.of(0)])

    def _at_most_if(self, switch: Term, term: Term, bound: float) -> None:
        if term.high > bound:
            self.program.at_most(term + switch.times(term.high - bound), term.high)

    def _not_above(self, gap: Term) -> Term:
        if gap.high <= 0 or gap.low > 0:
            return Term.of(gap.high <= 0)
        switch = self.program.switch()
        self._at_most_if(switch, gap, 0)
        self._at_most_if(Term.of(1) - switch, gap.times(-1), -float(gap.whole))
        return switch

    def _largest(self, one: Term, other: Term) -> Term:
        if any(math.isinf(term.low) and math.isinf(term.high) for term in (one, other)):  # it may be NaN
            return self._free(-math.inf, math.inf)
        if one.low >= other.high or other.low >= one.high:
            return one if one.low >= other.high else other
        low, high = max(one.low, other.low), max(one.high, other.high)
        result, switch = self.program.variable(low, high, whole=one.whole and other.whole), self.program.switch()
        for term, chosen in ((one, switch), (other, Term.of(1) - switch)):
            self.program.at_most(term - result)
            self._at_most_if(chosen, result - term, 0)
        return result

    def _floor(self, term: Term, doubt: float = 0) -> Term:
        if term.whole:
            return term
        low = term.low - doubt * abs(term.low) if doubt else term.low
        result = self.program.variable(*np.floor([low, term.high]).tolist(), whole=True)
        self.program.at_most(result - term, 1e-9)
        self.program.at_most(term - result, 1 + 1e-9)
        return result


def _range(op: str, args: list[Term]) -> tuple[float, float]:
    """Bounds an operation by its corners where it is monotone in each argument. Else it may be anything, or NaN."""
    first, last = args[0], args[-1]
    ends = [[arg.low, arg.high] for arg in args]
    if op == "%" and last.low > 0:
        return 0, last.high
    if op == "**" and last.fixed and last.whole and last.constant > 0:
        ends[0].append(min(max(0, first.low), first.high))
    elif op == "%" or (op == "/" and last.low <= 0 <= last.high) or (op == "**" and first.low <= 0):
        return -math.inf, math.inf
    with np.errstate(all="ignore"):
        corners = np.array([OPERATIONS[op](*map(np.float64, corner)) for corner in itertools.product(*ends)])
    if np.isnan(corners).any() or corners.min() == math.inf or corners.max() == -math.inf:
        return -math.inf, math.inf
    low, high, doubt = float(corners.min()), float(corners.max()), 0 if op in "*/" else 1e-14
    return (low - doubt * abs(low), high + doubt * abs(high)) if doubt else (low, high)
