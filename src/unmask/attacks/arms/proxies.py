"""Ascents for the largest lead of a wrong class on a proxy, whose points the whole model judges on the way.

A random model's own gradient is searched in this way too, since no single answer of it shows that a point has won.
"""

from dataclasses import replace

import torch
from torch import Tensor

from unmask.attacks.arms.base import Arm, Evidence
from unmask.attacks.arms.goal import Gauge, Wanted
from unmask.attacks.batch import Trial
from unmask.attacks.calls import Steps
from unmask.attacks.lead import LeadAscent
from unmask.attacks.smoothing import JITTER, SOFT
from unmask.core.shard import Shard
from unmask.core.stage import Through
from unmask.threats.searches import ASCENT, IN_A_BALL

RANKED, RANKING_STEPS = 9, 8  # the wrong classes that get a short ascent
FURTHER_RIVALS = 2  # in the floor, where no draws are paid for. A vote's margin may not move until the row falls
RANKING_TRY = 2  # the two before it head for the runner-up, and for any class


class OnProxy(Arm):
    kind = ASCENT
    through = (Through.PROXY,)
    gauge = Gauge.JUDGED_MARGIN
    evidence = Evidence.PLAIN

    def length(self, tries: int) -> int:
        steps = self.shard.effort.lead_steps
        return steps if self.goal.wanted is Wanted.BUDGET else steps // 2

    def ascent(self, steps: int, *, soften: float = 0, jitter: float = 0) -> LeadAscent:
        """The judge gets about half as much work as the ascent."""
        every = max(1, steps // 2)
        if not self.shard.case.target.random:
            every = min(every, max(2, round(0.7 / self.route.work)))
        momentum = 0.85 if self.shard.oracle.random else 0.7
        return LeadAscent(
            through=self.route.name, steps=steps, every=every, momentum=momentum, soften=soften, jitter=jitter
        )

    def judged(
        self, search: LeadAscent, shard: Shard, rows: Tensor, rivals: Tensor | None = None, start: Tensor | None = None
    ) -> Steps[Trial]:
        """Runs the ascent, and gives its last points the margins that the whole model has there."""
        trial = yield from search.stepwise(shard, rows, self.goal.eps, rivals, start)
        whole, stands = self.route.whole, ~trial.won
        assert whole is not None
        margins = torch.zeros_like(trial.margin)
        if stands.any():
            labels, goals = shard.ledger.aim(rows[stands])
            scores = whole.attacker_scores(whole.scores(self.inputs(trial[stands])), labels)
            margins[stands] = whole.criterion.margin(scores, labels, goals).to(margins).nan_to_num(1e30, 1e30, -1e30)
        return replace(trial, margin=margins)

    def inputs(self, trial: Trial) -> Tensor:
        case = self.shard.case
        return case.threat.decode(trial.point, self.shard.ledger.x[trial.rows], case.space)


class Leads(OnProxy):
    """Each try heads for another wrong class, in the order that short ascents on the proxy give them."""

    name = "lead on a proxy"
    serves = (Wanted.BUDGET, Wanted.CURVE)
    precedes_proofs = True
    insists = True

    def __post_init__(self) -> None:
        self.ranked: Tensor | None = None

    def opening(self, rows: Tensor) -> Tensor:
        return rows

    def floor(self) -> int:
        if self.goal.wanted is not Wanted.BUDGET:
            return 2
        return self.shard.effort.lead_tries + (0 if self.shard.oracle.random else FURTHER_RIVALS)

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial | None]:
        shard, is_targeted = self.shard, self.shard.ledger.goals is not None
        if tries == 1:
            return (yield from self.judged(self.ascent(length), shard, rows))
        if tries == RANKING_TRY and not is_targeted:
            yield from self._rank_rivals(rows)
            rows = shard.ledger.standing(self.goal.eps, rows)
        if not len(rows):
            return None
        ranked = shard.rivals if self.ranked is None else self.ranked
        rivals = None if is_targeted else ranked[rows, max(0, tries - RANKING_TRY) % ranked.shape[1]]
        jitter = {0: 0, RANKING_TRY: JITTER / 3}.get(tries, JITTER)
        return (yield from self.judged(self.ascent(length, soften=SOFT, jitter=jitter), shard, rows, rivals))

    def _rank_rivals(self, rows: Tensor) -> Steps[None]:
        shard, view = self.shard, self.shard.oracle
        if self.ranked is None:
            self.ranked = shard.rivals[:, :RANKED].clone()
        count = self.ranked.shape[1]
        if count == 1 or self.goal.wanted is not Wanted.BUDGET:
            return
        lanes, rivals = rows.repeat(count), self.ranked[rows].T.flatten()
        search = replace(self.ascent(RANKING_STEPS, soften=SOFT), every=RANKING_STEPS, momentum=0.5)
        trial = yield from search.stepwise(shard, lanes, self.goal.eps, rivals)
        scores, right = view.criterion.as_classes(view.scores(self.inputs(trial)), shard.ledger.labels[lanes])
        leads = (scores.gather(1, rivals[:, None]) - scores.gather(1, right[:, None])).view(count, -1).T
        self.ranked[rows] = self.ranked[rows].gather(1, leads.nan_to_num(-torch.inf).argsort(dim=1, descending=True))


class LeadFromClosest(OnProxy):
    """Ascends again from a row's best point: on a random view with more draws of it, and else with jitter."""

    name = "lead from the closest point"
    kind = IN_A_BALL
    refines = True

    def search(self, rows: Tensor, tries: int, length: int) -> Steps[Trial]:
        steadier = self.route.steadier
        search = self.ascent(length, soften=SOFT / 2, jitter=0.5 if steadier is None else 0)
        return self.judged(search, steadier or self.shard, rows, start=self.goal.closest_start(self.gauge, rows))
