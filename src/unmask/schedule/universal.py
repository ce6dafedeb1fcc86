"""Fit one perturbation on some rows, and score it on the others. A cap shortens the fit, and not the scoring."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.attacks.runner import Runner
from unmask.attacks.universal import BATCH, Fit, Fitted
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_order
from unmask.core.case import Case
from unmask.core.judge import DRAWS, answers, fooled_share
from unmask.core.ledger import Ledger
from unmask.core.results import SearchCounts, ShardResult
from unmask.criteria.values import Bound
from unmask.errors import InputError, OutOfQueries
from unmask.gradients.diagnosis import Diagnosis
from unmask.gradients.sound import Sound
from unmask.options import Options
from unmask.record import Finding
from unmask.schedule.adversary import Adversary
from unmask.schedule.base import Schedule
from unmask.targets.base import Meter, View
from unmask.threats.universal import Universal

STEPS = {"quick": 60, "standard": 200, "thorough": 1000}
FRESH_LANDINGS = 10
SCORING_QUERIES = 8  # for each row and each set of goals: its clean answer, and its examples as the judge sees them
# Of the queries that are then spare: for the fitted rows' clean answers, the diagnosis and the fit at the budget.
ROWS_SHARE, DIAGNOSIS_SHARE, BUDGET_SHARE = 0.2, 0.7, 0.8
NAME = "universal"


@contextmanager
def _spending_at_most(meter: Meter, queries: float) -> Iterator[None]:
    if meter.limit is None:
        yield
        return
    spent = 0, 0
    try:
        with meter.from_zero(int(queries), meter.log):
            try:
                yield
            finally:
                spent = meter.forward, meter.backward
    finally:
        meter.charge(*spent)


def _codes(case: Case[Any], fitted: Fitted, eps: float, rows: int, shard: object, draw: int = 0) -> Tensor:
    """A code for each row of a shard. A random landing depends on nothing but the row and the `draw`."""
    generator, threat = case.generator(shard, "landing", draw), case.threat
    codes: Tensor = threat.code(
        fitted.perturbation, threat.landings(fitted.choice, rows, eps, case.space, generator), eps
    )
    return codes


def _fooled(ledger: Ledger, codes: Tensor, rows: Tensor) -> Tensor:
    """Which of these rows their codes fool, on one draw."""
    case, (labels, goals) = ledger.case, ledger.aim(rows)
    examples = case.threat.decode(codes[rows], ledger.x[rows], case.space)
    return fooled_share(case.target, answers(case.target, examples, labels, 1), labels, goals) > 0


@dataclass(kw_only=True)
class UniversalSchedule(Schedule):
    """Gives each row the fitted perturbation, once."""

    fitted: dict[float, Fitted]  # by budget
    beyond: Tensor  # the shard's rows that the point at twice the budget may add
    doubts: list[Finding]

    def at_budget(self) -> None:
        self.ledger.forget_examples()  # those of an earlier round, under another cap, are of another fit
        self.preferred = self.ledger.blank()  # so that the evidence has the one perturbation for every broken row
        self._offer(self.preferred, self.rows, self.eps)
        self.ledger.absorb(self.preferred)

    def curve(self) -> None:
        self._offer(self.ledger, self.rows[self.ledger.broken()[self.rows]], self.eps / 2)
        self._offer(self.ledger, self.ledger.standing(self.eps, self.beyond), 2 * self.eps)

    def findings(self) -> list[Finding]:
        return self.doubts

    def record(self, result: ShardResult) -> None:
        """Adds the share of further landings on which each right row is fooled."""
        assert isinstance(self.threat, Universal)
        if self.threat.lands_at_random and len(self.rows) and self.eps:
            draws = range(1, 1 + FRESH_LANDINGS)
            fooled = [_fooled(self.ledger, self._codes(self.eps, draw), self.rows) for draw in draws]
            result.arrays["shares fooled"] = torch.stack(fooled).double().mean(0).cpu().numpy()

    def _offer(self, ledger: Ledger, rows: Tensor, eps: float) -> None:
        if eps in self.fitted and len(rows):
            with self.runner.beside("attack", ledger=ledger).logged(NAME, "labels", {}, eps, len(rows)):
                ledger.offer(rows, self._codes(eps, 0)[rows], NAME)
                ledger.charge(rows, 1)

    def _codes(self, eps: float, draw: int) -> Tensor:
        return _codes(self.case, self.fitted[eps], eps, len(self.ledger.x), self.runner.key[0], draw)


class UniversalAdversary(Adversary):
    """Diagnoses the model and fits the perturbation on the rows of `fitting`. It searches none of its own rows."""

    def __init__(self, case: Case[Any], options: Options, fitting: Adversary) -> None:
        super().__init__(case, options, fitting.surrogate)
        if case.target.access == "labels" and fitting.surrogate is None:
            raise InputError("labels alone cannot guide a universal perturbation: give scores, or a surrogate")
        self.fitting, self.fitted, self.diagnosis = fitting, dict[float, Fitted](), None
        self.beyond = torch.zeros(len(case.labels), dtype=torch.bool, device=case.device)
        self.sheet = Checklist()  # about the fit

    def diagnose(self, x: Tensor, labels: Tensor, known: Sound | None = None) -> None:
        ledger, goals = self._rows_to_fit()
        diagnosis = self._diagnosed(ledger)
        if self.case.threat.eps:
            aimed = ledger.blank(goals)
            self._fit(self._fits(aimed if aimed.open.any() else ledger, diagnosis))
        self.diagnosis = replace(diagnosis, oracle=self.case.target, proxies=[], traced=False)
        self.arithmetic = self.fitting.arithmetic

    def search(self, runner: Runner, ceiling: float = math.inf, counts: SearchCounts | None = None) -> list[Schedule]:
        beyond = self.beyond[self.case.shards()[runner.key[0]]].nonzero()[:, 0]
        schedule = UniversalSchedule(runner, self.preset, fitted=self.fitted, beyond=beyond, doubts=self.sheet.findings)
        schedule.at_budget()
        return [schedule]

    def cap_is_tight(self, rows: int) -> bool:
        return False

    def use_supplied(self, runner: Runner, checklist: Checklist | None) -> None:
        """The fit has used them."""
        if checklist is not None:
            checklist.add(self.sheet)

    def follow_surrogate(self, runner: Runner, ledger: Ledger) -> None:
        """The fit has used it."""

    def _spare_queries(self) -> float:
        """Those that are left once every row can be scored."""
        target, threat = self.case.target, self.case.threat
        assert isinstance(threat, Universal)
        ledgers = 1 if self.case.goals is None else 2
        if isinstance(target.criterion, Bound):
            ledgers += len(target.criterion.parts(target.reader.classes))
        each = SCORING_QUERIES * ledgers * (DRAWS if target.random else 1)
        each += FRESH_LANDINGS if threat.lands_at_random else 0
        left = target.meter.ceiling() - target.meter.forward
        return max(left / 10, left - each * target.rows_sent(len(self.case.labels)))

    def _rows_to_fit(self) -> tuple[Ledger, Tensor | None]:
        """As many of the rows as a share of any cap affords, and their goals."""
        case = self.fitting.case
        each = case.target.query_cost * (DRAWS if case.target.random else 1)
        count = int(min(len(case.labels), max(2, ROWS_SHARE * self._spare_queries() / each)))
        if count < min(len(case.labels), BATCH):
            self.sheet.report("low-effort", f"max_queries let the fit see only {count} of its {len(case.labels)} rows.")
        positions = np.linspace(0, len(case.labels) - 1, count).round().astype(int)
        ledger = Ledger.opened(case, positions)
        if not ledger.open.any():
            raise InputError("the model is wrong on every row that the perturbation is to be fitted on: give more rows")
        return ledger, None if case.goals is None else torch.as_tensor(case.goals[positions], device=case.device)

    def _diagnosed(self, ledger: Ledger) -> Diagnosis:
        """Where the cap does not cover the diagnosis, the fit follows the gradient as it is."""
        fitting, meter, rows = self.fitting, self.case.target.meter, ledger.standing(0)[:BATCH]
        with suppress(OutOfQueries), _spending_at_most(meter, DIAGNOSIS_SHARE * self._spare_queries()):
            fitting.diagnose(ledger.x[rows], ledger.labels[rows])
        if fitting.diagnosis is not None:
            return fitting.diagnosis
        self.sheet.report("low-effort", "max_queries did not cover the diagnosis, so a hidden gradient would not show.")
        return Diagnosis(fitting.case.target)

    def _fits(self, ledger: Ledger, diagnosis: Diagnosis) -> list[Fit]:
        """The model's own fit, unless it gives only labels, and then those of any proxies and surrogate."""
        case, threat, oracle = self.fitting.case, self.case.threat, diagnosis.oracle
        assert isinstance(threat, Universal)
        if diagnosis.after is not None and diagnosis.after.missing:
            oracle = View(oracle, access="scores")
        fits = [] if oracle.access == "labels" else [Fit(threat, ledger, oracle, case.generator(NAME))]
        for number, tried in enumerate(diagnosis.proxies):
            if not tried.is_own:
                fits.append(Fit(threat, ledger, tried.view, case.generator(NAME, "proxy", number)))
        if self.surrogate is not None:
            fits.append(Fit(threat, ledger, self.surrogate, case.generator(NAME, "surrogate")))
        return fits

    def _fit(self, fits: list[Fit]) -> None:
        eps, steps = self.case.threat.eps, STEPS[self.options.effort]
        metered, candidates = sum(fit.oracle is not self.surrogate for fit in fits), list[Fitted]()
        for done, fit in enumerate(fits):
            candidates.append(fit.best(eps, steps, self._allowance(fit, BUDGET_SHARE / max(1, metered - done))))
        if (followed := candidates[0].slopes) < fits[0].least_slopes:
            message = f"max_queries let the fit follow {followed} slopes; a verdict needs {fits[0].least_slopes}."
            self.sheet.report("low-effort", message)
        winner = self._winner(fits, candidates)
        fit, self.fitted[eps] = fits[winner], candidates[winner]
        for budget, share in ((2 * eps, 0.4), (eps / 2, 0.5)):
            further = fit.ascend(self.fitted[eps], budget, steps // 4, self._allowance(fit, share))
            if further.slopes:
                self.fitted[budget] = further
        if 2 * eps in self.fitted and self._spare_queries() > 3 * self.case.target.rows_sent(len(self.beyond)):
            self.beyond = self._added_beyond()

    def _allowance(self, fit: Fit, share: float) -> float:
        return math.inf if fit.oracle is self.surrogate else share * self._spare_queries()

    def _winner(self, fits: list[Fit], candidates: list[Fitted]) -> int:
        """The candidate that fools the model itself on most of the fitted rows."""
        if len(fits) == 1:
            return 0
        ledger, eps = fits[0].ledger, self.case.threat.eps
        scored = ledger.blank(ledger.goals, replace(ledger.case, threat=self.case.threat))
        if not len(rows := fits[0].spread_rows(self._spare_queries() / len(fits))):
            return len(fits) - 1  # a surrogate's fit is the only one that so tight a cap has not cut short
        codes = (_codes(self.case, fitted, eps, len(ledger.x), "fit") for fitted in candidates)
        fooled = [_fooled(scored, each, rows).tolist() for each in codes]
        if self.surrogate is not None and not fits[0].by_scores:
            direct = Result("the target's own fit", max(fooled[:-1], key=sum))
            transferred = Result("the surrogate's", fooled[-1])
            check_order(self.sheet, "gradients-beat-transfer", "gradients-outdone", direct, transferred)
        return fooled.index(max(fooled, key=sum))

    def _added_beyond(self) -> Tensor:
        """The rows to add at twice the budget, so that the point there counts as many as one perturbation fools.

        A row that is broken within the budget stays so on the curve. So for each of those that the larger perturbation
        misses, one of the rows that it gains is left out.
        """
        case, eps, fooled = self.case, self.case.threat.eps, list[Tensor]()
        for index, shard in enumerate(case.shards()):
            x, labels = case.inputs[shard], torch.as_tensor(case.labels[shard], device=case.device)
            wrong = fooled_share(case.target, answers(case.target, x, labels, 1), labels) > 0
            ledger, rows = Ledger(case, x, labels, wrong), torch.arange(len(x), device=case.device)
            codes = (_codes(case, self.fitted[budget], budget, len(x), index) for budget in (eps, 2 * eps))
            fooled.append(torch.stack([_fooled(ledger, each, rows) & ledger.open for each in codes]))
        within, larger = torch.cat(fooled, 1)
        gained, missed = larger & ~within, int((within & ~larger).sum())
        return torch.logical_and(gained, gained.cumsum(0) > missed)
