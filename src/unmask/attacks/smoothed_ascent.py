"""The default audit's own gradient searches: one at a fixed budget, and one for the smallest example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.ascent import State, annealed, ascend, cosine
from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.losses import UserLoss, margin_loss, resolve
from unmask.attacks.smoothing import Smoothing, blurred_ascent
from unmask.threats.solvers import TINY, row_sum

FAR_STEPS = 4
BLURRED_START = 0.6  # the share of steps that run blurred


@dataclass(frozen=True, kw_only=True)
class SmoothedAscent(Search):
    """Annealed ascent at a fixed budget, from the batch's start, or else from the row or at random."""

    name, rule = "climb", "cosine-annealed step"

    steps: int
    first_step: float = 0.5  # as a share of the budget
    last_step: float = 0.04
    soften: float = 0.0
    jitter: float = 0.0
    blur: float = 0.0  # as a share of the input's range
    momentum: float = 0.0  # if 0, jitter brings its own
    random_start: bool = False
    loss: str | UserLoss = "margin"

    def search(self, batch: SearchBatch) -> Steps[None]:
        yield from self.climb(batch, look_at_end=True)

    def climb(self, batch: SearchBatch, *, look_at_end: bool) -> Steps[State]:
        region, steps = batch.region, self.steps
        if self.blur:
            blurred_steps = int(BLURRED_START * steps)
            start = yield from blurred_ascent(batch, region.radius, self.blur, blurred_steps)
            steps -= blurred_steps
        elif batch.start is not None:
            start = batch.project(batch.start)
        elif self.random_start:
            start = batch.threat.sample(region, batch.generator)
        else:
            start = batch.threat.origin(region, batch.generator)
        loss = resolve(self.loss, region.space.shape)
        smoothing = Smoothing(batch, region, steps, jitter=self.jitter, soften=self.soften, momentum=self.momentum)
        rule = annealed(self.first_step, self.last_step, smoothing=smoothing)
        return (yield from ascend(batch, loss, rule, start, steps, smoothing=smoothing, look_at_end=look_at_end))


@dataclass(frozen=True, kw_only=True)
class AscentToEnd(SmoothedAscent):
    """The same, handing over its last point. On a random model the lowest margin on the way is mostly a lucky draw."""

    def search(self, batch: SearchBatch) -> Steps[None]:
        state = yield from self.climb(batch, look_at_end=False)
        batch.prefer(torch.ones_like(batch.best.won), state.delta, batch.threat.render(state.delta, batch.region))


@dataclass(frozen=True, kw_only=True)
class MinimumNormAscent(Search):
    """Ascend inside a ball whose radius follows Newton's estimate of the distance to the boundary."""

    name, rule, minimal = "tighten", "cosine-annealed step; the radius follows a damped Newton step", True

    steps: int
    first_step: float = 0.5
    soften: float = 0.0
    blur: float = 0.0
    far: float | None = None  # in budgets: a row whose example lies beyond this gets only the first steps

    def search(self, batch: SearchBatch) -> Steps[None]:
        assert batch.start is not None
        threat, steps = batch.threat, self.steps
        counts_features = batch.norm.order == 0
        start = batch.region.clip(batch.start)
        size = threat.size(start)[:, None]
        radius = torch.where(size > 0, size, 1 if counts_features else 1e-2 * threat.diameter(batch.region.space))
        if self.blur:  # start afresh in a smaller ball, since the best example so far may be far too large
            radius = (0.7 * radius).clamp(min=1 if counts_features else 0)
            blurred_steps = int(BLURRED_START * steps)
            start = yield from blurred_ascent(batch, radius, self.blur, blurred_steps)
            steps -= blurred_steps
        smoothing = Smoothing(batch, batch.region.with_radius(radius), steps, jitter=0, soften=self.soften)

        def is_far(state: State, step: int) -> Tensor | None:
            if self.far is None or step != FAR_STEPS:
                return None
            return batch.best.won & (batch.best.size > self.far * threat.eps)

        yield from ascend(batch, margin_loss, self._step, start, steps, smoothing=smoothing, radius=radius, done=is_far)

    def _step(self, batch: SearchBatch, state: State, step: int, steps: int) -> Tensor:
        ball = batch.region.with_radius(state.radius)
        found = batch.best.won[:, None]
        direction = batch.threat.direction(state.gradient, state.delta, ball)
        # What the loss gains, to first order, when the radius doubles.
        slope = torch.maximum(row_sum(state.gradient * state.delta), row_sum(state.gradient * direction) / 2)
        growth = (2 * batch.clearance() - state.value[:, None]).nan_to_num(0) / slope.clamp(min=TINY)
        limit = cosine(0.25, 0.01, step, steps)
        # Until something is found, grow boldly: a rough loss or a grid defeats Newton's estimate.
        scale = 1 + torch.where(found, growth.clamp(-limit, limit), growth.clamp(0.02, 0.5))
        radius = torch.minimum(state.radius * scale, batch.best.size[:, None] * (1 + limit))
        if batch.norm.order == 0:
            radius = torch.where(found, radius, torch.maximum(radius, state.radius + 1)).clamp(min=1)
        state.radius = radius
        moved = state.delta.add(direction, alpha=cosine(self.first_step, 0.01, step, steps)).mul_(scale)
        return batch.threat.project(moved, ball.with_radius(radius))
