"""A search of its own for each way in which a model without classes can be wrong, such as too high and too low.

An accurate model is about as far from each way. A search for any of them settles on one in its first steps, often
not the one that it could reach, and its margin then says nothing about the others.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.criteria.values import Bound
from unmask.errors import OutOfQueries
from unmask.targets.base import View

PATIENCE = 2  # ways in a row that break nothing


def search_each_way(runner: Runner, search: Callable[[Runner], object], ranked: Callable[[], Tensor]) -> None:
    """Aims `search` at each standing row's nearest way, then at its second nearest, and on while that pays."""
    ledger, bound = runner.ledger, runner.ledger.case.target.criterion
    if not isinstance(bound, Bound) or bound.count_ways() == 1 or not ledger.case.threat.eps:
        return
    with suppress(OutOfQueries):  # the rows have had the search for any way
        runner.prove_cheaply()
        fruitless = 0
        for ways in ranked().T if len(ledger.undecided()) else ():
            if fruitless == PATIENCE or not len(rows := ledger.undecided()):
                return
            _search_under(runner, bound.aimed(ledger.labels, ways), rows, search)
            fruitless = fruitless + 1 if len(ledger.undecided()) == len(rows) else 0


def judged_by(case: Case[Any], bound: Bound) -> Case[Any]:
    return replace(case, target=replace(case.target, criterion=bound))


def _search_under(runner: Runner, bound: Bound, rows: Tensor, search: Callable[[Runner], object]) -> None:
    ledger = runner.ledger
    own = ledger.afresh(rows, judged_by(ledger.case, bound))
    try:
        search(runner.beside(runner.purpose, View(runner.oracle, criterion=bound), own))
    finally:
        ledger.absorb(own)
        ledger.note("by_gradients", own.by_gradients & ledger.broken())
        ledger.note("narrow", own.narrow)
