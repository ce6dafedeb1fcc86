"""The default audit's own searches for a change to few features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.ascent import State, ascend, cosine
from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.losses import margin_loss
from unmask.attacks.smoothing import Smoothing
from unmask.threats.solvers import TINY, largest, rescaled

NEWEST_GRADIENT = (0.5, 0.25)  # its weight in the running mean, at the first and the last step
LOTTERY = (0.3, 0.15)  # the noise on each feature's gain, likewise
FEWER, MORE = 0.75, 1.15  # features, after a step that has won and after one that has not
MOST_SOFTENED = 30  # features; slopes that are measured at a larger change are too wide for a small one

RATE = (1.0, 0.05)  # as a share of a feature's range, at the first and the last step
PRICE_CHANGE = (0.3, 0.06)
FIRST_PRICE = 0.3  # of the steepest slope
MEAN_DECAY, SQUARE_DECAY = 0.5, 0.95
MOST_GROWTH = 1e12  # of a slope over the first ones, so that its square is finite
LEAST_SCALE = 0.01  # of the largest, or features that hardly matter would move as fast as those that do


@dataclass(frozen=True, kw_only=True)
class BestCorners(Search):
    """Under L0, moves to their bounds the features that gain most by a running mean of the gradient.

    A feature that is in use and gains little soon gives way to another, and noise on the gains varies which.
    """

    name, rule = "best corners", "the features that gain most by the mean gradient, each at its bound"
    norms = ("l0",)

    steps: int
    soften: float = 0.0

    def search(self, batch: SearchBatch) -> Steps[None]:
        start = batch.region.blank() if batch.start is None else batch.region.clip(batch.start)
        count = batch.threat.size(start)[:, None].clamp(min=1) if self.minimal else batch.region.radius.floor()
        ball = batch.region.with_radius(count.clamp(max=MOST_SOFTENED))
        smoothing = Smoothing(batch, ball, self.steps, jitter=0, soften=self.soften)
        yield from ascend(batch, margin_loss, self._step, start, self.steps, smoothing=smoothing, radius=count)

    def _step(self, batch: SearchBatch, state: State, step: int, steps: int) -> Tensor:
        gradient = rescaled(state.gradient)
        state.mean = state.mean.lerp(gradient, cosine(*NEWEST_GRADIENT, step, steps)) if step else gradient
        if self.minimal:
            wins = (state.value > batch.clearance())[:, None]
            count = (state.radius * torch.where(wins, FEWER, MORE)).ceil()
            state.radius = torch.minimum(count, batch.best.size[:, None] - 1).clamp(1, gradient.shape[1])
        corner = batch.region.corner(state.mean)
        luck = 1 + cosine(*LOTTERY, step, steps) * batch.region.normal(batch.generator)
        return corner * largest(state.mean * corner * luck, state.radius)


@dataclass(frozen=True, kw_only=True)
class FewestCorners(BestCorners):
    """The same from an example, with ever fewer features."""

    name, minimal = "fewest corners", True


@dataclass(frozen=True, kw_only=True)
class PricedAscent(Search):
    """Under L1, ascends from the row while each unit of change has a price, which rises whenever the point has won.

    After PDPGD (Matyasko and Chau 2021): Adam's steps, each followed by the soft threshold that the price gives.
    """

    name, rule, minimal = "priced ascent", "Adam and a soft threshold, at a price that follows success", True
    norms = ("l1",)

    steps: int
    soften: float = 0.0

    def search(self, batch: SearchBatch) -> Steps[None]:
        """The batch's start only says how wide the slopes are."""
        assert batch.start is not None
        ball = batch.region.with_radius(batch.threat.size(batch.region.clip(batch.start))[:, None])
        smoothing = Smoothing(batch, ball, self.steps, jitter=0, soften=self.soften)
        yield from ascend(batch, margin_loss, self._step, batch.region.blank(), self.steps, smoothing=smoothing)

    def _step(self, batch: SearchBatch, state: State, step: int, steps: int) -> Tensor:
        region = batch.region
        if step == 0:
            state.steepest = region.unblocked(state.gradient, state.delta).abs().amax(1, keepdim=True)
            state.steepest = state.steepest.masked_fill(state.steepest == 0, 1)
            state.mean, state.square = region.blank(), region.blank()
            state.price = torch.full_like(state.steepest, FIRST_PRICE)
        gradient = (state.gradient / state.steepest).clamp(-MOST_GROWTH, MOST_GROWTH)
        mean = state.mean.lerp_(gradient, 1 - MEAN_DECAY) / (1 - MEAN_DECAY ** (step + 1))
        scale = (state.square.lerp_(gradient.square(), 1 - SQUARE_DECAY) / (1 - SQUARE_DECAY ** (step + 1))).sqrt()
        scale = (scale + LEAST_SCALE * scale.amax(1, keepdim=True)).clamp(min=TINY)

        wins, change = (state.value > batch.clearance())[:, None], 1 + cosine(*PRICE_CHANGE, step, steps)
        state.price = torch.where(wins, state.price * change, state.price / change)
        first, last = RATE
        rate = region.space.width * first * (last / first) ** (step / steps) / scale
        moved = state.delta + rate * mean
        return region.clip((moved.abs() - rate * state.price).clamp(min=0).copysign(moved))
