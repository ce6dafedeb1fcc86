"""Carry an attack on a local model over to what stands in front of it: postprocessors, detectors, or the real service.

The local model's examples lie just past its boundary, where any difference undoes them. So the service is offered
those, then the same a little further out, then examples that use the whole budget, then ones made to pass the
detector. Rows that still stand are attacked through the service's own answers.
"""

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from unmask.attacks.base import Search
from unmask.attacks.by_chance import random_search_for
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.smoothing import JITTER, SOFT
from unmask.checks.effort import least_queries
from unmask.core.judge import DRAWS
from unmask.core.ledger import Ledger
from unmask.core.shard import Shard
from unmask.core.stage import Need
from unmask.engine.deployment import answers_only
from unmask.engine.doubting import STAND_IN_REACH
from unmask.engine.evasion import Evasion
from unmask.engine.step import Scope, Step, search, steps_of
from unmask.engine.steps.named import may_cross_check
from unmask.errors import OutOfQueries
from unmask.gradients.guarded import Guarded
from unmask.threats.searches import IN_A_BALL, RANDOM_POINTS

CURVE_QUERIES = 16  # a row, for the service to judge the rest of the curve
STRETCHES = (1.0, 1.03, 1.25)
LOST_IN_TRANSFER = 0.1  # past this share, the wrapper is no guide to the service
BRIEF = 10  # times fewer queries, for the rows that have fallen in the local model


def pass_on(local: Ledger, service: Ledger, chosen: Tensor, eps: float, stretch: float = 1) -> None:
    """Offers the local model's examples, `stretch` times as large within `eps`, where they beat the service's own."""
    threat, space, is_bounded = service.case.threat, service.case.space, eps < math.inf
    waiting = chosen & service.open & (service.size > stretch * local.size * (1 + 1e-4))
    for finder, found in local.by_finder().items():
        rows = found[waiting[found]]
        if not len(rows):
            continue
        if stretch == 1:
            service.offer(rows, local.example[rows], finder)
            continue
        region, change = space.around(local.x[rows], eps), stretch * (local.example[rows] - local.x[rows])
        if is_bounded:
            service.offer(rows, threat.render(threat.project(change, region), region), finder, eps)
        else:
            service.offer(rows, threat.render(change, region, within_budget=False), finder)


class Handover(Step):
    """Here `ledger` is that of the local model, and `judged` the service's shard."""

    name = "handover to what judges"
    needs = (Need("a service, detectors or postprocessors that judge", lambda facts: facts.judged_elsewhere),)

    def __post_init__(self) -> None:
        audit, ledger = self.audit, self.ledger
        assert audit.deployment is not None
        self.deployment = audit.deployment
        self.service = self.judged.ledger
        oracle = self.shard.oracle if audit.has_gradients else answers_only(self.shard.oracle, ledger.case)
        self.via_local = self.judged.beside("handover", oracle)  # queries the local model, and the service judges
        self.searches = audit.attack is None  # a named attack's examples are only passed on
        self.steps = 2 * audit.effort.budget.steps[0]
        self.passed_on = torch.zeros_like(ledger.open)  # broken in the local model, and offered to the service
        self.queried = torch.zeros_like(ledger.open)  # searched in full through the service's own answers
        self.evasion: Evasion | None = None
        self.broken_ignoring_detector = 0
        self.has_begun = self.has_ended = False

    def hand_over(self) -> None:
        self.has_begun = True
        local, detector = self.ledger, self.deployment.detector_oracle
        self.judged.notes.strongest = local.case.threat.untouched(local.x, local.case.space)
        if detector is not None and self.deployment.detector is not None:
            detector = Guarded(
                detector, self.deployment.detector.target, self.shard.log, "the detector's gradient", is_needed=True
            )
            self.evasion = Evasion(detector, local, self.via_local, self.steps)
        self.service.charge(local.every_row(), local.forward, local.backward)
        self._transfer(torch.ones_like(local.open))
        if self.deployment.has_own_logic and self.searches and self.eps:
            self._search_service(self.judged)
        self.has_ended = True

    def follow_up(self) -> None:
        hits = self.shard.notes.hits
        if hits is None:
            return
        service_hits = self.judged.notes.hits = self.service.blank(hits.goals)
        Handover(self.audit, self.shard.aside(hits), self.judged.aside(service_hits), self.rows).hand_over()
        self.service.absorb(service_hits)

    def curve(self) -> None:
        local, target = self.ledger, self.judged.case.target
        self._transfer_late()
        draws = 1 + DRAWS if target.random else 1
        if self.judged.queries_left < CURVE_QUERIES * draws * target.rows_sent(len(local.x)):
            self.judged.log.note_starved()
            return
        self._pass_on(local.open, math.inf)
        if not self.searches:
            return
        for eps in (2 * self.eps, self.eps / 2) if self.eps else ():
            self._use_whole_budget(self._waiting(eps), eps)
            if self.evasion is not None:
                self.evasion.evade(self._waiting(eps), eps, rounds=1)
        rows = self.service.found()
        # Where a rejection counts as a success, it may come sooner than the local model's boundary.
        if target.reject_column == target.harmless_column:
            rows = rows[self.service.size[rows] != local.size[rows]]
        brief = self._brief()
        for step in steps_of(self.audit.of_service(), brief, brief, rows, [Scope.EVERY_SEARCH]):
            step.shrink(rows)

    def settle(self) -> None:
        self._transfer_late()

    def close(self) -> None:
        """Searches the service for the rows that a named attack left, and lists those that fall."""
        standing = self.service.standing(self.eps)
        if self.searches or not may_cross_check(self.audit, self.judged.case.target):
            return
        if self.deployment.has_own_logic and self.eps and len(standing):
            checked = self.judged.aside(self.service.only(standing), "cross-check")
            self._search_service(checked)
            self.judged.result.missed += checked.ledger.broken().nonzero()[:, 0].tolist()

    def record(self) -> None:
        """Adds how the local model, its detector and the service compare."""
        local, service, result = self.ledger, self.service, self.judged.result
        if not self.has_begun:  # the local search was stopped, and what it found still counts
            with suppress(Exception, OutOfQueries):
                pass_on(local, service, local.broken(), self.eps)
        if not self.has_ended:
            return
        self._carry_doubt_over()
        result.counts.broken_ignoring_detector += self.broken_ignoring_detector
        if self.evasion is not None:  # to reject a point that the classifier gets right is to catch nothing
            service.forget_rejections(~local.broken())
        if self.deployment.served is not None:
            self._compare_with_wrapper()
        elif self.evasion is not None:
            result.arrays.suspicions = self.evasion.suspicions().cpu().numpy()

    def _carry_doubt_over(self) -> None:
        """The local model speaks for the service while nothing shows that they differ. Else its own searches must."""
        local, service, target = self.ledger, self.service, self.judged.case.target
        fell = service.open & local.broken()
        is_weaker = bool((service.broken() & local.open & ~fell).any())
        is_other = self.deployment.served is not None and (
            bool((service.clean_wrong & ~service.clean_rejected != local.clean_wrong).any())
            or (fell & ~service.broken()).sum() > LOST_IN_TRANSFER * fell.sum()
        )
        if is_weaker or is_other or target.reject_column != target.harmless_column:
            return
        service.forget_doubt()
        wider = 0 if self.deployment.served is None else STAND_IN_REACH
        service.doubt.absorb(local.doubt, service.standing(self.eps, (~fell).nonzero()[:, 0]), wider=wider)
        service.doubt.say(self.name, "stand-in", fell.nonzero()[:, 0])

    def _transfer_late(self) -> None:
        late = self.ledger.broken() & ~self.passed_on
        if late.any():
            self._transfer(late)

    def _compare_with_wrapper(self) -> None:
        local, service, counts = self.ledger, self.service, self.judged.result.counts
        # What the wrapper's own detector rejects has not broken the wrapper.
        fell = service.open & (local.broken() if self.evasion is None else self.evasion.lowest_suspicion <= 0)
        broken = service.broken()
        counts.broken_on_wrapper += int(fell.sum())
        counts.broken_on_both += int((fell & broken).sum())
        counts.broken_on_service_only += int((broken & ~fell & ~local.clean_wrong).sum())
        if self.eps:
            counts.searched_on_wrapper_only += int((service.open & ~broken & ~self.queried).sum())

    def _transfer(self, chosen: Tensor) -> None:
        eps, before = self.eps, int(self.service.broken().sum())
        fell = chosen & self.ledger.broken()
        fallen = fell.nonzero()[:, 0]
        self.passed_on |= fell
        self._pass_on(fell, eps)
        if self.searches:
            self._use_whole_budget(self.service.standing(eps, chosen.nonzero()[:, 0]), eps)
        self.broken_ignoring_detector += int(self.service.broken().sum()) - before
        if self.evasion is not None:
            self.evasion.note_examples(self.ledger, fallen)
        if not (self.searches and eps):
            return
        if self.evasion is not None:
            self.evasion.evade(fallen, eps, rounds=2 * len(self.audit.effort.budget.steps))
            self.evasion.by_agreement(self.judged, self.deployment, fallen)
        waiting = self._waiting(eps)
        search(self.audit.of_service(), self._brief(), waiting[chosen[waiting]])

    def _search_service(self, shard: Shard) -> None:
        """Searches every standing row through the service's own answers, since it may be weak where no copy is."""
        rows, before = shard.ledger.standing(self.eps), shard.ledger.forward.clone()
        # Without a cap, a search ends early only when it has nothing left to try.
        is_capped = shard.queries_left < math.inf
        least = least_queries(shard.oracle.access, shard.case.threat.least_queries) if is_capped else 0
        search(self.audit.of_service(), shard.aside(shard.ledger), rows)
        self.queried[rows] = (shard.ledger.forward - before)[rows] >= least

    def _brief(self) -> Shard:
        effort = self.judged.effort
        return self.judged.aside(self.service, effort=replace(effort, queries=effort.queries // BRIEF))

    def _waiting(self, eps: float) -> Tensor:
        """Returns the rows that fall in the local model, but not yet at the service."""
        return self.service.standing(eps, (self.ledger.broken(eps) | self.ledger.clean_wrong).nonzero()[:, 0])

    def _pass_on(self, chosen: Tensor, eps: float) -> None:
        may_stretch = self.searches and self.audit.facts.suits(IN_A_BALL)
        for stretch in STRETCHES if may_stretch else STRETCHES[:1]:
            pass_on(self.ledger, self.service, chosen, eps, stretch)

    def _use_whole_budget(self, rows: Tensor, eps: float) -> None:
        """Offers the service the changes within `eps` that fool the local model most."""
        case, access, facts = self.judged.case, self.via_local.oracle.access, self.audit.facts
        if not eps or not facts.suits(RANDOM_POINTS):
            return
        if access == "labels" and facts.suits(IN_A_BALL):
            self._rescale(rows[self.ledger.size[rows].isfinite()], eps)
            return
        searches: list[Search] = [random_search_for(case.threat, 10 * self.steps)]
        if access == "gradients":
            searches = [SmoothedAscent(steps=self.steps // 2, soften=SOFT, jitter=jitter) for jitter in (0, JITTER)]
        for each in searches:
            if not len(rows):
                return
            trial = each.attempt(self.via_local, rows, eps, stop_early=False)
            settled = case.threat.settle(trial.point, self.service.x[rows], eps, case.space)
            missed = trial.margin > 0
            self.service.offer(rows[missed], settled[missed], each.name)  # the service may be the weaker of the two
            if eps == self.eps and self.judged.notes.strongest is not None:
                self.judged.notes.strongest[rows] = settled
            rows = self.service.standing(eps, trial.rows[trial.margin <= 0])

    def _rescale(self, rows: Tensor, eps: float) -> None:
        """With labels alone, the smallest example gives the direction."""
        local, case = self.ledger, self.judged.case
        if not len(rows):
            return
        region, change = case.space.around(local.x[rows], eps), local.example[rows] - local.x[rows]
        change = case.threat.project(change * (eps / local.size[rows, None].clamp(min=1e-30)).to(change), region)
        self.service.offer(rows, case.threat.render(change, region), "rescaled", eps)
