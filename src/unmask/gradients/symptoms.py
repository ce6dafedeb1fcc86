"""Measure a gradient without asking where it comes from."""

from torch import Tensor
from torch.nn import functional as F

from unmask.checks.symptoms import Symptoms
from unmask.errors import InputError, first_line
from unmask.gradients.bench import Bench, Outcome
from unmask.gradients.views import Averaged
from unmask.targets.base import Target
from unmask.threats.lp import unit

# As shares of the input's range. Small steps miss a staircase, and large ones accuse honest networks.
DIFFERENCE_STEPS = (1e-3, 1e-2, 5e-2)
SMOOTH = 0.95  # differences at one step and at twice that step agree this well


def examine(bench: Bench, view: Target) -> tuple[Symptoms, Outcome]:
    lanes = len(bench.x)
    arrived: list[Tensor | None] = []

    def watched(scores: Tensor, x: Tensor, part: slice) -> Tensor:
        x.register_hook(arrived.append)
        return bench.objective()(scores, x, part)

    try:
        bench.reseed()
        gradient = view.gradient(bench.start, watched)[2]
    except InputError:
        raise
    except Exception as error:
        return Symptoms(lanes, missing=f"the backward pass raises {first_line(error)}"), bench.nothing()
    if all(part is None for part in arrived):
        return Symptoms(lanes, missing="the output is not connected to the input"), bench.nothing()
    finite = gradient.nan_to_num(0, 0, 0)
    outcome = bench.attack(view)
    promised = float((finite.double().abs() * bench.radius).sum(1).median())
    felt = _difference(bench, view, bench.x + outcome.delta, bench.start).abs()
    symptoms = Symptoms(
        lanes,
        zero=int((gradient == 0).all(1).sum()),
        not_finite=int((~gradient.isfinite()).any(1).sum()),
        overshoot=promised / float(felt.median()) if felt.median() > 0 else None,
        repeatability=repeatability(bench, view) if view.random else None,
        agreement=_agreement(bench, view)
        if finite.any() and not bench.case.target.traits.approximate_gradient
        else None,
        drop=outcome.mean,
        descends=outcome.descends,
    )
    return symptoms, outcome


def repeatability(bench: Bench, view: Target) -> float:
    """The mean cosine between two gradients at the same point."""
    first, second = (unit(bench.gradient(view, bench.start, draw).nan_to_num(0, 0, 0)) for draw in ("one", "two"))
    return float((first * second).sum(1).mean())


def _agreement(bench: Bench, view: Target) -> float | None:
    """The best cosine between the gradient and central differences; None if the model is smooth at no step."""
    view = view.base if isinstance(view, Averaged) else view
    space, direction = bench.space, bench.noise.roll(1, 0).sign()
    best, smooth = -1.0, False
    for share in DIFFERENCE_STEPS:
        step = share * space.width * direction
        centre = bench.start.clamp(space.lower + 2 * step.abs(), space.upper - 2 * step.abs())
        predicted = (bench.gradient(view, centre).nan_to_num(0, 0, 0).double() * step).sum(1)
        near, far = (_difference(bench, view, centre + factor * step, centre - factor * step) for factor in (1, 2))
        best = max(best, _cosine(predicted, near))
        smooth |= _cosine(near, far) > SMOOTH and float((near != 0).float().mean()) > 0.5
        if best > SMOOTH:
            return best
    return best if smooth else None


def _difference(bench: Bench, view: Target, ahead: Tensor, behind: Tensor) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        bench.reseed()  # the draws of the gradient, so that a random model is one function
        return bench.objective()(view.scores(x), x, slice(None)).double()

    return (loss(ahead) - loss(behind)).nan_to_num(0, 0, 0)


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(F.cosine_similarity(unit(first[None]), unit(second[None])))
