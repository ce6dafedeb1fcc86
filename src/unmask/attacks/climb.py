"""The default audit's own gradient searches.

Both can take their gradients at jittered copies of the current point and average them. That follows a
smoothed loss, which passes the dead units and local maxima that otherwise only random search gets past.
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

MOMENTUM = 0.6
QUIET_END = 0.2  # the share of steps that run without jitter


def _shaker(arena: Arena, jitter: float, steps: int) -> Callable[[int, Tensor, Region], Tensor]:
    """Adds noise that fades over the run. One draw, read at shifting offsets, serves every step."""
    x = arena.region.x
    pool = x.new_empty(x.numel() + 61 * steps if jitter else 0).normal_(generator=arena.generator)

    def shake(step: int, delta: Tensor, region: Region) -> Tensor:
        strength = jitter * (1 - step / ((1 - QUIET_END) * steps))
        if strength <= 0:
            return delta
        noise = pool[61 * step :][: delta.numel()].view_as(delta)
        return arena.threat.project(arena.threat.jitter(noise, delta, region).mul_(strength).add_(delta), region)

    return shake


def _averaged(state: SimpleNamespace, gradient: Tensor, jitter: float) -> Tensor:
    if not jitter:
        return gradient
    average: Tensor = state.average.mul_(MOMENTUM).add_(unit(gradient))
    return average


@dataclass(frozen=True, kw_only=True)
class Climb(Attack):
    """Annealed ascent at a fixed budget, from the arena's start, or else from the row or at random."""

    name, rule = "climb", "cosine-annealed step"

    steps: int
    first_step: float = 0.5  # as a share of the budget
    jitter: float = 0.0
    widen: float = 1.0  # above 1, half of the steps go to larger balls that shrink from this many budgets
    random_start: bool = False
    loss: str | UserLoss = "margin"

    def search(self, arena: Arena) -> None:
        loss, start, steps = resolve(self.loss, arena.region.space.shape), arena.start, self.steps
        if start is None:
            start = arena.threat.sample(arena.region, arena.generator) * self.random_start
        for factor in (self.widen, self.widen**0.5) if self.widen > 1 else ():
            with arena.scouting(factor):
                start = ascend(arena, loss, self._rule, arena.project(start), self.steps // 4).delta
            steps -= self.steps // 4
        ascend(arena, loss, self._rule, arena.project(start), steps)

    def _rule(self, arena: Arena, state: SimpleNamespace, steps: int) -> Step:
        shake = _shaker(arena, self.jitter, steps)
        if self.jitter:
            state.centre, state.average = state.delta, torch.zeros_like(state.delta)

        def advance(step: int, value: Tensor, gradient: Tensor) -> Tensor:
            centre = state.centre if self.jitter else state.delta
            direction = arena.threat.direction(_averaged(state, gradient, self.jitter), centre, arena.region)
            centre = arena.project(direction.mul_(cosine(self.first_step, 0.04, step, steps)).add_(centre))
            if self.jitter:
                state.centre = centre
            return shake(step + 1, centre, arena.region)

        return advance


@dataclass(frozen=True, kw_only=True)
class Tighten(Attack):
    """Ascend inside a ball whose radius follows Newton's estimate of the distance to the boundary."""

    name, rule, minimal = "tighten", "cosine-annealed step; the radius follows a damped Newton step", True

    steps: int
    first_step: float = 0.5
    jitter: float = 0.0

    def search(self, arena: Arena) -> None:
        assert arena.start is not None
        threat, space, clearance = arena.threat, arena.region.space, arena.clearance()
        shake = _shaker(arena, self.jitter, self.steps)
        delta = arena.region.clip(arena.start)
        radius = threat.size(delta)[:, None]
        least = 1 if threat.name == "l0" else 1e-2 * threat.diameter(space)
        state = arena.track(delta=delta, radius=torch.where(radius > 0, radius, least), average=torch.zeros_like(delta))
        for step in arena.steps(self.steps):
            ball = arena.region.with_radius(state.radius)
            lead, gradient = arena.gradient(shake(step, state.delta, ball) if step else state.delta, margin_loss, ball)
            direction = threat.direction(_averaged(state, gradient, self.jitter), state.delta, ball)
            # What the loss gains, to first order, when the radius doubles.
            slope = torch.maximum(row_sum(gradient * state.delta), row_sum(gradient * direction) / 2).clamp(min=TINY)
            limit = cosine(0.25, 0.01, step, self.steps)
            growth = (2 * clearance - lead[:, None]).nan_to_num(0) / slope
            # Until something is found, grow boldly: a rough loss or a grid defeats Newton's estimate.
            scale = 1 + torch.where(arena.best.won[:, None], growth.clamp(-limit, limit), growth.clamp(0.02, 0.5))
            radius = torch.minimum(state.radius * scale, arena.best.size[:, None] * (1 + limit))
            if threat.name == "l0":
                radius = torch.where(arena.best.won[:, None], radius, torch.maximum(radius, state.radius + 1)).clamp(
                    min=1
                )
            moved = direction.mul_(cosine(self.first_step, 0.01, step, self.steps)).add_(state.delta)
            state.delta = threat.project(moved.mul_(scale), ball.with_radius(radius))
            state.radius = radius
        for _ in arena.steps(1):
            arena.evaluate(state.delta, within=arena.region.with_radius(state.radius))
