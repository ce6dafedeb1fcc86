"""Carry an attack on a model over to what stands in front of it: postprocessors, detectors, or the real service.

The lab's examples lie just past its boundary, where any difference undoes them. So the service is offered those, then
the same a little further out, then examples that use the whole budget, then ones made to calm the detector. Rows that
fall in the lab and still stand are attacked through the service's own answers.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks.climb import Climb
from unmask.attacks.evade import Evade, Rule, suspicion
from unmask.attacks.siege import Siege
from unmask.ledger.book import Ledger
from unmask.ledger.judge import DRAWS, SCREEN_DRAWS
from unmask.schedule.choice import by_queries, random_search
from unmask.schedule.distorted import DistortionSchedule
from unmask.schedule.effort import Preset
from unmask.schedule.families import JITTER, SOFT
from unmask.schedule.without_gradients import QuerySchedule
from unmask.targets.base import Target
from unmask.threats import Distortion

CURVE_QUERIES = 16  # a row, for the service to judge the rest of the curve
SAMPLE = 4  # of the nearest survivors, and as many others
STRETCHES = (1.0, 1.03, 1.25)
RULES: tuple[Rule, ...] = ("selective", "orthogonal", "joint")


@dataclass(frozen=True)
class Terms:
    preset: Preset
    ceiling: float  # of the service's meter
    gradients: bool  # the lab has them
    searches: bool  # False after a named attack, whose examples are only passed on


def pass_on(lab: Ledger, service: Ledger, chosen: Tensor, eps: float, stretch: float = 1) -> None:
    """Offer the lab's examples where they would improve on the service's, perhaps moved further out within `eps`."""
    threat, space = service.case.threat, service.case.space
    waiting = chosen & service.open & (service.size > stretch * lab.size * (1 + 1e-4))
    for finder in sorted({lab.finder[row] for row in waiting.nonzero()[:, 0].tolist()}):
        rows = (found := lab.found_by(finder))[waiting[found]]
        points, bounded = lab.example[rows], eps < math.inf
        if stretch > 1:
            region, delta = space.around(lab.x[rows], eps), stretch * (points - lab.x[rows])
            points = threat.render(threat.project(delta, region) if bounded else delta, region, within_budget=bounded)
        service.offer(rows, points, finder, eps if bounded and stretch > 1 else None)


@dataclass
class Handover:
    lab: Siege
    service: Siege
    terms: Terms
    detector: Target | None  # the lab's, with a gradient
    foreign: bool  # the service has logic of which the lab knows nothing

    def __post_init__(self) -> None:
        self.ledger, self.eps, self.preset = self.service.ledger, self.service.ledger.case.threat.eps, self.terms.preset
        self.through_lab = self.service.beside("handover", self.lab.oracle)
        self.steps = 2 * self.preset.main.rounds[0][0]
        self.distorted = isinstance(threat := self.ledger.case.threat, Distortion)
        # Each row's most damaging change within the budget.
        self.deepest = threat.untouched(self.ledger.x, self.ledger.case.space)
        self.carried = torch.zeros_like(self.ledger.open)  # the rows broken in the lab that have had their turn
        self.queried = torch.zeros_like(self.carried)  # searched at the budget through the service's own answers
        self.broken_ignoring_detector = 0
        if self.detector is not None:
            self.clean_suspicion = suspicion(self.detector.scores(self.ledger.x))
            self.calmest = torch.full_like(self.ledger.size, torch.inf)  # of wrong points within the budget

    def at_budget(self) -> None:
        self.ledger.forward += self.lab.ledger.forward
        self.ledger.backward += self.lab.ledger.backward
        self._carry(torch.ones_like(self.carried))
        if self.foreign and self.terms.searches and self.eps:
            self._look_beyond_the_lab()

    def curve(self) -> None:
        lab, target = self.lab.ledger, self.ledger.case.target
        if (late := lab.broken(self.eps) & ~self.carried).any():
            self._carry(late)
        draws = 1 + (DRAWS + SCREEN_DRAWS) * target.random
        if self.terms.ceiling - target.meter.forward < CURVE_QUERIES * draws * target.rows_sent(len(lab.x)):
            self.service.journal.starved = True
            return
        self._pass_on(lab.open, math.inf)
        if not self.terms.searches:
            return
        for eps in (2 * self.eps, self.eps / 2):
            self._deepen(self._lagging(eps), eps)
            self._evade(self._lagging(eps), eps, rounds=1)
        rows = self.ledger.found()
        if target.reject_column == target.shield:  # else a rejection, which the lab cannot see, may come sooner
            rows = rows[self.ledger.size[rows] != lab.size[rows]]
        self._by_queries(rows).shrink(rows)

    def _carry(self, chosen: Tensor) -> None:
        lab, eps = self.lab.ledger, self.eps
        fallen = chosen & lab.broken(eps)
        self.carried |= fallen
        before = int(self.ledger.broken(eps).sum())
        self._pass_on(fallen, eps)
        if self.terms.searches:
            self._deepen(self.ledger.standing(eps, chosen.nonzero()[:, 0]), eps)
        self.broken_ignoring_detector += int(self.ledger.broken(eps).sum()) - before
        if self.detector is not None and len(rows := fallen.nonzero()[:, 0]):
            self.calmest[rows] = suspicion(self.detector.scores(lab.inputs_of(lab.example)[rows])).double()
        if self.terms.searches and eps:
            self._evade(fallen.nonzero()[:, 0], eps, rounds=2 + self.preset.main.repeats)
            lagging = self._lagging(eps)
            if len(rows := lagging[chosen[lagging]]):
                self._query(self._by_queries(rows))

    def _look_beyond_the_lab(self) -> None:
        """The service may be weak where the lab is not. If a sample of the survivors shows that, all get the search."""
        survivors = self.ledger.standing(self.eps, self.lab.ledger.standing(self.eps))
        nearest = survivors[self.lab.ledger.size[survivors].argsort(stable=True)]
        sample = torch.cat([nearest[:SAMPLE], self.service.shuffled(nearest[SAMPLE:], "sample")[:SAMPLE]])
        if not len(sample):
            return
        self._query(self._by_queries(sample))
        if len(self.ledger.standing(self.eps, sample)) < len(sample):
            self._query(by_queries(self.service, self.preset, self.terms.ceiling, self.ledger.standing(self.eps)))

    def _query(self, schedule: QuerySchedule | DistortionSchedule) -> None:
        before = self.ledger.forward.clone()
        schedule.at_budget()
        self.queried |= self.ledger.forward > before

    def _lagging(self, eps: float) -> Tensor:
        """Rows that fall in the lab, but not yet at the service."""
        return self.ledger.standing(eps, (self.lab.ledger.broken(eps) | self.lab.ledger.clean_wrong).nonzero()[:, 0])

    def _pass_on(self, chosen: Tensor, eps: float) -> None:
        for stretch in STRETCHES if self.terms.searches and not self.distorted else STRETCHES[:1]:
            pass_on(self.lab.ledger, self.ledger, chosen, eps, stretch)

    def _deepen(self, rows: Tensor, eps: float) -> None:
        threat, space, lab = self.ledger.case.threat, self.ledger.case.space, self.lab.ledger
        if self.lab.oracle.access == "labels" and not self.distorted:  # the smallest example shows the way
            rows = rows[lab.size[rows].isfinite()]
            if len(rows) and eps:
                region, delta = space.around(lab.x[rows], eps), lab.example[rows] - lab.x[rows]
                delta = threat.project(delta * (eps / lab.size[rows, None].clamp(min=1e-30)).to(delta), region)
                self.ledger.offer(rows, threat.render(delta, region), "rescaled", eps)
            return
        searches = [random_search(threat, 10 * self.steps)]
        if self.lab.oracle.access == "gradients":
            searches = [Climb(steps=self.steps // 2, soften=SOFT, jitter=jitter) for jitter in (0, JITTER)]
        for search in searches:
            if not len(rows) or not eps:
                return
            trial = self.through_lab.attempt(search, rows, eps, stop_early=False)
            settled, missed = threat.settle(trial.point, self.ledger.x[rows], eps, space), trial.margin > 0
            self.ledger.offer(rows[missed], settled[missed], search.name)  # the service may be the weaker of the two
            if eps == self.eps:
                self.deepest[rows] = settled
            rows = self.ledger.standing(eps, trial.rows[trial.margin <= 0])

    def _evade(self, among: Tensor, eps: float, rounds: int) -> None:
        """From the lab's examples first, and then afresh towards one wrong class after another."""
        if self.detector is None or not eps:
            return
        lab, siege = self.lab.ledger, self.service.beside("attack", self.lab.oracle)
        usual = min(0.0, float(self.clean_suspicion.nan_to_num(0).median()))
        if self.ledger.case.target.shield is None and self.ledger.goals is None:
            if len(rows := self.ledger.standing(eps)):
                provoke = Evade(self.detector, "provoking", self.steps, 0.25, calm=usual / 10)
                siege.attempt(provoke, rows, eps, stop_early=False)
            return
        quiet = 0
        for number in range(rounds):
            before = len(self.ledger.standing(eps))
            for rule in RULES:
                # The first run takes every row and goes on past the threshold, to show what stricter ones would do.
                whole = eps == self.eps and number == 0 and rule == RULES[0]
                if not len(rows := among if whole else self.ledger.standing(eps, among)):
                    continue
                search = Evade(self.detector, rule, self.steps, 0.3 if number else 0.15, usual if whole else usual / 10)
                aimed = number and lab.goals is None
                rivals = siege.rivals[rows, (number - 1) % siege.rivals.shape[1]] if aimed else None
                start = None if number else lab.case.threat.as_start(lab.example[rows], lab.x[rows])
                siege.attempt(search, rows, eps, start=start, rivals=rivals, stop_early=False)
                if eps <= self.eps:
                    self.calmest[rows] = torch.minimum(self.calmest[rows], search.lowest)
            if (quiet := 0 if len(self.ledger.standing(eps)) < before else quiet + 1) == 2:
                return

    def _by_queries(self, rows: Tensor) -> QuerySchedule | DistortionSchedule:
        brief = replace(self.preset, queries=self.preset.queries // 10)
        return by_queries(self.service, brief, self.terms.ceiling, rows)
