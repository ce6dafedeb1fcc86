"""Find pairs of claims about one defence on one data set that cannot both hold, or should not."""

import math
from collections.abc import Callable, Iterator
from itertools import permutations

from unmask.checks.statistics import exceeds
from unmask.claims.reading import Claim, Remark, least_accurate
from unmask.claims.vocabulary import BLACK_BOX, WHITE_BOX, mentions

SAME_BUDGET = 0.03  # 0.031 and 0.032 both stand for 8/255


def same_budget(first: float | None, second: float | None) -> bool:
    return first == second if first is None or second is None else math.isclose(first, second, rel_tol=SAME_BUDGET)


def _same_threat(high: Claim, low: Claim) -> bool:
    return high.norm == low.norm and same_budget(high.eps, low.eps)


def _larger_budget(high: Claim, low: Claim) -> bool:
    if high.eps is None or low.eps is None:
        return False
    return high.norm == low.norm and high.eps > low.eps and not same_budget(high.eps, low.eps)


def _within_certificate(certified: Claim, claim: Claim) -> bool:
    within_budget = _same_threat(certified, claim) or _larger_budget(certified, claim)
    return claim.family == "clean" or (claim.family != "certified" and within_budget)


def _untargeted(claim: Claim) -> bool:
    return not mentions("(?<!multi )targeted", claim.attack)


def _iterative(claim: Claim) -> bool:
    one_step = claim.steps == 1 or (claim.family == "adaptive" and mentions("fgsm", claim.name))
    return claim.family in ("iterative", "ensemble", "adaptive") and _untargeted(claim) and not one_step


# By finding code: when a claim `high` should not be significantly more accurate than a claim `low`, and why.
RULES: dict[str, tuple[Callable[[Claim, Claim], bool], str]] = {
    "attack-raises-accuracy": (
        lambda high, low: low.family == "clean" and high.family not in ("clean", "certified"),
        "An attacker may leave an input as it is, so a working attack cannot raise accuracy.",
    ),
    "iterative-weaker-than-single-step": (
        lambda high, low: _iterative(high) and low.family == "single-step" and _same_threat(high, low),
        "Many steps can reach whatever one step can, so they do worse only when the gradient misleads.",
    ),
    "accuracy-rises-with-budget": (
        lambda high, low: (high.name, high.steps) == (low.name, low.steps) and _larger_budget(high, low),
        "A larger budget includes the smaller one, so the same attack cannot do worse with it.",
    ),
    "beats-certified-bound": (
        lambda high, low: high.family == "certified" and _within_certificate(high, low),
        "Nothing within the budget can go below a certified accuracy, so the proof or the attack is wrong.",
    ),
    "black-box-beats-white-box": (
        lambda high, low: high.family in WHITE_BOX and low.family in BLACK_BOX and _same_threat(high, low),
        "An attacker with gradients can do all that one without them can, so the gradient attacks fall short.",
    ),
    "more-steps-weaker": (
        lambda high, low: (
            high.name == low.name and (high.steps or 0) > (low.steps or math.inf) > 1 and _same_threat(high, low)
        ),
        "A longer run of the same attack passes through the shorter one's points, so it should not do worse.",
    ),
}


def contradictions(claims: list[Claim], test_size: int) -> Iterator[Remark]:
    """A remark for each rule and each claim that breaks it, which quotes the widest gap."""
    for code, (applies, reason) in RULES.items():
        pairs = [
            (high, low)
            for high, low in permutations(claims, 2)
            if high.accuracy > low.accuracy
            and applies(high, low)
            and exceeds(high.accuracy, high.test_size or test_size, low.accuracy, low.test_size or test_size)
        ]
        if code == "black-box-beats-white-box":  # it must beat every gradient attack, so quote the strongest
            pairs = [(high, low) for high, low in pairs if high == _strongest_white_box(claims, low)]
        widest = dict(sorted(pairs, key=lambda pair: -pair[1].accuracy))
        for high in sorted(widest, key=claims.index):
            yield code, high, f"{high.quoted} is above {widest[high].quoted}. {reason}"


def _strongest_white_box(claims: list[Claim], like: Claim) -> Claim:
    return least_accurate(claim for claim in claims if claim.family in WHITE_BOX and _same_threat(claim, like))


def above_constant_classifier(
    claims: list[Claim], test_size: int, largest_share: float, basis: str
) -> Iterator[Remark]:
    """Claims that beat always guessing the largest class, at a budget that can make all inputs equal."""
    reason = "At L∞ 0.5 every input can become the same grey one, so no model beats always guessing one class."
    for claim in claims:
        reaches_grey = claim.norm == "linf" and (claim.eps or 0) >= 0.5 and claim.family not in ("clean", "noise")
        rows = claim.test_size or test_size
        if reaches_grey and _untargeted(claim) and exceeds(claim.accuracy, rows, largest_share, rows):
            yield "impossible-robustness", claim, f"{claim.quoted} is above {largest_share:.1%}, {basis}. {reason}"
