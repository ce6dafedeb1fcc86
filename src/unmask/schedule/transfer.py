"""Transfer an attack on a local model to what stands in front of it: postprocessors, detectors, or the real service.

The local model's examples lie just past its boundary, where any difference undoes them. So the service is offered
those, then the same a little further out, then examples that use the whole budget, then ones made to pass the
detector. Rows that still stand are attacked through the service's own answers.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.attacks.detector import DetectorAttack, Rule, suspicion
from unmask.attacks.runner import Runner
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import JITTER, SOFT
from unmask.checks.effort import least_queries
from unmask.core.judge import DRAWS, SCREEN_DRAWS
from unmask.core.ledger import Ledger
from unmask.core.results import ShardResult
from unmask.gradients.views import Averaged
from unmask.schedule.adversary import Adversary
from unmask.schedule.agreement import attack_agreement
from unmask.schedule.base import Schedule
from unmask.schedule.deployment import Deployment
from unmask.targets.base import Target, View

CURVE_QUERIES = 16  # a row, for the service to judge the rest of the curve
STRETCHES = (1.0, 1.03, 1.25)
RULES: tuple[Rule, ...] = ("selective", "orthogonal", "joint")


def pass_on(local: Ledger, service: Ledger, chosen: Tensor, eps: float, stretch: float = 1) -> None:
    """Offers the local model's examples, `stretch` times as large within `eps`, where they beat the service's own."""
    threat, space = service.case.threat, service.case.space
    waiting = chosen & service.open & (service.size > stretch * local.size * (1 + 1e-4))
    for finder in sorted({local.finder[row] for row in waiting.nonzero()[:, 0].tolist()}):
        rows = (found := local.found_by(finder))[waiting[found]]
        points, bounded = local.example[rows], eps < math.inf
        if stretch > 1:
            region, delta = space.around(local.x[rows], eps), stretch * (points - local.x[rows])
            points = threat.render(threat.project(delta, region) if bounded else delta, region, within_budget=bounded)
        service.offer(rows, points, finder, eps if bounded and stretch > 1 else None)


def _answers_only(oracle: Target, ledger: Ledger) -> Target:
    return View(oracle, access="labels" if ledger.case.target.reader.labels_only else "scores")


@dataclass
class Transfer:
    """Carries one shard's examples from the local model to the service that judges."""

    deployment: Deployment
    adversary: Adversary
    runner: Runner  # of the local model
    local: Ledger  # of the local model
    ledger: Ledger  # of the service
    ceiling: float  # of the service's meter

    def __post_init__(self) -> None:
        case, runner, adversary = self.ledger.case, self.runner, self.adversary
        self.threat, self.space, self.eps = case.threat, case.space, case.threat.eps
        self.recipe = adversary.recipe
        self.preset = adversary.default_preset if adversary.preset.sparing else adversary.preset  # no race runs here
        self.steps = 2 * self.preset.main.rounds[0][0]
        judge = Averaged(case.target, min(8, self.preset.draws)) if case.target.random else case.target
        self.service = Runner(self.ledger, _answers_only(judge, self.ledger), (*runner.key, "service"), runner.log)
        oracle = runner.oracle if adversary.has_gradients else _answers_only(runner.oracle, self.local)
        self.via_local = self.service.beside("handover", oracle)  # queries the local model, and the service judges
        self.searches = adversary.attack is None  # a named attack's examples are only passed on
        self.strongest = self.threat.untouched(self.ledger.x, self.space)  # each row's, within the budget
        self.transferred = torch.zeros_like(self.ledger.open)  # broken in the local model, and offered to the service
        self.queried = torch.zeros_like(self.ledger.open)  # searched in full through the service's own answers
        self.detector, self.broken_ignoring_detector = self.deployment.detector_oracle, 0
        if self.detector is not None:
            self.clean_suspicion = suspicion(self.detector.scores(self.ledger.x))
            self.lowest_suspicion = torch.full_like(self.ledger.size, torch.inf)  # of wrong points within the budget

    def at_budget(self) -> None:
        local = self.local
        self.ledger.charge(torch.arange(len(local.x)).to(local.labels), local.forward, local.backward)
        self._transfer(torch.ones_like(self.transferred))
        if self.deployment.has_own_logic and self.searches and self.eps:
            self._search_service(self.service)

    def curve(self) -> None:
        local, target = self.local, self.ledger.case.target
        if (late := local.broken() & ~self.transferred).any():
            self._transfer(late)
        draws = 1 + (DRAWS + SCREEN_DRAWS) * target.random
        if self.ceiling - target.meter.forward < CURVE_QUERIES * draws * target.rows_sent(len(local.x)):
            self.service.log.note_starved()
            return
        self._pass_on(local.open, math.inf)
        if not self.searches:
            return
        for eps in (2 * self.eps, self.eps / 2):
            self._use_whole_budget(self._untransferred(eps), eps)
            self._evade(self._untransferred(eps), eps, rounds=1)
        rows = self.ledger.found()
        # Where a rejection counts as a success, it may come sooner than the local model's boundary.
        if target.reject_column == target.harmless_column:
            rows = rows[self.ledger.size[rows] != local.size[rows]]
        self._by_queries(rows).shrink(rows)

    def record(self, result: ShardResult) -> None:
        """Adds to `result` how the local model, its detector and the service compare."""
        local, ledger, broken = self.local, self.ledger, self.ledger.broken()
        result.count("broken ignoring detector", self.broken_ignoring_detector)
        if self.detector is not None:  # to reject a point that the classifier gets right is to catch nothing
            ledger.forget_rejections(~local.broken())
        if self.deployment.served is not None:
            # What the wrapper's own detector rejects has not broken the wrapper.
            fell = ledger.open & (local.broken() if self.detector is None else self.lowest_suspicion <= 0)
            result.count("broken_on_wrapper", fell.sum())
            result.count("broken_on_both", (fell & broken).sum())
            result.count("searched_on_wrapper_only", (ledger.open & ~broken & ~self.queried).sum() if self.eps else 0)
            result.count("broken_on_service_only", (broken & ~fell & ~local.clean_wrong).sum())
        elif self.detector is not None:
            # At the audited threshold the judge has the last word.
            lowest = torch.where(broken, self.lowest_suspicion.clamp(max=0), self.lowest_suspicion)
            lowest = torch.where(ledger.open & ~broken, lowest.clamp(min=1e-300), lowest)
            # For each row: its clean suspicion, the lowest at a wrong point, and whether the classifier is right.
            columns = torch.stack([self.clean_suspicion, lowest, ~local.clean_wrong], 1)
            result.arrays["suspicions"] = columns.cpu().numpy()

    def _transfer(self, chosen: Tensor) -> None:
        local, eps = self.local, self.eps
        fallen, before = chosen & local.broken(), int(self.ledger.broken().sum())
        self.transferred |= fallen
        self._pass_on(fallen, eps)
        if self.searches:
            self._use_whole_budget(self.ledger.standing(eps, chosen.nonzero()[:, 0]), eps)
        self.broken_ignoring_detector += int(self.ledger.broken().sum()) - before
        if self.detector is not None and len(rows := fallen.nonzero()[:, 0]):
            self.lowest_suspicion[rows] = suspicion(self.detector.scores(local.inputs_of(local.example)[rows])).double()
        if self.searches and eps:
            self._evade(fallen.nonzero()[:, 0], eps, rounds=2 + self.preset.main.repeats)
            self._by_agreement(fallen.nonzero()[:, 0])
            waiting = self._untransferred(eps)
            if len(rows := waiting[chosen[waiting]]):
                self._by_queries(rows).at_budget()

    def cross_check(self, result: ShardResult) -> None:
        """Searches the service for the rows that a named attack left, and lists those that fall."""
        standing = self.ledger.standing(self.eps)
        if self.deployment.has_own_logic and self.eps and len(standing):
            checked = self.ledger.only(standing)
            self._search_service(self.service.beside("cross-check", ledger=checked))
            result.missed += checked.broken().nonzero()[:, 0].tolist()

    def _search_service(self, runner: Runner) -> None:
        """Searches every standing row through the service's own answers, since it may be weak where no copy is."""
        rows = runner.ledger.standing(self.eps)
        if not len(rows):
            return
        before, access = runner.ledger.forward.clone(), runner.oracle.access
        self.recipe.by_queries(runner, self.preset, self.ceiling, among=rows).at_budget()
        # Without a cap, a search ends early only when it has nothing left to try.
        least = least_queries(access, self.threat.least_queries) if self.ceiling < math.inf else 0
        self.queried[rows] = (runner.ledger.forward - before)[rows] >= least

    def _untransferred(self, eps: float) -> Tensor:
        """Returns the rows that fall in the local model, but not yet at the service."""
        return self.ledger.standing(eps, (self.local.broken(eps) | self.local.clean_wrong).nonzero()[:, 0])

    def _pass_on(self, chosen: Tensor, eps: float) -> None:
        for stretch in STRETCHES if self.searches and self.recipe.in_input_space else STRETCHES[:1]:
            pass_on(self.local, self.ledger, chosen, eps, stretch)

    def _use_whole_budget(self, rows: Tensor, eps: float) -> None:
        """Offers the service the changes within `eps` that fool the local model most."""
        threat, local, access = self.threat, self.local, self.via_local.oracle.access
        if not eps or self.recipe.random_search is None:
            return
        if access == "labels" and self.recipe.in_input_space:  # the smallest example gives the direction
            if len(rows := rows[local.size[rows].isfinite()]):
                region, delta = self.space.around(local.x[rows], eps), local.example[rows] - local.x[rows]
                delta = threat.project(delta * (eps / local.size[rows, None].clamp(min=1e-30)).to(delta), region)
                self.ledger.offer(rows, threat.render(delta, region), "rescaled", eps)
            return
        searches = [self.recipe.random_search(queries=10 * self.steps)]
        if access == "gradients":
            searches = [SmoothedAscent(steps=self.steps // 2, soften=SOFT, jitter=jitter) for jitter in (0, JITTER)]
        for search in searches:
            if not len(rows):
                return
            trial = search.attempt(self.via_local, rows, eps, stop_early=False)
            settled, missed = threat.settle(trial.point, self.ledger.x[rows], eps, self.space), trial.margin > 0
            self.ledger.offer(rows[missed], settled[missed], search.name)  # the service may be the weaker of the two
            if eps == self.eps:
                self.strongest[rows] = settled
            rows = self.ledger.standing(eps, trial.rows[trial.margin <= 0])

    def _evade(self, among: Tensor, eps: float, rounds: int) -> None:
        """Attacks classifier and detector together: from the local examples, then afresh towards each wrong class."""
        if self.detector is None or not eps:
            return
        local, runner = self.local, self.via_local.beside("attack")
        usual = min(0.0, float(self.clean_suspicion.nan_to_num(0).median()))
        if self.ledger.case.target.harmless_column is None and self.ledger.goals is None:
            if len(rows := self.ledger.standing(eps)):
                DetectorAttack(self.detector, "provoking", self.steps, 0.25, usual / 10).attempt(runner, rows, eps)
            return
        fruitless = 0  # rounds in a row
        for number in range(rounds):
            before = len(self.ledger.standing(eps))
            for rule in RULES:
                # The first run takes every row and goes on past the threshold, to show what stricter ones would do.
                whole = eps == self.eps and number == 0 and rule == RULES[0]
                if not len(rows := among if whole else self.ledger.standing(eps, among)):
                    continue
                first_step, enough = 0.3 if number else 0.15, usual if whole else usual / 10
                search = DetectorAttack(self.detector, rule, self.steps, first_step, enough)
                aimed = number and local.goals is None
                rivals = runner.rivals[rows, (number - 1) % runner.rivals.shape[1]] if aimed else None
                start = None if number else self.threat.as_start(local.example[rows], local.x[rows], self.space)
                lowest = search.attempt(runner, rows, eps, start=start, rivals=rivals)
                if eps <= self.eps:
                    self.lowest_suspicion[rows] = torch.minimum(self.lowest_suspicion[rows], lowest)
            if (fruitless := 0 if len(self.ledger.standing(eps)) < before else fruitless + 1) == 2:
                return

    def _by_agreement(self, among: Tensor) -> None:
        """Heads for one wrong class in every version of the input that the detector shows to the classifier."""
        deployment, rows = self.deployment, self.ledger.standing(self.eps, among)
        if self.detector is None or deployment.opinions is None or deployment.opinion_count < 2 or not len(rows):
            return
        attack_agreement(self.service, deployment.opinions, deployment.opinion_count, rows, self.steps)
        if len(won := rows[self.ledger.broken()[rows]]):
            examples = self.ledger.inputs_of(self.ledger.example)[won]
            self.lowest_suspicion[won] = suspicion(self.detector.scores(examples)).double()

    def _by_queries(self, rows: Tensor) -> Schedule:
        brief = replace(self.preset, queries=self.preset.queries // 10)
        return self.recipe.by_queries(self.service, brief, self.ceiling, among=rows)
