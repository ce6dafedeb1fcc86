"""Measure a gradient without asking where it comes from."""

from torch import Tensor
from torch.nn import functional as F

from unmask.checks.symptoms import Symptoms
from unmask.errors import InputError, first_line
from unmask.gradients.sample import Outcome, Sample
from unmask.gradients.views import Averaged
from unmask.targets.base import Target
from unmask.threats.lp import unit

# As shares of the input's range. Small steps miss a staircase, and large ones fail honest networks too.
DIFFERENCE_STEPS = (1e-3, 1e-2, 5e-2)
SMOOTH = 0.95  # differences at one step and at twice that step agree this well


def measure(sample: Sample, view: Target) -> tuple[Symptoms, Outcome]:
    """The symptoms of the view's gradient, and the short attack among those measurements."""
    points = len(sample.x)
    arrived: list[Tensor | None] = []

    def watched(scores: Tensor, x: Tensor, part: slice) -> Tensor:
        x.register_hook(arrived.append)
        return -sample.margins(scores, part)

    try:
        sample.reseed()
        gradient = view.gradient(sample.start, watched)[2]
    except InputError:
        raise
    except Exception as error:
        return Symptoms(points, missing=f"the backward pass raises {first_line(error)}"), sample.no_progress()
    if all(part is None for part in arrived):
        return Symptoms(points, missing="the output is not connected to the input"), sample.no_progress()
    finite = gradient.nan_to_num(0, 0, 0)
    outcome = sample.attack(view)
    promised = float((finite.double().abs() * sample.radius).sum(1).median())
    seen = _difference(sample, view, sample.x + outcome.delta, sample.start).abs()
    comparable = finite.any() and not sample.case.target.traits.approximate_gradient
    symptoms = Symptoms(
        points,
        zero=int((gradient == 0).all(1).sum()),
        not_finite=int((~gradient.isfinite()).any(1).sum()),
        overshoot=promised / float(seen.median()) if seen.median() > 0 else None,
        repeatability=repeatability(sample, view) if view.random else None,
        agreement=_agreement(sample, view) if comparable else None,
        drop=outcome.mean,
        descends=outcome.descends,
    )
    return symptoms, outcome


def repeatability(sample: Sample, view: Target) -> float:
    """The mean cosine between two gradients at the same point."""
    first, second = (unit(sample.gradient(view, sample.start, draw).nan_to_num(0, 0, 0)) for draw in ("one", "two"))
    return float((first * second).sum(1).mean())


def _agreement(sample: Sample, view: Target) -> float | None:
    """The best cosine between the gradient and central differences; None if the model is smooth at no step."""
    view = view.base if isinstance(view, Averaged) else view
    space, direction = sample.space, sample.noise.roll(1, 0).sign()
    best, smooth = -1.0, False
    for share in DIFFERENCE_STEPS:
        step = share * space.width * direction
        centre = sample.start.clamp(space.lower + 2 * step.abs(), space.upper - 2 * step.abs())
        predicted = (sample.gradient(view, centre).nan_to_num(0, 0, 0).double() * step).sum(1)
        near, far = (_difference(sample, view, centre + factor * step, centre - factor * step) for factor in (1, 2))
        best = max(best, _cosine(predicted, near))
        smooth |= _cosine(near, far) > SMOOTH and float((near != 0).float().mean()) > 0.5
        if best > SMOOTH:
            return best
    return best if smooth else None


def _difference(sample: Sample, view: Target, ahead: Tensor, behind: Tensor) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        sample.reseed()  # the draws of the gradient, so that a random model is one function
        return -sample.margins(view.scores(x)).double()

    return (loss(ahead) - loss(behind)).nan_to_num(0, 0, 0)


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(F.cosine_similarity(unit(first[None]), unit(second[None])))
