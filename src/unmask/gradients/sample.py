"""Measure a gradient on a few points without asking where it comes from: by a short attack, and by its symptoms."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.ascent import cosine
from unmask.checks.symptoms import Symptoms
from unmask.core.case import Case
from unmask.criteria.values import Bound
from unmask.errors import InputError, first_line
from unmask.gradients.views import Averaged
from unmask.record import Profile
from unmask.targets.base import Target
from unmask.targets.state import seed_model
from unmask.threats import Space
from unmask.threats.lp import unit

POINTS, GLANCED_POINTS = 24, 3
STEPS = 6
SIGNIFICANT = 2.5  # standard errors
NOTICEABLE = 0.03  # of the better attack's drop in margin
# As shares of the input's range. Small steps miss a staircase, and large ones fail honest networks too.
DIFFERENCE_STEPS = (1e-3, 1e-2, 5e-2)
FINEST_STEP = 5e-5  # goes first on a large model, where a step in every feature adds up to a long way
SMOOTH = 0.95  # differences at one step and at twice that step agree this well


@dataclass(frozen=True)
class Outcome:
    """The result of a short attack under one set of repairs."""

    drop: Tensor  # in each point's margin, on the sample's reference scores
    delta: Tensor
    fools_most: bool = False

    @property
    def mean(self) -> float:
        return float(self.drop.mean())

    def gain_over(self, other: "Outcome") -> float:
        """The share of this attack's drop that `other` fails to reach; 0 unless that is beyond chance."""
        difference = self.drop - other.drop
        mean, error = float(difference.mean()), float(difference.std()) / math.sqrt(len(difference))
        if self.mean <= 0 or mean <= SIGNIFICANT * error or mean < NOTICEABLE * self.mean:
            return 0.0
        return min(1.0, mean / self.mean)

    @property
    def descends(self) -> bool:
        return self.gain_over(Outcome(torch.zeros_like(self.drop), self.delta)) > 0


@dataclass(frozen=True)
class Sample:
    """Every attack on a sample starts from the same points, sees the same random draws and is scored the same way.

    Attacks run under L∞ whatever the threat, since a fault shows most clearly when every feature moves.
    """

    case: Case
    x: Tensor
    labels: Tensor
    noise: Tensor
    share: float  # of the input's range, that an attack may move each feature
    reference: Target  # whose margins score an attack
    glance: bool = False  # a few points, whose attack ends once it has fooled most of them

    @classmethod
    def of(cls, case: Case, x: Tensor, labels: Tensor, *, few: bool = False, glance: bool = False) -> "Sample":
        space = case.space
        points = GLANCED_POINTS if glance else POINTS // 2 if few or case.target.large else POINTS
        index = torch.arange(points, device=x.device) % len(x)  # few rows are repeated, from different starts
        noise = space.around(x[index], 0).uniform(case.generator("bench"))
        share = min(0.25, max(1 / 255, case.threat.per_feature(space) / space.span))
        return cls(case, x[index], labels[index], noise, share, case.target, glance)

    @property
    def space(self) -> Space:
        return self.case.space

    @property
    def radius(self) -> Tensor:
        return self.share * self.space.width

    @property
    def start(self) -> Tensor:
        return self.space.clip(self.x + 0.5 * self.radius * self.noise)

    @cached_property
    def margins_at_start(self) -> Tensor:
        return self._reference_margins(self.start)

    def scored_by(self, reference: Target) -> "Sample":
        """Returns a copy whose budget moves the reference's scores, since under a smaller one repairs look useless."""
        sample = replace(self, reference=reference)
        clean = sample._reference_margins(self.x)
        while sample.share < 0.5:
            moved = sample._reference_margins(self.space.clip(self.x + sample.radius * self.noise.sign()))
            if (moved != clean).float().mean() >= 0.5:
                break
            sample = replace(sample, share=min(0.5, 2 * sample.share))
        return sample

    def reseed(self, *keys: object) -> None:
        seed_model(self.case.device, self.case.setup.seed, "bench", *keys)

    def margins(self, scores: Tensor, part: slice = slice(None)) -> Tensor:
        return self.case.target.criterion.margin(scores, self.labels[part])

    def gradient(self, view: Target, x: Tensor, *keys: object) -> Tensor:
        self.reseed(*keys)
        return view.gradient(x, lambda scores, _, part: -self.margins(scores, part))[2]

    def attack(self, view: Target, first: Tensor | None = None) -> Outcome:
        """A short attack. `first` is the view's gradient at the start, if that is known."""
        point = self.start
        for step in range(STEPS):
            gradient = self.gradient(view, point, step) if step or first is None else first
            signs = gradient.nan_to_num(0).sign()
            if step == 0 and not signs.any():
                return self.no_progress()
            moved = point + cosine(0.8, 0.15, step, STEPS) * self.radius * signs
            point = self.space.clip(moved.clamp(self.x - self.radius, self.x + self.radius))
            if step == STEPS - 1 or (self.glance and step < 3):
                margins = self._reference_margins(point)
                if fools_most := bool(2 * (margins < 0).sum() > len(margins)):
                    break
        return Outcome((self.margins_at_start - margins).nan_to_num(0, 0, 0), point - self.x, fools_most)

    def no_progress(self) -> Outcome:
        return Outcome(torch.zeros_like(self.x[:, 0]).double(), self.start - self.x)

    def symptoms(self, view: Target) -> tuple[Symptoms, Outcome]:
        """Measures the view's gradient. Also returns the short attack that is one of the measurements."""
        points = len(self.x)
        arrived: list[Tensor | None] = []
        margins: dict[int, Tensor] = {}  # by the first row of each batch

        def watched(scores: Tensor, x: Tensor, part: slice) -> Tensor:
            x.register_hook(arrived.append)
            margins[part.start] = self.margins(scores, part)
            return -margins[part.start]

        try:
            self.reseed()
            gradient = view.gradient(self.start, watched)[2]
        except InputError:
            raise
        except Exception as error:
            return Symptoms(points, missing=f"the backward pass raises {first_line(error)}"), self.no_progress()
        if all(part is None for part in arrived):
            return Symptoms(points, missing="the output is not connected to the input"), self.no_progress()
        if self.glance and view is self.reference and self.case.target.is_large_stock:  # which saves dear passes
            vars(self)["margins_at_start"] = torch.cat([*margins.values()]).detach().double()
        finite = gradient.nan_to_num(0, 0, 0)
        outcome = self.attack(view, None if view.random else gradient)
        promised = float((finite.double().abs() * self.radius).sum(1).median())
        known = view is self.reference and not view.random
        seen = (outcome.drop if known else self._difference(view, self.x + outcome.delta, self.start)).abs()
        comparable = finite.any() and not self.case.target.traits.approximate_gradient
        symptoms = Symptoms(
            points,
            zero=int((gradient == 0).all(1).sum()),
            not_finite=int((~gradient.isfinite()).any(1).sum()),
            overshoot=promised / float(seen.median()) if seen.median() > 0 else None,
            repeatability=self.repeatability(view) if view.random else None,
            agreement=self._agreement(view) if comparable else None,
            drop=outcome.mean,
            descends=outcome.descends or (self.glance and outcome.fools_most),
            fools_most=outcome.fools_most,
        )
        return symptoms, outcome

    def repeatability(self, view: Target) -> float:
        """The mean cosine between two gradients at the same point."""
        first, second = (unit(self.gradient(view, self.start, draw).nan_to_num(0, 0, 0)) for draw in ("one", "two"))
        return float((first * second).sum(1).mean())

    def profile(self, label: str, outcome: Outcome) -> Profile:
        """The mean margin along the direction that an attack took."""
        steps = [step / 8 for step in range(-8, 9)]
        margins = (self._reference_margins(self.space.clip(self.x + step * outcome.delta)) for step in steps)
        return Profile(label=label, steps=steps, margins=[float(own.nan_to_num(0, 0, 0).mean()) for own in margins])

    def _agreement(self, view: Target) -> float | None:
        """The best cosine between the gradient and central differences; None if the model is smooth at no step."""
        view = view.base if isinstance(view, Averaged) else view
        space, direction = self.space, self.noise.roll(1, 0).sign()
        best, smooth = -1.0, False
        for share in (FINEST_STEP,) * self.case.target.large + DIFFERENCE_STEPS:
            step = share * space.width * direction
            centre = self.start.clamp(space.lower + 2 * step.abs(), space.upper - 2 * step.abs())
            if (changeable := space.changeable(self.x)) is not None:
                centre = centre.where(changeable, self.x)
            self.reseed()
            gradient = view.gradient(centre, lambda scores, _, part: self._compared(scores, part))[2]
            predicted = (gradient.nan_to_num(0, 0, 0).double() * step).sum(1)
            near = self._difference(view, centre + step, centre - step)
            if (best := max(best, _cosine(predicted, near))) > SMOOTH:
                return best
            far = self._difference(view, centre + 2 * step, centre - 2 * step)
            smooth |= _cosine(near, far) > SMOOTH and float((near != 0).float().mean()) > 0.5
        return best if smooth else None

    def _compared(self, scores: Tensor, part: slice = slice(None)) -> Tensor:
        """The loss whose slopes are compared. Each point of a model without classes gets one way of being wrong.

        Such a margin has a kink wherever two outputs are equally far off, as they all are where the model is exact.
        """
        if not isinstance(criterion := self.case.target.criterion, Bound):
            return -self.margins(scores, part)
        excesses = criterion.differenced(scores, self.labels[part])
        columns = torch.arange(len(self.x), device=scores.device)[part] % excesses.shape[1]
        return excesses.gather(1, columns[:, None])[:, 0]

    def _difference(self, view: Target, ahead: Tensor, behind: Tensor) -> Tensor:
        def loss(x: Tensor) -> Tensor:
            self.reseed()  # the draws of the gradient, so that a random model is one function
            return self._compared(view.scores(x)).double()

        return (loss(ahead) - loss(behind)).nan_to_num(0, 0, 0)

    def _reference_margins(self, x: Tensor) -> Tensor:
        self.reseed("yardstick")  # results depend on this key, as on "bench"
        return self.margins(self.reference.scores(x)).double()


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(F.cosine_similarity(unit(first[None]), unit(second[None])))
