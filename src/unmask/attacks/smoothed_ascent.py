"""The default audit's own gradient searches: one at a fixed budget, and one for the smallest example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.base import Search
from unmask.attacks.batch import SearchBatch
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
    random_start: bool = False
    loss: str | UserLoss = "margin"

    def search(self, batch: SearchBatch) -> None:
        region, blurred = batch.region, int(BLURRED_START * self.steps) if self.blur else 0
        if blurred:
            start = blurred_ascent(batch, region, self.blur, blurred)
        elif batch.start is not None:
            start = batch.project(batch.start)
        else:
            start = (batch.threat.sample if self.random_start else batch.threat.origin)(region, batch.generator)
        loss, steps, state = resolve(self.loss, region.space.shape), self.steps - blurred, batch.track(delta=start)
        smoothing = Smoothing(batch, region, steps, jitter=self.jitter, soften=self.soften)
        for step in batch.steps(steps):
            point = smoothing.around(state.delta, step, batch.region)
            gradient = batch.gradient(point, loss, slopes=smoothing.slopes(step))[1]
            direction = batch.threat.direction(smoothing.averaged(gradient), state.delta, batch.region)
            share = cosine(self.first_step, self.last_step, step, steps)
            state.delta = batch.project(state.delta.add(direction, alpha=share))
        for _ in batch.steps(1):
            self.end(batch, state.delta)

    def end(self, batch: SearchBatch, delta: Tensor) -> None:
        batch.evaluate(delta)


@dataclass(frozen=True, kw_only=True)
class AscentToEnd(SmoothedAscent):
    """The same, handing over its last point. On a random model the lowest margin on the way is mostly a lucky draw."""

    def end(self, batch: SearchBatch, delta: Tensor) -> None:
        batch.prefer(torch.ones_like(batch.best.won), delta, batch.threat.render(delta, batch.region))


@dataclass(frozen=True, kw_only=True)
class MinimumNormAscent(Search):
    """Ascend inside a ball whose radius follows Newton's estimate of the distance to the boundary."""

    name, rule, minimal = "tighten", "cosine-annealed step; the radius follows a damped Newton step", True

    steps: int
    first_step: float = 0.5
    soften: float = 0.0
    jitter: float = 0.0
    blur: float = 0.0
    far: float | None = None  # in budgets: a row whose example lies beyond this gets only the first steps

    def search(self, batch: SearchBatch) -> None:
        assert batch.start is not None
        threat, clearance, sparse = batch.threat, batch.clearance(), batch.norm.order == 0
        delta, steps = batch.region.clip(batch.start), self.steps
        radius = threat.size(delta)[:, None]
        radius = torch.where(radius > 0, radius, 1 if sparse else 1e-2 * threat.diameter(batch.region.space))
        if self.blur:  # start afresh in a smaller ball, since the best example so far may be far too large
            radius, steps = (0.7 * radius).clamp(min=float(sparse)), steps - int(BLURRED_START * steps)
            delta = blurred_ascent(batch, batch.region.with_radius(radius), self.blur, self.steps - steps)
        state = batch.track(delta=delta, radius=radius)
        smoothing = Smoothing(batch, batch.region.with_radius(radius), steps, jitter=self.jitter, soften=self.soften)
        for step in batch.steps(steps):
            ball, found = batch.region.with_radius(state.radius), batch.best.won[:, None]
            point = smoothing.around(state.delta, step, ball) if step else state.delta
            lead, gradient = batch.gradient(point, margin_loss, ball, smoothing.slopes(step))
            direction = threat.direction(smoothing.averaged(gradient), state.delta, ball)
            # What the loss gains, to first order, when the radius doubles.
            slope = torch.maximum(row_sum(gradient * state.delta), row_sum(gradient * direction) / 2).clamp(min=TINY)
            growth, limit = (2 * clearance - lead[:, None]).nan_to_num(0) / slope, cosine(0.25, 0.01, step, steps)
            # Until something is found, grow boldly: a rough loss or a grid defeats Newton's estimate.
            scale = 1 + torch.where(found, growth.clamp(-limit, limit), growth.clamp(0.02, 0.5))
            radius = torch.minimum(state.radius * scale, batch.best.size[:, None] * (1 + limit))
            if sparse:
                radius = torch.where(found, radius, torch.maximum(radius, state.radius + 1)).clamp(min=1)
            moved = state.delta.add(direction, alpha=cosine(self.first_step, 0.01, step, steps)).mul_(scale)
            state.delta, state.radius = threat.project(moved, ball.with_radius(radius)), radius
            if self.far and step == FAR_STEPS:
                batch.retire(batch.best.won & (batch.best.size > self.far * threat.eps))
        for _ in batch.steps(1):
            batch.evaluate(state.delta, within=batch.region.with_radius(state.radius))
