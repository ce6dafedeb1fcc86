"""The attack's success at each way of being wrong that a criterion reports apart, such as each of several labels."""

from contextlib import suppress
from typing import Any

from unmask.attacks.runner import Runner
from unmask.checks.statistics import share, wilson
from unmask.core.case import Case
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.criteria.values import Bound, Part, ValueCriterion
from unmask.errors import OutOfQueries
from unmask.record import Rate
from unmask.schedule.adversary import Adversary
from unmask.schedule.ways import judged_by
from unmask.targets.base import View


def count_parts(adversary: Adversary, runner: Runner, judged: Ledger, shard: slice, result: ShardResult) -> None:
    """`runner` is that of the model which is searched, and `judged` the ledger that the figures come from."""
    with suppress(OutOfQueries):  # the parts that were not reached then have fewer rows
        for name, (applies, narrower) in _parts(judged.case).items():
            ledger, own = judged, applies[shard].to(judged.open.device)
            if narrower is not None:
                ledger = Ledger.opened(_under(judged.case, narrower), shard)
                fallen = judged.broken().nonzero()[:, 0]
                ledger.submit(fallen, judged.example[fallen], "another label")
                # A row on which no label could be turned has been searched for this one too.
                rows = ledger.standing(ledger.case.threat.eps, (judged.broken() | judged.clean_wrong).nonzero()[:, 0])
                local = _under(runner.ledger.case, narrower)
                oracle = View(runner.oracle, criterion=local.target.criterion)
                adversary.search_for(ledger, rows, local, runner.beside(name, oracle))
            result.count(f"right in {name}", (ledger.open & own).sum())
            result.count(f"broken in {name}", (ledger.broken() & own).sum())


def of_audit(case: Case[Any], total: ShardResult) -> list[Rate]:
    rates = []
    for name in _parts(case):
        broken, rows = (total.counts.get(f"{kind} in {name}", 0) for kind in ("broken", "right"))
        rates.append(Rate(name=name, rows=rows, broken=broken, rate=share(broken, rows), interval=wilson(broken, rows)))
    return rates


def _parts(case: Case[Any]) -> dict[str, Part]:
    return bound.parts(case.target.reader.classes) if isinstance(bound := case.target.criterion, Bound) else {}


def _under(case: Case, narrower: ValueCriterion) -> Case:
    bound = case.target.criterion
    assert isinstance(bound, Bound)
    return judged_by(case, bound.under(narrower))
