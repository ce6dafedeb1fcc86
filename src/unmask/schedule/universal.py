"""Fit one perturbation on some rows, and score it on the others.

The fit is stochastic ascent on batches of rows, after Shafahi, Najibi, Xu, Dickerson, Davis and Goldstein (2020). A
row that is already fooled stops pulling. A patch is fitted through fresh landings, as by Brown et al. (2017).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.ascent import cosine
from unmask.attacks.runner import Runner
from unmask.core.case import Case
from unmask.core.judge import answers, fooled_share
from unmask.core.ledger import Ledger
from unmask.core.results import SearchCounts, ShardResult
from unmask.errors import InputError
from unmask.gradients.sound import Sound
from unmask.gradients.views import Transferred
from unmask.options import Options
from unmask.schedule.adversary import Adversary
from unmask.schedule.base import Schedule
from unmask.targets.base import Target, View
from unmask.threats.universal import Universal

STEPS = {"quick": 60, "standard": 200, "thorough": 1000}
BATCH, LARGE_BATCH = 64, 16
MORE_BY_SCORES = 6  # times the steps
SCOUTING_STEPS = 6  # for each place that a patch may have
MOMENTUM = 0.7
FRESH_LANDINGS = 10


class Fitted(NamedTuple):
    perturbation: Tensor
    choice: Tensor  # of a landing


@dataclass
class Fit:
    """The ascent on the rows of `ledger` that the model gets right."""

    threat: Universal[Any]
    ledger: Ledger
    oracle: Target
    generator: torch.Generator

    def __post_init__(self) -> None:
        self.space, self.rows = self.ledger.case.space, self.ledger.standing(0)
        self.by_scores = self.oracle.access != "gradients"

    def best(self, eps: float, steps: int) -> Fitted:
        """A short fit for each landing that may be chosen, longer ones for the best, and the whole for one."""
        tried = [Fitted(self.threat.blank(self.space), choice) for choice in self.threat.choices(eps, self.space)]
        for length, kept in ((SCOUTING_STEPS, 3), (steps // 5, 1)) if len(tried) > 1 else ():
            tried = [self.ascend(own, eps, length) for own in tried]
            tried = sorted(tried, key=lambda own: -self._worth(own, eps))[:kept]
        return self.ascend(tried[0], eps, steps)

    def ascend(self, start: Fitted, eps: float, steps: int) -> Fitted:
        perturbation, mean = start.perturbation, torch.zeros_like(start.perturbation)
        count = LARGE_BATCH if self.oracle.large else BATCH
        for step in range(steps := steps * (MORE_BY_SCORES if self.by_scores else 1)):
            rows = self.rows[torch.randint(len(self.rows), (count,), generator=self.generator, device=mean.device)]
            landings = self.threat.landings(start.choice, count, eps, self.space, self.generator)
            gradient = self._gradient(perturbation.expand(count, -1), landings, rows, eps).nan_to_num(0, 0, 0)
            mean = (0.95 if self.by_scores else MOMENTUM) * mean + F.normalize(
                gradient.mean(0, keepdim=True), eps=1e-30
            )
            share = cosine(0.3, 0.02, step, steps) / (3 if self.by_scores else 1)
            perturbation = self.threat.stepped(perturbation, mean, share, eps, self.space)
        return Fitted(perturbation, start.choice)

    def _gradient(self, each: Tensor, landings: Tensor, rows: Tensor, eps: float) -> Tensor:
        def changed(perturbations: Tensor) -> Tensor:
            return self.threat.applied(perturbations, landings, self.ledger.x[rows], eps, self.space)

        if self.by_scores:
            noise = torch.empty_like(each).bernoulli_(generator=self.generator).mul(2).sub(1)
            size = self.threat.noise(eps, self.space)
            ahead, behind = (
                self._loss(self.oracle.scores(changed(each + sign * size * noise)), rows) for sign in (1, -1)
            )
            return (ahead - behind).to(noise)[:, None] * noise
        with torch.enable_grad():
            x = changed(leaf := each.clone().requires_grad_())
        gradient = self.oracle.gradient(x.detach(), lambda scores, _, part: self._loss(scores, rows[part]))[2]
        return torch.autograd.grad(x, leaf, gradient.nan_to_num(0, 0, 0))[0]

    def _loss(self, scores: Tensor, rows: Tensor) -> Tensor:
        labels, goals = self.ledger.aim(rows)
        margins = self.oracle.criterion.margin(self.oracle.attacker_scores(scores, labels), labels, goals)
        scale = max(self.oracle.typical_gap / 4, 1e-12)
        return -(2 + margins / scale).clamp(min=0).log1p()  # rows that are far from falling pull less too

    def _worth(self, fitted: Fitted, eps: float) -> float:
        x = self.ledger.x[rows := self.rows[: 2 * (LARGE_BATCH if self.oracle.large else BATCH)]]
        each, landings = fitted.perturbation.expand(len(x), -1), fitted.choice.expand(len(x), -1)
        return float(
            self._loss(self.oracle.scores(self.threat.applied(each, landings, x, eps, self.space)), rows).nanmean()
        )


@dataclass(kw_only=True)
class UniversalSchedule(Schedule):
    """Gives each row the fitted perturbation, once."""

    fitted: dict[float, Fitted]  # by budget

    def at_budget(self) -> None:
        self.preferred = self.ledger.blank()  # so that the evidence has the one perturbation for every broken row
        self._offer(self.preferred, self.rows, self.eps)
        self.ledger.absorb(self.preferred)

    def curve(self) -> None:
        self._offer(self.ledger, self.rows[self.ledger.broken()[self.rows]], self.eps / 2)
        self._offer(self.ledger, self.ledger.standing(self.eps, self.rows), 2 * self.eps)

    def _offer(self, ledger: Ledger, rows: Tensor, eps: float) -> None:
        if eps in self.fitted and len(rows):
            with self.runner.beside("attack", ledger=ledger).logged("universal", "labels", {}, eps, len(rows)):
                ledger.offer(rows, self.codes(eps, 0)[rows], "universal")
                ledger.charge(rows, 1)

    def codes(self, eps: float, draw: int) -> Tensor:
        """A code for each row of the shard. A random landing depends on nothing but the row and the `draw`."""
        threat = self.threat
        assert isinstance(threat, Universal)
        generator, (perturbation, choice) = self.case.generator(self.runner.key[0], "landing", draw), self.fitted[eps]
        return threat.code(
            perturbation, threat.landings(choice, len(self.ledger.x), eps, self.case.space, generator), eps
        )

    def record(self, result: ShardResult) -> None:
        """Adds the share of further landings on which each right row is fooled."""
        threat = self.threat
        assert isinstance(threat, Universal)
        if threat.lands_at_random and len(rows := self.rows) and self.eps:
            target, labels, shares = self.case.target, self.ledger.labels[rows], []
            for draw in range(1, 1 + FRESH_LANDINGS):
                examples = threat.decode(self.codes(self.eps, draw)[rows], self.ledger.x[rows], self.case.space)
                shares.append(fooled_share(target, answers(target, examples, labels, 1), labels))
            result.arrays["shares fooled"] = torch.stack(shares).mean(0).cpu().numpy()


class UniversalAdversary(Adversary):
    """Diagnoses the model and fits the perturbation on the rows of `fitting`. It searches none of its own rows."""

    def __init__(self, case: Case[Any], options: Options, fitting: Adversary) -> None:
        super().__init__(case, options, fitting.surrogate)
        if case.target.access == "labels" and fitting.surrogate is None:
            raise InputError("labels alone cannot guide a universal perturbation: give scores, or a surrogate")
        self.fitting, self.fitted, self.diagnosis = fitting, dict[float, Fitted](), None

    def diagnose(self, x: Tensor, labels: Tensor, known: Sound | None = None) -> None:
        fitting, case, threat = self.fitting, self.fitting.case, self.case.threat
        assert isinstance(threat, Universal)
        ledger = Ledger.opened(case, slice(0, len(case.labels)))
        if not len(rows := ledger.standing(0)):
            raise InputError("the model is wrong on every row that the perturbation is to be fitted on: give more rows")
        fitting.diagnose(ledger.x[rows[:BATCH]], ledger.labels[rows[:BATCH]])
        assert fitting.diagnosis is not None
        oracle = fitting.diagnosis.oracle
        if not fitting.has_gradients:
            oracle = (
                View(oracle, access="scores") if fitting.surrogate is None else Transferred(oracle, fitting.surrogate)
            )
        if (
            case.goals is not None
            and (aimed := ledger.blank(torch.as_tensor(case.goals, device=case.device))).open.any()
        ):
            ledger = aimed
        fit, steps = Fit(threat, ledger, oracle, case.generator("universal")), STEPS[self.options.effort]
        if threat.eps:
            self.fitted[threat.eps] = fit.best(threat.eps, steps)
            for eps in (threat.eps / 2, 2 * threat.eps):
                self.fitted[eps] = fit.ascend(self.fitted[threat.eps], eps, steps // 4)
        self.diagnosis = replace(fitting.diagnosis, oracle=self.case.target, proxies=[], traced=False)
        self.arithmetic = fitting.arithmetic

    def search(self, runner: Runner, ceiling: float = math.inf, counts: SearchCounts | None = None) -> list[Schedule]:
        (schedule := UniversalSchedule(runner, self.preset, fitted=self.fitted)).at_budget()
        return [schedule]

    def cap_is_tight(self, rows: int) -> bool:
        return False

    def use_supplied(self, runner: Runner, checklist: object) -> None:
        """The fit has used them."""

    def follow_surrogate(self, runner: Runner, ledger: Ledger) -> None:
        """The fit has used it."""
