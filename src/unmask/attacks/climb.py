"""The default audit's own gradient searches.

A trained network's loss has dead units and local maxima that plain gradients never get past and random search
does. A smoothed loss has far fewer, and its gradient is the mean of gradients at noisy points. There are two
kinds of noise. Jitter stays within the budget, so every noisy point is also a candidate. Blur is as strong as a
large change of every feature at once: under L2, L1 and L0 that shows which few features deserve a large change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.arena import Arena
from unmask.attacks.ascent import Step, ascend, cosine
from unmask.attacks.base import Attack
from unmask.attacks.losses import UserLoss, margin_loss, resolve
from unmask.threats import Region
from unmask.threats.lp import unit
from unmask.threats.solvers import TINY, row_sum

MOMENTUM, BLURRED_MOMENTUM = 0.6, 0.8
QUIET_END = 0.2  # the share of steps that run without jitter
BLURRED_START = 0.6  # the share of steps that run blurred


def _noise(arena: Arena, steps: int) -> Callable[[int], Tensor]:
    """Standard normal noise for each step. One draw, read at shifting offsets, serves them all."""
    pool = arena.region.x.new_empty(arena.region.x.numel() + 61 * steps).normal_(generator=arena.generator)
    return lambda step: pool[61 * step :][: arena.region.x.numel()].view_as(arena.region.x)


class _Jitter:
    """Noise that fades over a run, and the running mean of the gradients that it gives."""

    def __init__(self, arena: Arena, strength: float, steps: int) -> None:
        self.threat, self.strength, self.steps = arena.threat, strength, steps
        if strength:
            self.noise, self.state = _noise(arena, steps), arena.track(mean=torch.zeros_like(arena.region.x))

    def around(self, delta: Tensor, step: int, region: Region) -> Tensor:
        strength = self.strength * (1 - step / ((1 - QUIET_END) * self.steps))
        if strength <= 0:
            return delta
        return self.threat.project(delta.addcmul(self.noise(step), self.threat.jitter(region), value=strength), region)

    def averaged(self, gradient: Tensor) -> Tensor:
        mean: Tensor = self.state.mean.mul_(MOMENTUM).add_(unit(gradient)) if self.strength else gradient
        return mean


def _blurred_ascent(arena: Arena, region: Region, blur: float, steps: int) -> Tensor:
    """From the row itself. The noisy points lie far outside the budget, so none is a candidate."""
    delta, mean, noise = torch.zeros_like(region.x), torch.zeros_like(region.x), _noise(arena, steps)
    with arena.scouting():
        for step in range(steps):
            noisy = delta.addcmul(noise(step), region.space.width, value=blur * (1 - 0.5 * step / steps))
            mean.mul_(BLURRED_MOMENTUM).add_(unit(arena.gradient(region.clip(noisy), margin_loss)[1]))
            direction = arena.threat.direction(mean, delta, region)
            delta = arena.threat.project(delta.add(direction, alpha=cosine(0.5, 0.1, step, steps)), region)
    return delta


@dataclass(frozen=True, kw_only=True)
class Climb(Attack):
    """Annealed ascent at a fixed budget, from the arena's start, or else from the row or at random."""

    name, rule = "climb", "cosine-annealed step"

    steps: int
    first_step: float = 0.5  # as a share of the budget
    jitter: float = 0.0
    blur: float = 0.0  # as a share of the input's range
    random_start: bool = False
    loss: str | UserLoss = "margin"

    def search(self, arena: Arena) -> None:
        region, blurred = arena.region, int(BLURRED_START * self.steps) if self.blur else 0
        if blurred:
            start = _blurred_ascent(arena, region, self.blur, blurred)
        elif arena.start is not None:
            start = arena.project(arena.start)
        else:
            start = arena.threat.sample(region, arena.generator) if self.random_start else torch.zeros_like(region.x)
        ascend(arena, resolve(self.loss, region.space.shape), self._rule, start, self.steps - blurred)

    def _rule(self, arena: Arena, state: SimpleNamespace, steps: int) -> Step:
        jitter, state.centre = _Jitter(arena, self.jitter, steps), state.delta

        def advance(step: int, value: Tensor, gradient: Tensor) -> Tensor:
            direction = arena.threat.direction(jitter.averaged(gradient), state.centre, arena.region)
            state.centre = arena.project(state.centre.add(direction, alpha=cosine(self.first_step, 0.04, step, steps)))
            return jitter.around(state.centre, step + 1, arena.region)

        return advance


@dataclass(frozen=True, kw_only=True)
class Tighten(Attack):
    """Ascend inside a ball whose radius follows Newton's estimate of the distance to the boundary."""

    name, rule, minimal = "tighten", "cosine-annealed step; the radius follows a damped Newton step", True

    steps: int
    first_step: float = 0.5
    jitter: float = 0.0
    blur: float = 0.0

    def search(self, arena: Arena) -> None:
        assert arena.start is not None
        threat, clearance, sparse = arena.threat, arena.clearance(), arena.threat.name == "l0"
        delta, steps = arena.region.clip(arena.start), self.steps
        radius = threat.size(delta)[:, None]
        radius = torch.where(radius > 0, radius, 1 if sparse else 1e-2 * threat.diameter(arena.region.space))
        if self.blur:  # start afresh in a smaller ball, since the best example so far may be far too large
            radius, steps = (0.7 * radius).clamp(min=float(sparse)), steps - int(BLURRED_START * steps)
            delta = _blurred_ascent(arena, arena.region.with_radius(radius), self.blur, self.steps - steps)
        state, jitter = arena.track(delta=delta, radius=radius), _Jitter(arena, self.jitter, steps)
        for step in arena.steps(steps):
            ball, found = arena.region.with_radius(state.radius), arena.best.won[:, None]
            point = jitter.around(state.delta, step, ball) if step else state.delta
            lead, gradient = arena.gradient(point, margin_loss, ball)
            direction = threat.direction(jitter.averaged(gradient), state.delta, ball)
            # What the loss gains, to first order, when the radius doubles.
            slope = torch.maximum(row_sum(gradient * state.delta), row_sum(gradient * direction) / 2).clamp(min=TINY)
            growth, limit = (2 * clearance - lead[:, None]).nan_to_num(0) / slope, cosine(0.25, 0.01, step, steps)
            # Until something is found, grow boldly: a rough loss or a grid defeats Newton's estimate.
            scale = 1 + torch.where(found, growth.clamp(-limit, limit), growth.clamp(0.02, 0.5))
            radius = torch.minimum(state.radius * scale, arena.best.size[:, None] * (1 + limit))
            if sparse:
                radius = torch.where(found, radius, torch.maximum(radius, state.radius + 1)).clamp(min=1)
            moved = state.delta.add(direction, alpha=cosine(self.first_step, 0.01, step, steps)).mul_(scale)
            state.delta, state.radius = threat.project(moved, ball.with_radius(radius)), radius
        for _ in arena.steps(1):
            arena.evaluate(state.delta, within=arena.region.with_radius(state.radius))
