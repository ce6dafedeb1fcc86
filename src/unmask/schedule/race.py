"""The race of proxies: each is attacked for the largest margin, the model judges, and the budget follows the gains.

The model's own gradient, as repaired, runs in the race too. In the first round the first entrant gets every row, and
the others a pilot of the closest that it leaves. Short ascents then rank each row's wrong classes. Later rounds head
for the best of those, with the entrant that came closest and any that broke a row.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unmask.attacks.hopskipjump import Bisect
from unmask.attacks.lead import LeadAscent
from unmask.attacks.smoothing import JITTER, SOFT
from unmask.checks.statistics import beats
from unmask.core.ledger import lowest_of_each
from unmask.gradients.diagnosis import Diagnosis
from unmask.gradients.proxy import Proxy
from unmask.gradients.views import Averaged
from unmask.record import Finding
from unmask.schedule.base import Schedule
from unmask.schedule.stock import STOCK
from unmask.targets.base import Target
from unmask.threats import Norm

RANKED, RANKING_STEPS = 9, 8  # the wrong classes that get a short ascent
POLISHED = 24  # the closest rows, which get further ascents from their best point
RANDOM_DRAWS = 2  # for each step. With momentum, more steps of few draws beat few steps of many
RANKING_DRAWS = 4
SIGNIFICANCE = 0.05  # five rows to none
OWN = "the model's own gradient"


@dataclass(eq=False)
class Entrant:
    view: Target
    name: str = OWN
    proxy: Proxy | None = None
    work: float = 1.0  # of a forward pass, as a share of the model's
    broke: list[int] = field(default_factory=list)  # rows, at the audit's budget


def entrants(diagnosis: Diagnosis, judging: int = 1) -> list[Entrant]:
    """The proxies and the model's own gradient, or none where the default searches have nothing to gain by a race.

    `judging` is how many passes of the diagnosed model one query of the judge takes.
    """
    found, own = (
        [
            Entrant(tried.view, tried.proxy.describe().rstrip(","), tried.proxy, tried.work)
            for tried in diagnosis.proxies
        ],
        diagnosis.own,
    )
    if (
        own is not None
        and (found or own.random or judging > 1)
        and not any(tried.is_own for tried in diagnosis.proxies)
    ):
        found.append(Entrant(own.base if isinstance(own, Averaged) else own))
    views = (Averaged(entrant.view, RANDOM_DRAWS) if entrant.view.random else entrant.view for entrant in found)
    return [
        replace(entrant, view=view, work=entrant.work / judging) for entrant, view in zip(found, views, strict=True)
    ]


@dataclass
class Race(Schedule):
    entrants: list[Entrant] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.running, self.steps = list(self.entrants), self.preset.lead[0]
        self.runners = {entrant: self.runner.beside(self.runner.purpose, entrant.view) for entrant in self.entrants}
        target = self.case.target
        self.whole = Averaged(target, RANKING_DRAWS) if target.random else target
        self.margin = torch.full_like(self.ledger.size, torch.inf)  # the lowest that the model has shown
        self.ranked: Tensor | None = None  # each row's wrong classes, the most promising first
        self.closest = self.ledger.example.clone()  # the point that showed it

    def at_budget(self) -> None:
        if not self.eps:
            return
        first, before, rounds = 0, 0, self.preset.lead[1]
        self._round(0, range(rounds[0]))
        self._rank_rivals()
        for number, count in enumerate(rounds[1:], 1):
            before = len(self._standing())
            self._round(number, range(first, first + count))
            first += count
        for _ in rounds[1:] if isinstance(self.threat, Norm) else ():
            self._polish()
        if self.preset.sparing and len(rows := self._standing()):  # no longer searches follow to say this
            self.counts.add(late=before - len(rows))

    def curve(self) -> None:
        leader, steps = self.running[0], self.steps // 2
        for eps, among in ((2 * self.eps, self.rows), (self.eps / 2, self.ledger.broken().nonzero()[:, 0])):
            for rank in (None, 0, 1)[: len(self.preset.lead[1])] if eps else ():
                if len(rows := self.ledger.standing(eps, among)):
                    rivals = self._rivals(leader, rows, [] if rank is None else [rank])
                    self._search(leader, steps).attempt(self.runners[leader], rows, eps, rivals, None)
        if len(rows := self.ledger.found_by(LeadAscent.name)) and isinstance(self.threat, Norm):
            start = self.ledger.example[rows] - self.ledger.x[rows]
            Bisect(steps=6).attempt(self.runner.beside(self.runner.purpose, self.whole), rows, 0, start=start)

    def best_proxy(self) -> Entrant | None:
        """The proxy that broke most rows, if any did."""
        winners = (entrant for entrant in self.entrants if entrant.proxy and entrant.broke)
        return max(winners, key=lambda entrant: len(entrant.broke), default=None)

    def findings(self) -> list[Finding]:
        """Says which proxy broke rows that the model's own gradient does not, when both get the same search."""
        own = next((entrant for entrant in self.entrants if entrant.proxy is None), None)
        if own is None or (best := self.best_proxy()) is None:
            return []
        assert best.proxy is not None
        by_proxies = self.rows.new_tensor([row for other in self.entrants if other.proxy for row in other.broke])
        won, lost = self._missed_by(own, by_proxies), int(self.ledger.broken().sum()) - len(by_proxies)
        evidence = f"broke {won} more row{'s' * (won != 1)} than the same search along {OWN}"
        if beats(won, min(lost, len(own.broke)), SIGNIFICANCE):
            return [best.proxy.blame("masked-gradient", evidence)]
        # The model's own gradient may serve a good loss, and still fail the one that papers use.
        missed = by_proxies[~self._stock(own, by_proxies)] if best.proxy.cause.needs_proxy else by_proxies[:0]
        if beats(len(missed), 0, SIGNIFICANCE):
            broken, among_missed = self._stock(best, by_proxies), torch.isin(by_proxies, missed)
            gained, lost = int((broken & among_missed).sum()), int((~broken & ~among_missed).sum())
            if beats(gained, lost, SIGNIFICANCE):
                return [best.proxy.blame("masked-gradient", f"lets stock PGD break {gained - lost} more rows")]
        return [best.proxy.blame("defence-structure", evidence)] if won else []

    def _standing(self) -> Tensor:
        rows = self.ledger.standing(self.eps, self.rows)
        return rows[self.margin[rows].argsort(stable=True)]

    def _round(self, number: int, ranks: range) -> None:
        reached, gained = {}, set()
        for entrant in self.running:
            if not len(rows := self._standing()):
                return
            before, is_pilot = len(entrant.broke), number == 0 and entrant is not self.running[0]
            rows = rows[: self.preset.main.pilot] if is_pilot else rows
            reached[entrant] = self._attack(
                entrant, rows, ranks, soften=SOFT, jitter=(0, JITTER / 3, JITTER)[min(number, 2)]
            )
            if number == 0 and not is_pilot and len(rows := self._standing()):
                reached[entrant] = torch.minimum(reached[entrant], self._attack(entrant, rows, None))
            # The first entrant gets the easy rows, which says nothing for it.
            if len(entrant.broke) > before and (number or is_pilot):
                gained.add(entrant)
        rows = self._standing()
        rows = rows[torch.stack([margins[rows].isfinite() for margins in reached.values()]).all(0)]
        ranked = sorted(self.running, key=lambda entrant: float(reached[entrant][rows].sum()))
        self.running = [ranked[0], *(entrant for entrant in ranked[1:] if entrant in gained)]

    def _polish(self) -> None:
        """Ascends again from the best points of the closest rows: for a random model, with more draws of it."""
        entrant, count, jitter = self.running[0], POLISHED, 0.5
        if drawing := [own for own in (*self.running, *reversed(self.entrants)) if isinstance(own.view, Averaged)]:
            entrant, count, jitter = drawing[0], POLISHED // 3, 0
            assert isinstance(entrant.view, Averaged)
            entrant = replace(entrant, view=Averaged(entrant.view.base, 3 * RANDOM_DRAWS))  # it shares `broke`
            self.runners[entrant] = self.runner.beside(self.runner.purpose, entrant.view)
        if len(rows := self._standing()[:count]):
            self._attack(entrant, rows, None, self.closest[rows] - self.ledger.x[rows], jitter=jitter, soften=SOFT / 2)

    def _rank_rivals(self) -> None:
        """Orders the standing rows' wrong classes by the lead that each reaches on the best entrant."""
        leader, rows = self.running[0], self._standing()
        if not len(rows) or (rivals := self._rivals(leader, rows, list(range(RANKED)))) is None:
            return
        lanes, runner, ledger = rows.repeat(len(rivals) // len(rows)), self.runners[leader], self.ledger
        search = replace(self._search(leader, RANKING_STEPS, soften=SOFT), every=RANKING_STEPS, momentum=0.5)
        scores = leader.view.scores(self._inputs(self._credited(leader, search, lanes, rivals), lanes))
        scores, right = leader.view.criterion.as_classes(scores, ledger.labels[lanes])
        leads = (scores.gather(1, rivals[:, None]) - scores.gather(1, right[:, None])).view(-1, len(rows))
        self.ranked = runner.rivals[:, : len(leads)].clone()
        self.ranked[rows] = self.ranked[rows].gather(1, leads.T.nan_to_num(-torch.inf).argsort(dim=1, descending=True))

    def _credited(
        self, entrant: Entrant, search: LeadAscent, lanes: Tensor, rivals: Tensor | None, start: Tensor | None = None
    ) -> Tensor:
        before = self.ledger.broken()
        codes = search.attempt(self.runners[entrant], lanes, self.eps, rivals, start)
        entrant.broke.extend((self.ledger.broken() & ~before).nonzero()[:, 0].tolist())
        return codes

    def _inputs(self, codes: Tensor, lanes: Tensor) -> Tensor:
        return self.threat.decode(codes, self.ledger.x[lanes], self.case.space)

    def _attack(
        self, entrant: Entrant, rows: Tensor, ranks: range | None, start: Tensor | None = None, **smoothing: float
    ) -> Tensor:
        """Runs one ascent for each row and rank. Returns the model's lowest margin for each row of the shard."""
        ledger, rivals = self.ledger, self._rivals(entrant, rows, list(ranks or ()))
        lanes = rows if rivals is None else rows.repeat(len(rivals) // len(rows))
        codes = self._credited(entrant, self._search(entrant, self.steps, **smoothing), lanes, rivals, start)
        reached, stands = torch.full_like(self.margin, torch.inf), ~ledger.broken()[lanes]
        if len(lanes := lanes[stands]):
            scores = self.whole.scores(self._inputs(codes[stands], lanes))
            scores = self.whole.attacker_scores(scores, ledger.labels[lanes])
            margins = self.whole.criterion.margin(scores, *ledger.aim(lanes)).nan_to_num(1e30, 1e30, -1e30).double()
            best = lowest_of_each(lanes, margins)
            reached[lanes[best]] = margins[best]
            best = best[margins[best] <= self.margin[lanes[best]]]
            self.margin[lanes[best]], self.closest[lanes[best]] = margins[best], codes[stands][best]
        return reached

    def _search(self, entrant: Entrant, steps: int, **smoothing: float) -> LeadAscent:
        """The search for an entrant. The judge gets about half as much work as the ascent."""
        if entrant.view.random:
            return LeadAscent(through=entrant.name, steps=steps, every=steps // 2, momentum=0.85, **smoothing)
        every = steps // 2 if self.case.target.random else max(2, min(steps // 2, round(0.7 / entrant.work)))
        return LeadAscent(through=entrant.name, steps=steps, every=every, momentum=0.7, **smoothing)

    def _rivals(self, entrant: Entrant, rows: Tensor, ranks: list[int]) -> Tensor | None:
        """The wrong classes of these ranks, for all rows in turn. None where the search is to choose."""
        if self.ledger.goals is not None or not ranks:
            return None
        rivals = self.runners[entrant].rivals if self.ranked is None else self.ranked
        return rivals[rows][:, [rank for rank in ranks if rank < rivals.shape[1]] or [0]].T.flatten()

    def _missed_by(self, own: Entrant, rows: Tensor) -> int:
        """How many of these rows stand when the model's own gradient alone is raced on them."""
        runner = self.runner.beside("comparison", ledger=self.ledger.only(rows))
        Race(runner, self.preset, entrants=[replace(own, broke=[])]).at_budget()
        return len(runner.ledger.standing(self.eps))

    def _stock(self, entrant: Entrant, rows: Tensor) -> Tensor:
        """Which rows stock PGD breaks when it follows an entrant."""
        runner = self.runner.beside("comparison", entrant.view, self.ledger.only(rows))
        STOCK.attempt(runner, rows, self.eps, stop_early=entrant.proxy is None and not entrant.view.random)
        return runner.ledger.broken()[rows]
