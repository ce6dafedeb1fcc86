"""Score one fitted perturbation on the rows that it was not fitted on. Each row gets it once."""

from typing import Any

import torch
from torch import Tensor

from unmask.attacks.universal import Fitted
from unmask.core.case import Case
from unmask.core.doubt import shortfalls
from unmask.core.judge import answers, fooled_share
from unmask.core.ledger import Ledger
from unmask.core.needs import OWN_JUDGE
from unmask.core.shard import ATTACK
from unmask.core.stage import Need
from unmask.engine.step import Scope, Step
from unmask.threats.searches import UNIVERSAL
from unmask.threats.universal import Universal

FRESH_LANDINGS = 10
NAME = "universal"
REACH = 0.5  # of the usual drop in the margin


def codes_of(case: Case[Any], fitted: Fitted, eps: float, rows: int, shard: object, draw: int = 0) -> Tensor:
    """A code for each row of a shard. A random landing depends on nothing but the row and the `draw`."""
    generator, threat = case.generator(shard, "landing", draw), case.threat
    codes: Tensor = threat.code(
        fitted.perturbation, threat.landings(fitted.choice, rows, eps, case.space, generator), eps
    )
    return codes


def fooled_by(ledger: Ledger, codes: Tensor, rows: Tensor) -> Tensor:
    """Which of these rows their codes fool, on one draw."""
    case, (labels, goals) = ledger.case, ledger.aim(rows)
    examples = case.threat.decode(codes[rows], ledger.x[rows], case.space)
    return fooled_share(case.target, answers(case.target, examples, labels, 1), labels, goals) > 0


class UniversalPerturbation(Step):
    name = "one perturbation for all rows"
    kind = UNIVERSAL
    option = "universal"
    needs = (
        OWN_JUDGE,
        Need(
            "scores or a surrogate",
            lambda facts: facts.access != "labels" or "surrogate" in facts.asked,
            lambda _: "labels alone cannot guide it",
        ),
        Need("PNG uploads", lambda facts: not facts.jpeg_uploads, lambda _: "each JPEG file would alter it"),
    )
    scope = Scope.EVERY_SEARCH

    def __post_init__(self) -> None:
        self.fits = self.audit.universal

    def search(self) -> None:
        self.ledger.forget_examples()  # those of an earlier round, under another cap, are of another fit
        at_budget = self.ledger.blank()  # so that the evidence has the one perturbation for every broken row
        self.shard.notes.preferred = at_budget
        self._offer(at_budget, self.rows, self.eps)
        self.ledger.absorb(at_budget)

    def follow_up(self) -> None:
        if self.fits is not None:
            self.shard.result.checklist.add(self.fits.checklist)

    def curve(self) -> None:
        if self.fits is None:
            return
        self._offer(self.ledger, self.rows[self.ledger.broken()[self.rows]], self.eps / 2)
        beyond = self.fits.beyond[self.shard.positions].nonzero()[:, 0]
        self._offer(self.ledger, self.ledger.standing(self.eps, beyond), 2 * self.eps)
        threat = self.shard.case.threat
        if isinstance(threat, Universal) and threat.lands_at_random and len(self.rows) and self.eps:
            draws = range(1, 1 + FRESH_LANDINGS)
            fooled = [fooled_by(self.ledger, self._codes(self.eps, draw), self.rows) for draw in draws]
            self.shard.result.arrays.shares_fooled = torch.stack(fooled).double().mean(0).cpu().numpy()

    def settle(self) -> None:
        """Another fit breaks other rows, so the reach is wide, and a row is judged by what the fit does to most."""
        shard, rows = self.shard, self.ledger.standing(self.eps, self.rows)
        if self.fits is None or self.eps not in self.fits.by_budget or not len(rows):
            return
        if not self.audit.has_gradients or self.audit.facts.has_stand_in:
            self.ledger.doubt.say(self.name, "untested stand-in" if self.audit.has_gradients else "queries", rows)
            return
        with shard.if_affordable():
            left = shard.margins(shard.oracle, shard.oracle.scores(self.ledger.inputs_of(self._codes(self.eps, 0))))
            usual_drop = (shard.clean_margins - left)[self.rows].median()
            self.ledger.doubt.say(self.name, "gradient", rows, shortfalls(left[rows] + usual_drop, left[rows]), REACH)

    def _offer(self, ledger: Ledger, rows: Tensor, eps: float) -> None:
        if self.fits is None or eps not in self.fits.by_budget or not len(rows):
            return
        with self.shard.aside(ledger, ATTACK).logged(NAME, "labels", {}, eps, len(rows)):
            ledger.offer(rows, self._codes(eps, 0)[rows], NAME)
            ledger.charge(rows, 1)

    def _codes(self, eps: float, draw: int) -> Tensor:
        assert self.fits is not None
        return codes_of(self.shard.case, self.fits.by_budget[eps], eps, len(self.ledger.x), self.shard.key[0], draw)
