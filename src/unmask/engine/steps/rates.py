"""The attack's success at each way of being wrong that a criterion reports apart, such as each of several labels."""

from contextlib import suppress
from typing import Any

from unmask.checks.statistics import share, wilson
from unmask.core.case import Case
from unmask.core.counts import PartCounts
from unmask.core.ledger import Ledger
from unmask.core.needs import VALUES
from unmask.core.results import ShardResult
from unmask.criteria.values import Bound, Part, ValueCriterion
from unmask.engine.step import Step, search_variant
from unmask.engine.steps.ways import judged_by, one_of_several
from unmask.errors import OutOfQueries
from unmask.record import Rate
from unmask.targets.base import View


class Rates(Step):
    name = "rate of each label"
    needs = (VALUES,)

    def close(self) -> None:
        judged, parts = self.judged, _parts(self.judged.case)
        with suppress(OutOfQueries):  # the parts that were not reached then have fewer rows
            for done, (name, (applies, narrower)) in enumerate(parts.items()):
                ledger = judged.ledger if narrower is None else self._searched(name, narrower, len(parts), done)
                applies = applies[judged.positions].to(ledger.open.device)
                right, broken = ledger.open & applies, ledger.broken() & applies
                judged.result.parts[name] = PartCounts(right=int(right.sum()), broken=int(broken.sum()))

    def _searched(self, name: str, narrower: ValueCriterion, parts: int, done: int) -> Ledger:
        whole = self.judged.ledger
        ledger = Ledger.opened(_under(whole.case, narrower), self.judged.positions)
        fallen = whole.broken().nonzero()[:, 0]
        ledger.submit(fallen, whole.example[fallen], "another label")
        # A row on which no label could be turned has been searched for this one too.
        rows = ledger.standing(self.eps, (whole.broken() | whole.clean_wrong).nonzero()[:, 0])
        case = _under(self.shard.case, narrower)
        share = one_of_several(self.shard, parts, done)
        shard = self.shard.beside(name, View(self.shard.oracle, criterion=case.target.criterion), **share)
        search_variant(self.audit, shard, case, rows, ledger)
        return ledger


def rates_of(case: Case[Any], total: ShardResult) -> list[Rate]:
    rates = []
    for name in _parts(case):
        counts = total.parts.get(name, PartCounts())
        broken, rows = counts.broken, counts.right
        rates.append(Rate(name=name, rows=rows, broken=broken, rate=share(broken, rows), interval=wilson(broken, rows)))
    return rates


def _parts(case: Case[Any]) -> dict[str, Part]:
    bound = case.target.criterion
    return bound.parts(case.target.reader.classes) if isinstance(bound, Bound) else {}


def _under(case: Case, narrower: ValueCriterion) -> Case:
    bound = case.target.criterion
    assert isinstance(bound, Bound)
    return judged_by(case, bound.under(narrower))
