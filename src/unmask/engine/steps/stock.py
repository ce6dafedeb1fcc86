"""What the usual evaluation, stock PGD on the unrepaired model, would have claimed."""

from unmask.attacks.pgd import STOCK_PGD
from unmask.checks.comparisons import far_more
from unmask.core.needs import GRADIENT_ACCESS
from unmask.engine.step import Scope, Step
from unmask.gradients.proxy_trials import CHEAP
from unmask.record import Claim, CurvePoint
from unmask.threats import searches

STOCK_NAME = f"PGD, {STOCK_PGD.steps} cross-entropy steps of eps/4"
LEAST_ROWS = 5
SHARE = 0.03  # of a shard's passes, that may go on a model which gave no reason for suspicion


class StockClaim(Step):
    """Runs it on every row of a model with a mask or a defence, and else on the rows that were hardest to break."""

    name = "what stock PGD would claim"
    kind = searches.STOCK_PGD
    needs = (GRADIENT_ACCESS,)
    scope = Scope.ONE_SHARD

    def follow_up(self) -> None:
        diagnosis, result = self.audit.diagnosis, self.shard.result
        if diagnosis is None or diagnosis.before is None:
            return
        masked = diagnosis.masked or any(found.code == "masked-gradient" for found in result.checklist.findings)
        if masked or diagnosis.features or self._is_dear():
            result.claim = self._claim(runs=not diagnosis.before.missing)

    def curve(self) -> None:
        audit, result = self.audit, self.shard.result
        by_default = audit.attack is None and audit.deployment is None
        runs = audit.diagnosis is not None and audit.diagnosis.before is not None and not audit.diagnosis.before.missing
        if result.claim is None and by_default and runs and self.eps:
            result.claim = self._least_claim()

    def _is_dear(self) -> bool:
        """Whether the default searches spare the model, which they do only if it has a defence."""
        audit, diagnosis = self.audit, self.audit.diagnosis
        assert diagnosis is not None
        has_cheap_proxy = diagnosis.proxy_leads and diagnosis.proxies[0].work <= CHEAP
        is_dear = has_cheap_proxy or audit.facts.random or audit.facts.needs_company
        return is_dear and audit.attack is None and audit.effort.economises

    def _claim(self, *, runs: bool) -> Claim:
        """Reads the attack at its last step, as papers do, if it `runs` at all."""
        ledger, eps = self.ledger, self.eps
        stock = self.shard.aside(ledger.blank(), "stock", self.audit.in_ordinary_batches.target)
        with_curve = runs and not self._is_dear()
        clean = float((~ledger.clean_wrong).double().mean())
        accuracies = {0.0: clean}
        budgets = (eps / 2, eps, 2 * eps) if with_curve else (eps,)
        for budget in budgets if runs and eps else ():
            right = STOCK_PGD.attempt(stock, ledger.every_row(), budget, stop_early=False).last_margin > 0
            accuracies[budget] = float(right.double().mean())
        if self.audit.attack is None:
            ledger.absorb(stock.ledger)
        curve = [CurvePoint(eps=budget, robust_accuracy=accuracy) for budget, accuracy in accuracies.items()]
        return Claim(
            attack=STOCK_NAME,
            rows=len(ledger.x),
            clean_accuracy=clean,
            claimed_accuracy=accuracies[eps] if runs else None,
            audited_accuracy=0,  # known once the curve has been searched too
            curve=curve if with_curve else [],
        )

    def _least_claim(self) -> Claim | None:
        """Returns a lower bound on its claim, if that is far more than the audit's figure."""
        ledger, meter, total = self.ledger, self.shard.oracle.meter, len(self.ledger.x)
        rows = (ledger.broken() & ~self.shard.notes.fell_at_once).nonzero()[:, 0]
        most = max(LEAST_ROWS, int(SHARE * (meter.forward + meter.backward) / (2 * STOCK_PGD.steps)))
        rows = rows[ledger.size[rows].argsort(descending=True, stable=True)][:most]
        if not far_more(len(rows), total):
            return None
        stock = self.shard.aside(ledger.blank(), "stock", self.audit.in_ordinary_batches.target)
        missed = int((~STOCK_PGD.attempt(stock, rows, self.eps).won).sum())
        if not far_more(missed, total):
            return None
        return Claim(
            attack=STOCK_NAME,
            rows=total,
            clean_accuracy=float((~ledger.clean_wrong).double().mean()),
            claimed_accuracy=(len(ledger.standing(self.eps)) + missed) / total,
            audited_accuracy=0,
            curve=[],
            at_least=True,
        )
