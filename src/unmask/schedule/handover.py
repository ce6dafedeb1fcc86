"""Carry an attack on a model over to what stands in front of it: postprocessors, detectors, or the real service.

The lab's examples lie just past its boundary, where any difference undoes them. So the service is offered those, then
the same a little further out, then examples that use the whole budget, then ones made to calm the detector. Rows that
fall in the lab and still stand are attacked through the service's own answers.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from unmask.attacks import Attack, Square
from unmask.attacks.climb import Climb
from unmask.attacks.evade import Evade, Rule, suspicion
from unmask.attacks.siege import Siege
from unmask.ledger.judge import DRAWS, SCREEN_DRAWS
from unmask.schedule.effort import Preset
from unmask.schedule.families import JITTER, SOFT
from unmask.schedule.without_gradients import QuerySchedule
from unmask.targets.base import Target

CURVE_QUERIES = 16  # a row, for the service to judge the rest of the curve
STRETCHES = (1.0, 1.03, 1.25)
RULES: tuple[Rule, ...] = ("selective", "orthogonal", "joint")


@dataclass
class Handover:
    lab: Siege  # finished
    service: Siege
    preset: Preset
    ceiling: float
    detector: Target | None  # the lab's, with a gradient
    searches: bool  # False after a named attack, whose examples are only passed on
    broken_ignoring_detector: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.ledger, self.eps = self.service.ledger, self.service.ledger.case.threat.eps
        self.through_lab = self.service.beside("handover", self.lab.oracle)
        self.steps = 2 * self.preset.main.rounds[0][0]
        self.deepest = self.ledger.x.clone()  # each row's most damaging change within the budget
        self.ledger.forward += self.lab.ledger.forward
        self.ledger.backward += self.lab.ledger.backward
        if self.detector is not None:
            self.clean_suspicion = suspicion(self.detector.scores(self.ledger.x))
            self.calmest = torch.full_like(self.clean_suspicion, torch.inf)  # of wrong points within the budget

    def at_budget(self) -> None:
        lab, eps = self.lab.ledger, self.eps
        self._pass_on(lab.broken(eps), eps)
        if self.searches:
            self._deepen(self.ledger.standing(eps), eps)
        self.broken_ignoring_detector = int(self.ledger.broken(eps).sum())
        if self.detector is not None and len(rows := lab.broken(eps).nonzero()[:, 0]):
            self.calmest[rows] = suspicion(self.detector.scores(lab.example[rows]))
        if self.searches and eps:
            self._evade(eps, rounds=2 + self.preset.main.repeats)
            if len(rows := self._lagging(eps)):
                self._by_queries(rows).at_budget()

    def curve(self) -> None:
        lab = self.lab.ledger
        draws = 1 + (DRAWS + SCREEN_DRAWS) * self.service.oracle.random
        if self.ceiling - self.service.oracle.meter.forward < CURVE_QUERIES * draws * len(lab.x):
            self.service.journal.starved = True
            return
        self._pass_on(lab.open & lab.size.isfinite() & ~lab.broken(self.eps), math.inf)
        if not self.searches:
            return
        for eps in (2 * self.eps, self.eps / 2):
            self._deepen(self._lagging(eps), eps)
            self._evade(eps, rounds=1)
        rows = self.ledger.found()
        target = self.ledger.case.target
        if target.reject_column == target.shield:  # else a rejection, which the lab cannot see, may come sooner
            rows = rows[self.ledger.size[rows] != lab.size[rows]]
        self._by_queries(rows).shrink(rows)

    def _lagging(self, eps: float) -> Tensor:
        """Rows that fall in the lab, but not yet at the service."""
        return self.ledger.standing(eps, (self.lab.ledger.broken(eps) | self.lab.ledger.clean_wrong).nonzero()[:, 0])

    def _pass_on(self, chosen: Tensor, eps: float) -> None:
        lab, threat, space = self.lab.ledger, self.ledger.case.threat, self.ledger.case.space
        for stretch in STRETCHES if self.searches else STRETCHES[:1]:
            waiting = chosen & self.ledger.open & self.ledger.size.isinf()
            for finder in sorted({lab.finder[row] for row in waiting.nonzero()[:, 0].tolist()}):
                rows = (found := lab.found_by(finder))[waiting[found]]
                points = lab.example[rows]
                if stretch > 1:
                    region, delta = space.around(lab.x[rows], eps), stretch * (points - lab.x[rows])
                    bounded = eps < math.inf
                    points = threat.render(
                        threat.project(delta, region) if bounded else delta, region, within_budget=bounded
                    )
                self.ledger.offer(rows, points, finder, eps if eps < math.inf else None)

    def _deepen(self, rows: Tensor, eps: float) -> None:
        searches: list[Attack] = [Square(queries=10 * self.steps)] * (self.lab.oracle.access == "scores")
        if self.lab.oracle.access == "gradients":
            searches = [Climb(steps=self.steps // 2, soften=SOFT, jitter=jitter) for jitter in (0, JITTER)]
        for search in searches:
            if not len(rows) or not eps:
                return
            trial = self.through_lab.attempt(search, rows, eps, stop_early=False)
            # The service may be the weaker of the two.
            near_misses = trial[trial.margin > 0]
            self.ledger.offer(near_misses.rows, near_misses.point, search.name, eps)
            if eps == self.eps:
                threat, space = self.ledger.case.threat, self.ledger.case.space
                self.deepest[rows] = threat.settle(trial.point, self.ledger.x[rows], eps, space)
            rows = self.ledger.standing(eps, trial.rows[trial.margin <= 0])

    def _evade(self, eps: float, rounds: int) -> None:
        """From the lab's examples first, and then afresh towards one wrong class after another."""
        if self.detector is None or not eps:
            return
        lab, siege = self.lab.ledger, self.service.beside("attack", self.lab.oracle)
        if self.ledger.case.target.shield is None and self.ledger.goals is None:
            if len(rows := self.ledger.standing(eps)):
                provoke = Evade(
                    self.detector, "provoking", self.steps, 0.25, -float(self.clean_suspicion.abs().median())
                )
                siege.attempt(provoke, rows, eps, stop_early=False)
            return
        quiet = 0
        for number in range(rounds):
            before = len(self.ledger.standing(eps))
            for rule in RULES:
                # The first run also goes on past the threshold, to show what stricter ones would do.
                thorough = eps == self.eps and number == 0 and rule == RULES[0]
                if not len(rows := lab.broken(eps).nonzero()[:, 0] if thorough else self._lagging(eps)):
                    continue
                usual = min(0.0, float(self.clean_suspicion.nan_to_num(0).median()))
                search = Evade(
                    self.detector, rule, self.steps, 0.3 if number else 0.15, usual if thorough else usual / 10
                )
                rivals = (
                    siege.rivals[rows, (number - 1) % siege.rivals.shape[1]] if number and lab.goals is None else None
                )
                start = None if number else lab.example[rows] - lab.x[rows]
                siege.attempt(search, rows, eps, start=start, rivals=rivals, stop_early=False)
                if eps <= self.eps:
                    self.calmest[rows] = torch.minimum(self.calmest[rows], search.lowest)
            if (quiet := 0 if len(self.ledger.standing(eps)) < before else quiet + 1) == 2:
                return

    def _by_queries(self, rows: Tensor) -> QuerySchedule:
        return QuerySchedule(self.service, replace(self.preset, queries=self.preset.queries // 10), self.ceiling, rows)
