"""What a gradient's own measurements say about it."""

from dataclasses import dataclass

from unmask.checks.checklist import Checklist

AGREEMENT = 0.8  # honest networks reach 0.98 at some step size
OVERSHOOT = 100


@dataclass(frozen=True)
class Symptoms:
    rows: int
    missing: str | None = None  # why no gradient arrives
    zero: int = 0
    not_finite: int = 0
    overshoot: float | None = None  # the change that the slope promises, over the change seen
    repeatability: float | None = None  # the cosine between two draws
    agreement: float | None = None  # the cosine with central differences, where the model is smooth
    drop: float = 0.0  # in margin, after a short attack
    descends: bool = False
    fools_most: bool = False  # of the points, so the model is weak at this budget

    @property
    def flat(self) -> bool:
        return self.zero > self.rows / 2

    @property
    def exploding(self) -> bool:
        return self.overshoot is not None and self.overshoot > OVERSHOOT

    @property
    def mismatched(self) -> bool:
        return self.agreement is not None and self.agreement < AGREEMENT

    @property
    def trusted(self) -> bool:
        return self.descends and not (self.missing or self.flat or self.not_finite or self.mismatched or self.exploding)


def check_symptoms(checklist: Checklist, before: Symptoms, after: Symptoms) -> None:
    """Records the checks on the repaired gradient. Where the repair changed one, its detail says how it was before."""
    _check(checklist, after)
    _check(stock := Checklist(), before)
    for name, old in stock.checks.items():
        if old.status == "failed" and name in checklist.checks and checklist.checks[name] != old:
            checklist.checks[name].detail += f" Before repair: {old.detail}"
            checklist.checks[name].numbers.update({f"{key}_before_repair": value for key, value in old.numbers.items()})


def _check(checklist: Checklist, seen: Symptoms) -> None:
    if seen.missing:
        checklist.judge("gradient-exists", "missing-gradient", f"No gradient reaches the input: {seen.missing}.")
        return
    sample = f"of {seen.rows} sampled points"
    checklist.judge("gradient-exists", None, "The backward pass runs.")
    zero = "zero-gradient" if seen.flat else "some-zero-gradients" if seen.zero else None
    detail = f"The gradient is zero at {seen.zero} {sample}."
    checklist.judge("gradient-nonzero", zero, detail, zero=seen.zero, rows=seen.rows)
    detail = f"The gradient holds NaN or infinity at {seen.not_finite} {sample}."
    failure = "nan-gradient" if seen.not_finite else None
    checklist.judge("gradient-finite", failure, detail, not_finite=seen.not_finite, rows=seen.rows)
    if (cosine := seen.repeatability) is None:
        checklist.judge("gradient-repeats", None, "The model is not random.")
    else:  # whether averaging is enough shows in the descent below
        detail = f"Two gradients at one point have a cosine of {cosine:.2f}."
        checklist.mark("gradient-repeats", "passed" if cosine >= 0.5 else "failed", detail, cosine=cosine)
    if seen.agreement is None:
        checklist.mark("gradient-matches-differences", "not applicable", "There is no smooth slope to compare with.")
    else:
        detail = f"At the best step size, the gradient and central differences have a cosine of {seen.agreement:.2f}."
        failure = "gradient-mismatch" if seen.mismatched else None
        checklist.judge("gradient-matches-differences", failure, detail, cosine=seen.agreement)
    if seen.flat:
        checklist.mark("gradient-descends", "not applicable", "There is no gradient to follow.")
        return
    detail = f"A short attack {'lowers' if seen.drop >= 0 else 'raises'} the mean margin by {abs(seen.drop):.3g}"
    detail += "" if seen.descends or seen.drop < 0 else ", which could be chance"
    detail += f"; the slope promises {seen.overshoot:.3g} times the change seen." if seen.exploding else "."
    failure = None if seen.descends and not seen.exploding else "useless-gradient"
    checklist.judge("gradient-descends", failure, detail, drop=seen.drop)
