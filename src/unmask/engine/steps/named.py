"""A named attack, which alone decides the figures at each budget of the curve, and the checks on it."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from unmask.attacks import PGD, Attack, CoreV1
from unmask.checks.comparisons import check_more_effort
from unmask.checks.statistics import beats
from unmask.core.effort import QUICK
from unmask.core.log import Log
from unmask.core.needs import BUDGET
from unmask.core.stage import Facts, Need, Needs
from unmask.engine.audit import Audit
from unmask.engine.step import Scope, Step, search
from unmask.engine.steps.checklist import checked_rows
from unmask.errors import OutOfQueries
from unmask.provers.proving import prove
from unmask.targets.base import View
from unmask.targets.model import ModelTarget
from unmask.threats.searches import ASCENT

CHECK_SHARE = 0.2  # of the queries that are left, since the curve comes after the check
CROSS_CHECK_SHARE = 0.9


def _can_run(facts: Facts) -> bool:
    return facts.attack is not None and (facts.has_gradients or getattr(facts.attack, "access", None) != "gradients")


NAMED = Need("a named attack", lambda facts: facts.attack is not None)
RUNNABLE = Need("the gradient that the named attack follows", _can_run)  # without it, the rows stay unevaluated


class WithAttack(Step):
    needs: ClassVar[Needs] = (NAMED, RUNNABLE)

    @property
    def attack(self) -> Attack:
        assert self.audit.attack is not None
        return self.audit.attack


class NamedAttack(WithAttack):
    name = "the named attack"
    scope = Scope.EVERY_SEARCH

    def __post_init__(self) -> None:
        self.through = self.shard
        if self.shard.oracle.access == "gradients" and not self.audit.has_gradients:
            self.through = self.shard.beside(oracle=View(self.shard.oracle, access="scores"))

    def search(self) -> None:
        if self.attack.minimal or self.eps:
            self.shard.log.stages.add(self.attack.name)
            self.attack.run(self.through, self.rows, 0 if self.attack.minimal else self.eps)

    def curve(self) -> None:
        if self.attack.minimal:
            return
        if self.eps:
            self.attack.run(self.through, self.ledger.broken().nonzero()[:, 0], self.eps / 2)
            self.attack.run(self.through, self.rows, 2 * self.eps)
        diameter = self.shard.case.threat.diameter(self.shard.case.space)
        eps = max(2 * self.eps, diameter / 1024)
        while eps < diameter:
            eps = min(2 * eps, diameter)
            self.attack.for_large_budgets().run(self.through, self.rows, eps)


class NamedChecks(WithAttack):
    """Whether a sample of the rows that the named attack left falls to more of it, or to the default searches."""

    name = "checks on the named attack"
    needs = (
        NAMED,
        BUDGET,
        Need(
            "a gradient, if the access is to one",
            lambda facts: facts.has_gradients or facts.access != "gradients" or not facts.suits(ASCENT),
        ),
    )
    scope = Scope.ONE_SHARD

    def follow_up(self) -> None:
        attack, checklist = self.attack, self.shard.result.checklist
        if isinstance(attack, PGD):
            reach = attack.steps * attack.share(self.shard.case.threat.reach)
            if reach < 1:
                message = f"{attack.steps} steps of {attack.step_size:g} cover only {reach:.0%} of the budget."
                checklist.report("weak-attack", message)
        rows = self.shard.sample(self.ledger.standing(self.eps), checked_rows(self.shard))
        self._doubled("more-steps-gain-nothing", "steps", rows)
        self._doubled("more-restarts-gain-nothing", "restarts", rows)
        if len(rows):
            self._by_default(rows)

    def _doubled(self, question: str, setting: str, rows: Tensor) -> None:
        attack, checklist = self.attack, self.shard.result.checklist
        if not hasattr(attack, setting):
            checklist.mark(question, "not applicable", f"{attack.name} has no {setting} to double.")
            return
        # Fresh restarts on the survivors, as many again, make twice as many in all.
        more = replace(attack, **{"steps": 2 * getattr(attack, setting)}) if setting == "steps" else attack
        doubled = self.shard.aside(self.ledger.only(rows), "check")
        more.run(doubled, rows, self.eps)
        check_more_effort(checklist, question, f"Twice the {setting}", len(rows), int(doubled.ledger.broken().sum()))

    def _by_default(self, rows: Tensor) -> None:
        ceiling = self.shard.case.target.meter.ceiling(CHECK_SHARE)
        default = self.shard.aside(self.ledger.only(rows), "check", effort=QUICK, ceiling=ceiling)
        search(self.audit.by_default(), default)
        fallen = default.ledger.broken().nonzero()[:, 0].tolist()
        self.shard.result.missed += fallen
        if beats(len(fallen), 0) or len(fallen) > len(rows) / 4:
            message = (
                f"The default searches break {len(fallen)} of {len(rows)} sampled rows that {self.attack.name} left."
            )
            self.shard.result.checklist.report("weak-attack", message)


def may_cross_check(audit: Audit, target: ModelTarget) -> bool:
    """An endpoint's queries are paid for. Only the frozen recipe, which is made for gates, spends them on this."""
    return not target.traits.remote or isinstance(audit.options.attack, CoreV1)


class CrossCheck(Step):
    """Runs the default searches on every row that a named attack left. The figures stay those of that attack."""

    name = "cross-check by the default searches"
    needs = (Need(NAMED.what, lambda facts: facts.frozen or _can_run(facts)), BUDGET)

    def close(self) -> None:
        shard, result, rows = self.shard, self.shard.result, self.ledger.undecided()
        if not len(rows) or self.audit.diagnosis is None:
            return
        if not may_cross_check(self.audit, shard.case.target):
            result.counts.not_cross_checked += len(rows)
            return
        audit = self.audit.by_default()
        ceiling = shard.case.target.meter.ceiling(CROSS_CHECK_SHARE)
        log = Log(shard.log.announce)
        default = shard.aside(self.ledger.only(rows), "cross-check", effort=audit.effort, log=log, ceiling=ceiling)
        # Beside a named attack the provers run here alone, since their examples must not count.
        proves = self.audit.attack is not None
        try:
            search(audit, default)
            prove(audit.provers, default.beside(ceiling=shard.ceiling, result=result if proves else default.result))
        except OutOfQueries:
            log.note_starved()
        if proves:
            self.ledger.floor = self.ledger.floor.maximum(default.ledger.floor)
        self.ledger.doubt.absorb(default.ledger.doubt, default.ledger.standing(self.eps))
        self.ledger.doubt.say(self.name, "none", default.ledger.broken().nonzero()[:, 0])
        shard.log.absorb(log)
        if log.starved:
            result.counts.not_cross_checked += len(default.ledger.undecided())
        result.missed += default.ledger.broken().nonzero()[:, 0].tolist()
