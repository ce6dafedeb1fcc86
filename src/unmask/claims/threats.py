"""Fill in the norms and the scale of budgets that a table takes for granted, and compare budgets."""

import math
from dataclasses import replace

from unmask.claims.claim import Claim
from unmask.claims.vocabulary import facts_of

SAME_BUDGET = 0.035  # 0.031 and 0.032 both stand for 8/255


def same_threat(first: Claim, second: Claim) -> bool:
    if first.eps is None or second.eps is None:
        return first.norm == second.norm and first.eps == second.eps
    return first.norm == second.norm and math.isclose(first.eps, second.eps, rel_tol=SAME_BUDGET)


def larger_budget(first: Claim, second: Claim) -> bool:
    if first.eps is None or second.eps is None:
        return False
    return first.norm == second.norm and first.eps > second.eps and not same_threat(first, second)


def completed(claims: list[Claim], notes: list[str]) -> list[Claim]:
    """One model's claims, each with a norm, and with budgets on inputs in [0, 1]."""
    colour = bool(facts_of(claims[0].dataset).get("colour"))
    return _scaled([_with_norm(claim, claims, notes, colour=colour) for claim in claims], notes, colour=colour)


def _with_norm(claim: Claim, claims: list[Claim], notes: list[str], *, colour: bool) -> Claim:
    if claim.family in ("clean", "minimum-norm") or claim.norm:
        return claim
    # On colour images 0.5 is the customary L2 budget, and an absurd one under L∞, unless a sweep leads up to it.
    sweep = any(other.eps and other.eps > 0.07 and not math.isclose(other.eps, 0.5, rel_tol=0.01) for other in claims)
    norm = "l2" if colour and claim.eps and claim.eps > 0.07 and "255" not in claim.eps_text and not sweep else "linf"
    if claim.eps is not None:
        notes.append(f"Budgets with no norm were read as {norm}{f' on {claim.dataset}' if claim.dataset else ''}.")
    return replace(claim, norm=norm)


def _scaled(claims: list[Claim], notes: list[str], *, colour: bool) -> list[Claim]:
    unscaled = {own: own.eps for own in claims if own.norm == "linf" and own.eps and "/" not in own.eps_text}
    if not any(eps > 1 or (eps == 1 and colour) for eps in unscaled.values()):
        return claims
    if min(unscaled.values()) < 0.25:  # a sweep from 0.1 to 2 is on a scale of its own, and keeps its order
        return [replace(claim, assumed=claim.assumed | {"eps"}) for claim in claims]
    notes.append("L∞ budgets above 1, and those beside them, were read as levels of 255.")
    return [replace(own, eps=unscaled[own] / 255) if own in unscaled else own for own in claims]
