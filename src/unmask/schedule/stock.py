"""What the usual evaluation, stock PGD on the unrepaired model, would have claimed."""

import torch

from unmask.attacks import PGD
from unmask.attacks.runner import Runner
from unmask.checks.comparisons import far_more
from unmask.core.ledger import Ledger
from unmask.record import Claim, CurvePoint
from unmask.targets.base import Target

STOCK = PGD(steps=40, loss="ce")
STOCK_NAME = f"PGD, {STOCK.steps} cross-entropy steps of eps/4"
LEAST_ROWS = 5
SHARE = 0.03  # of a shard's passes, that may go on a model which gave no reason for suspicion


def stock_claim(runner: Runner, target: Target, *, runs: bool, with_curve: bool) -> tuple[Claim, Ledger]:
    """Runs stock PGD on the unrepaired model, if it `runs` at all, and reads it at its last step as papers do."""
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    stock = runner.beside("stock", target, ledger.blank())
    rows = torch.arange(len(ledger.x), device=ledger.x.device)
    clean = float((~ledger.clean_wrong).double().mean())
    curve = [CurvePoint(eps=0, robust_accuracy=clean)]
    for budget in ((eps / 2, eps, 2 * eps) if with_curve else (eps,)) if runs and eps else ():
        right = STOCK.attempt(stock, rows, budget, stop_early=False).last_margin > 0
        curve.append(CurvePoint(eps=budget, robust_accuracy=float(right.double().mean())))
    claim = Claim(
        attack=STOCK_NAME,
        rows=len(rows),
        clean_accuracy=clean,
        claimed_accuracy=next(point.robust_accuracy for point in curve if point.eps == eps) if runs else None,
        audited_accuracy=0,  # known once the curve has been searched too
        curve=curve if runs and with_curve else [],
    )
    return claim, stock.ledger


def least_claim(runner: Runner, target: Target) -> Claim | None:
    """Runs stock PGD on the rows that were hardest to break. Returns its claim if that is far more than the audit's."""
    ledger, meter, eps = runner.ledger, runner.oracle.meter, runner.ledger.case.threat.eps
    broken, total = ledger.broken().nonzero()[:, 0], len(ledger.x)
    # The first, plain searches are no stronger than PGD.
    rows = broken[[ledger.breaker[row] not in ("reach", "tighten") for row in broken.tolist()]]
    most = max(LEAST_ROWS, int(SHARE * (meter.forward + meter.backward) / (2 * STOCK.steps)))
    rows = rows[ledger.size[rows].argsort(descending=True, stable=True)][:most]
    if not far_more(len(rows), total):
        return None
    stock = runner.beside("stock", target, ledger.blank())
    if not far_more(missed := int((~STOCK.attempt(stock, rows, eps).won).sum()), total):
        return None
    return Claim(
        attack=STOCK_NAME,
        rows=total,
        clean_accuracy=float((~ledger.clean_wrong).double().mean()),
        claimed_accuracy=(len(ledger.standing(eps)) + missed) / total,
        audited_accuracy=0,
        curve=[],
        at_least=True,
    )
