"""Find claims that beat always guessing the largest class, at a budget that can make all inputs equal."""

from collections.abc import Iterator

from unmask.checks.statistics import exceeds
from unmask.claims.claim import Claim, Doubt, Remark
from unmask.claims.impossible import SMALL_TEST_SIZE
from unmask.claims.vocabulary import facts_of

_REASON = "At L∞ 0.5 every input can become the same grey one, so no model beats always guessing one class."


def above_constant_classifier(claims: list[Claim], doubts: list[Doubt]) -> Iterator[Remark]:
    share, basis = _largest_share(claims)
    for claim in filter(_reaches_grey, claims):
        rows = claim.rows or SMALL_TEST_SIZE
        if exceeds(claim.accuracy, rows, share if claim.searches else max(share, 0.5), rows):
            text = f"{claim.quoted} {claim.beats} {share if claim.metric == 'accuracy' else 1 - share:.1%}, {basis}."
            yield Remark("impossible-robustness", claim, text, _REASON).unless(_doubt(claim, claims, doubts))


def _reaches_grey(claim: Claim) -> bool:
    if claim.family in ("clean", "noise", "transfer") or claim.metric == "success" or claim.restricted:
        return False
    guessed = "norm" in claim.assumed and (claim.family == "certified" or (claim.family == "other" and not claim.rows))
    return claim.norm == "linf" and (claim.eps or 0) >= 0.5 and not guessed


def _largest_share(claims: list[Claim]) -> tuple[float, str]:
    facts = facts_of(claims[0].dataset)
    count = next(filter(None, [*(claim.classes for claim in claims), facts.get("classes")]), None)
    if count is None:
        return 0.5, "from guessing one of two even classes, assumed since their number is not given"
    if count == facts.get("classes") and "largest_share" in facts:
        return facts["largest_share"], "from guessing the largest class"
    return 1 / count, f"from guessing one of {count} even classes"


def _doubt(claim: Claim, claims: list[Claim], doubts: list[Doubt]) -> str:
    facts = facts_of(claim.dataset)
    budgets = [other.eps for other in claims if other.name == claim.name and other.eps]
    if "eps" in claim.assumed or (min(budgets) == 1 and claim.eps_text == "1"):
        return "The budget may not be on inputs in [0, 1]. If it is, give it as a fraction, with --caption or --read."
    if "norm" in claim.assumed and (facts.get("colour") or min(budgets) > 0.2 or max(budgets) >= 1):
        return "The norm was taken to be L∞. Give it with --norm."
    if not facts and not any(other.classes for other in claims):
        return "The inputs were taken to lie in [0, 1]. If they do, give the number of classes with --classes."
    return next((doubt.text for doubt in doubts if doubt.scope in ("all", "scale")), "")
