"""What the usual evaluation would have claimed for a masked model."""

import torch

from unmask.attacks import PGD
from unmask.attacks.runner import Runner
from unmask.core.ledger import Ledger
from unmask.record import Claim, CurvePoint

STOCK = PGD(steps=40, loss="ce")


def stock_claim(runner: Runner, *, runs: bool) -> tuple[Claim, Ledger]:
    """Stock PGD on the unrepaired model, read at its last step as papers do. It crashes where no gradient arrives."""
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    stock = runner.beside("stock", ledger.case.target, ledger.blank())
    rows = torch.arange(len(ledger.x), device=ledger.x.device)
    clean = float((~ledger.clean_wrong[rows]).double().mean())
    curve = [CurvePoint(eps=0, robust_accuracy=clean)]
    for budget in (eps / 2, eps, 2 * eps) if runs and eps else ():
        right = stock.attempt(STOCK, rows, budget, stop_early=False).last_margin > 0
        curve.append(CurvePoint(eps=budget, robust_accuracy=float(right.double().mean())))
    claim = Claim(
        attack=f"PGD, {STOCK.steps} cross-entropy steps of eps/4",
        rows=len(rows),
        clean_accuracy=clean,
        claimed_accuracy=next(point.robust_accuracy for point in curve if point.eps == eps) if runs else None,
        audited_accuracy=0,  # known once the curve has been searched too
        curve=curve if runs else [],
    )
    return claim, stock.ledger
