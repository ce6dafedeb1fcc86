"""Transfer an attack on a local model to what stands in front of it: postprocessors, detectors, or the real service.

The local model's examples lie just past its boundary, where any difference undoes them. So the service is offered those, then
the same a little further out, then examples that use the whole budget, then ones made to pass the detector. Rows that
fall in the local model and still stand are attacked through the service's own answers.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks.detector import DetectorAttack, Rule, suspicion
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.core.judge import DRAWS, SCREEN_DRAWS
from unmask.core.ledger import Ledger
from unmask.schedule.adversary import Adversary
from unmask.schedule.base import Schedule
from unmask.schedule.families import JITTER, SOFT
from unmask.targets.base import Target

CURVE_QUERIES = 16  # a row, for the service to judge the rest of the curve
SAMPLE = 4  # of the nearest survivors, and as many others
STRETCHES = (1.0, 1.03, 1.25)
RULES: tuple[Rule, ...] = ("selective", "orthogonal", "joint")


def pass_on(local: Ledger, service: Ledger, chosen: Tensor, eps: float, stretch: float = 1) -> None:
    """Offer the local model's examples where they would improve on the service's, perhaps moved further out within `eps`."""
    threat, space = service.case.threat, service.case.space
    waiting = chosen & service.open & (service.size > stretch * local.size * (1 + 1e-4))
    for finder in sorted({local.finder[row] for row in waiting.nonzero()[:, 0].tolist()}):
        rows = (found := local.found_by(finder))[waiting[found]]
        points, bounded = local.example[rows], eps < math.inf
        if stretch > 1:
            region, delta = space.around(local.x[rows], eps), stretch * (points - local.x[rows])
            points = threat.render(threat.project(delta, region) if bounded else delta, region, within_budget=bounded)
        service.offer(rows, points, finder, eps if bounded and stretch > 1 else None)


@dataclass
class Transfer:
    """Carries one shard's examples from the local model to the service that judges."""

    local: Runner
    service: Runner
    adversary: Adversary
    ceiling: float  # of the service's meter
    detector: Target | None  # the local model's, with a gradient
    has_own_logic: bool  # the service has logic of which the local model knows nothing

    def __post_init__(self) -> None:
        self.ledger, self.eps, self.preset = (
            self.service.ledger,
            self.service.ledger.case.threat.eps,
            self.adversary.preset,
        )
        self.through_local = self.service.beside("handover", self.local.oracle)
        self.steps = 2 * self.preset.main.rounds[0][0]
        self.recipe, threat = self.adversary.recipe, self.ledger.case.threat
        self.searches = self.adversary.attack is None  # a named attack's examples are only passed on
        # Each row's most damaging change within the budget.
        self.deepest = threat.untouched(self.ledger.x, self.ledger.case.space)
        self.transferred = torch.zeros_like(
            self.ledger.open
        )  # the rows broken in the local model that have had their turn
        self.queried = torch.zeros_like(self.transferred)  # searched at the budget through the service's own answers
        self.broken_ignoring_detector = 0
        if self.detector is not None:
            self.clean_suspicion = suspicion(self.detector.scores(self.ledger.x))
            self.lowest_suspicion = torch.full_like(self.ledger.size, torch.inf)  # of wrong points within the budget

    def at_budget(self) -> None:
        self.ledger.charge(
            torch.arange(len(self.transferred)).to(self.ledger.labels),
            self.local.ledger.forward,
            self.local.ledger.backward,
        )
        self._transfer(torch.ones_like(self.transferred))
        if self.has_own_logic and self.searches and self.eps:
            self._search_service()

    def curve(self) -> None:
        local, target = self.local.ledger, self.ledger.case.target
        if (late := local.broken(self.eps) & ~self.transferred).any():
            self._transfer(late)
        draws = 1 + (DRAWS + SCREEN_DRAWS) * target.random
        if self.ceiling - target.meter.forward < CURVE_QUERIES * draws * target.rows_sent(len(local.x)):
            self.service.log.note_starved()
            return
        self._pass_on(local.open, math.inf)
        if not self.searches:
            return
        for eps in (2 * self.eps, self.eps / 2):
            self._deepen(self._untransferred(eps), eps)
            self._evade(self._untransferred(eps), eps, rounds=1)
        rows = self.ledger.found()
        if (
            target.reject_column == target.harmless_column
        ):  # else a rejection, which the local model cannot see, may come sooner
            rows = rows[self.ledger.size[rows] != local.size[rows]]
        self._by_queries(rows).shrink(rows)

    def _transfer(self, chosen: Tensor) -> None:
        local, eps = self.local.ledger, self.eps
        fallen = chosen & local.broken(eps)
        self.transferred |= fallen
        before = int(self.ledger.broken(eps).sum())
        self._pass_on(fallen, eps)
        if self.searches:
            self._deepen(self.ledger.standing(eps, chosen.nonzero()[:, 0]), eps)
        self.broken_ignoring_detector += int(self.ledger.broken(eps).sum()) - before
        if self.detector is not None and len(rows := fallen.nonzero()[:, 0]):
            self.lowest_suspicion[rows] = suspicion(self.detector.scores(local.inputs_of(local.example)[rows])).double()
        if self.searches and eps:
            self._evade(fallen.nonzero()[:, 0], eps, rounds=2 + self.preset.main.repeats)
            waiting = self._untransferred(eps)
            if len(rows := waiting[chosen[waiting]]):
                self._query(self._by_queries(rows))

    def _search_service(self) -> None:
        """Search the service itself, which may be weak where the local model is not. If a sample of the survivors shows that, all get the search."""
        survivors = self.ledger.standing(self.eps, self.local.ledger.standing(self.eps))
        nearest = survivors[self.local.ledger.size[survivors].argsort(stable=True)]
        sample = torch.cat([nearest[:SAMPLE], self.service.shuffled(nearest[SAMPLE:], "sample")[:SAMPLE]])
        if not len(sample):
            return
        self._query(self._by_queries(sample))
        if len(self.ledger.standing(self.eps, sample)) < len(sample):
            self._query(
                self.recipe.by_queries(self.service, self.preset, self.ceiling, among=self.ledger.standing(self.eps))
            )

    def _query(self, schedule: Schedule) -> None:
        before = self.ledger.forward.clone()
        schedule.at_budget()
        self.queried |= self.ledger.forward > before

    def _untransferred(self, eps: float) -> Tensor:
        """Rows that fall in the local model, but not yet at the service."""
        return self.ledger.standing(
            eps, (self.local.ledger.broken(eps) | self.local.ledger.clean_wrong).nonzero()[:, 0]
        )

    def _pass_on(self, chosen: Tensor, eps: float) -> None:
        for stretch in STRETCHES if self.searches and self.recipe.in_input_space else STRETCHES[:1]:
            pass_on(self.local.ledger, self.ledger, chosen, eps, stretch)

    def _deepen(self, rows: Tensor, eps: float) -> None:
        threat, space, local = self.ledger.case.threat, self.ledger.case.space, self.local.ledger
        if self.local.oracle.access == "labels" and self.recipe.in_input_space:  # the smallest example shows the way
            rows = rows[local.size[rows].isfinite()]
            if len(rows) and eps:
                region, delta = space.around(local.x[rows], eps), local.example[rows] - local.x[rows]
                delta = threat.project(delta * (eps / local.size[rows, None].clamp(min=1e-30)).to(delta), region)
                self.ledger.offer(rows, threat.render(delta, region), "rescaled", eps)
            return
        if self.recipe.random_search is None:
            return
        searches = [self.recipe.random_search(queries=10 * self.steps)]
        if self.local.oracle.access == "gradients":
            searches = [SmoothedAscent(steps=self.steps // 2, soften=SOFT, jitter=jitter) for jitter in (0, JITTER)]
        for search in searches:
            if not len(rows) or not eps:
                return
            trial = self.through_local.attempt(search, rows, eps, stop_early=False)
            settled, missed = threat.settle(trial.point, self.ledger.x[rows], eps, space), trial.margin > 0
            self.ledger.offer(rows[missed], settled[missed], search.name)  # the service may be the weaker of the two
            if eps == self.eps:
                self.deepest[rows] = settled
            rows = self.ledger.standing(eps, trial.rows[trial.margin <= 0])

    def _evade(self, among: Tensor, eps: float, rounds: int) -> None:
        """Attack classifier and detector together: from the local model's examples first, and then afresh towards one wrong class after another."""
        if self.detector is None or not eps:
            return
        local, runner = self.local.ledger, self.service.beside("attack", self.local.oracle)
        usual = min(0.0, float(self.clean_suspicion.nan_to_num(0).median()))
        if self.ledger.case.target.harmless_column is None and self.ledger.goals is None:
            if len(rows := self.ledger.standing(eps)):
                provoke = DetectorAttack(self.detector, "provoking", self.steps, 0.25, calm=usual / 10)
                runner.attempt(provoke, rows, eps, stop_early=False)
            return
        quiet = 0
        for number in range(rounds):
            before = len(self.ledger.standing(eps))
            for rule in RULES:
                # The first run takes every row and goes on past the threshold, to show what stricter ones would do.
                whole = eps == self.eps and number == 0 and rule == RULES[0]
                if not len(rows := among if whole else self.ledger.standing(eps, among)):
                    continue
                search = DetectorAttack(
                    self.detector, rule, self.steps, 0.3 if number else 0.15, usual if whole else usual / 10
                )
                aimed = number and local.goals is None
                rivals = runner.rivals[rows, (number - 1) % runner.rivals.shape[1]] if aimed else None
                start = None if number else local.case.threat.as_start(local.example[rows], local.x[rows])
                runner.attempt(search, rows, eps, start=start, rivals=rivals, stop_early=False)
                if eps <= self.eps:
                    self.lowest_suspicion[rows] = torch.minimum(self.lowest_suspicion[rows], search.lowest)
            if (quiet := 0 if len(self.ledger.standing(eps)) < before else quiet + 1) == 2:
                return

    def _by_queries(self, rows: Tensor) -> Schedule:
        brief = replace(self.preset, queries=self.preset.queries // 10)
        return self.recipe.by_queries(self.service, brief, self.ceiling, among=rows)
