"""The one ascent loop, and its step rules. A fixed-budget gradient attack is a loss, a rule and a start."""

import math
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from unmask.attacks.batch import Loss, SearchBatch
from unmask.threats import L1

Step = Callable[[int, Tensor, Tensor], Tensor]  # step number, loss, gradient -> the next point
Rule = Callable[[SearchBatch, SimpleNamespace, int], Step]  # given the search's state and its number of steps


def ascend(
    batch: SearchBatch, loss: Loss, rule: Rule, start: Tensor, steps: int, *, look_at_end: bool = True
) -> SimpleNamespace:
    state = batch.track(delta=start)
    advance = rule(batch, state, steps)
    for step in batch.steps(steps):
        state.delta = advance(step, *batch.gradient(state.delta, loss))
    for _ in batch.steps(look_at_end):
        batch.evaluate(state.delta)
    return state


def cosine(first: float, last: float, step: int, steps: int) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * step / max(1, steps - 1))) / 2


def annealed(first: float, last: float, *, plain: bool = False) -> Rule:
    """Steps that shrink along a cosine, as shares of the budget. Equal ends give plain PGD."""

    def rule(batch: SearchBatch, state: SimpleNamespace, steps: int) -> Step:
        def advance(step: int, value: Tensor, gradient: Tensor) -> Tensor:
            heading = batch.threat.plain_direction if plain else batch.threat.direction
            direction = heading(gradient, state.delta, batch.region)
            return batch.project(direction.mul_(cosine(first, last, step, steps)).add_(state.delta))

        return advance

    return rule


def checkpoints(steps: int) -> dict[int, int]:
    """APGD's checkpoints, each with the gap before it."""
    gap, shrink, least = (max(1, int(share * steps)) for share in (0.22, 0.03, 0.06))
    gaps, step = {}, 0
    while (step := step + gap) < steps:
        gaps[step] = gap
        gap = max(gap - shrink, least)
    return gaps


def adaptive(batch: SearchBatch, state: SimpleNamespace, steps: int) -> Step:
    """APGD's rule: momentum, and a step that halves when the loss stops rising."""
    gaps = checkpoints(steps)
    _remember_best(batch, state)
    state.previous = state.delta
    state.size = torch.full_like(batch.region.radius, 2)
    state.rises = torch.zeros_like(state.best_value)
    state.last_value = state.checked_value = torch.full_like(state.best_value, torch.inf)
    state.halved = torch.ones_like(state.best_value, dtype=torch.bool)

    def advance(step: int, value: Tensor, gradient: Tensor) -> Tensor:
        _update_best(state, value, gradient)
        state.rises, state.last_value = state.rises + (value > state.last_value), value
        delta = state.delta
        if step in gaps:
            stalled = ~state.halved & (state.best_value <= state.checked_value)
            state.halved = (state.rises <= 0.75 * gaps[step]) | stalled
            state.rises, state.checked_value = torch.zeros_like(value), state.best_value
            state.size = torch.where(state.halved[:, None], state.size / 2, state.size)
            delta, gradient = _resume(state, state.halved[:, None], gradient)
        ahead = batch.project(batch.threat.direction(gradient, delta, batch.region).mul_(state.size).add_(delta))
        if step > 0:
            ahead = batch.project(0.75 * ahead + 0.25 * (2 * delta - state.previous))
        state.previous = delta
        return ahead

    return advance


def sparse_adaptive(batch: SearchBatch, state: SimpleNamespace, steps: int) -> Step:
    """The L1 form (Croce and Hein, "Mind the box", 2021): steps as sparse as the best point so far."""
    threat, period = batch.threat, max(1, int(0.04 * steps))
    assert isinstance(threat, L1)
    _remember_best(batch, state)
    state.size = torch.ones_like(batch.region.radius)
    state.changed = (state.delta != 0).sum(1, keepdim=True).clamp(min=1)

    def advance(step: int, value: Tensor, gradient: Tensor) -> Tensor:
        _update_best(state, value, gradient)
        delta = state.delta
        if step > 0 and step % period == 0:
            changed = (state.best != 0).sum(1, keepdim=True).clamp(min=1)
            sparser, state.changed = changed / state.changed < 0.95, changed
            state.size = torch.where(sparser, 1, (state.size / 1.5).clamp(min=0.1))
            delta, gradient = _resume(state, sparser, gradient)
        direction = threat.sparse_direction(gradient, (state.changed / 1.5).ceil(), batch.region)
        return batch.project(delta + state.size * direction)

    return advance


def _remember_best(batch: SearchBatch, state: SimpleNamespace) -> None:
    state.best, state.best_gradient = state.delta, torch.zeros_like(state.delta)
    state.best_value = torch.full_like(batch.region.radius[:, 0], -torch.inf)


def _update_best(state: SimpleNamespace, value: Tensor, gradient: Tensor) -> None:
    better = (value > state.best_value)[:, None]
    state.best = torch.where(better, state.delta, state.best)
    state.best_gradient = torch.where(better, gradient, state.best_gradient)
    state.best_value = torch.maximum(value, state.best_value)


def _resume(state: SimpleNamespace, lanes: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(lanes, state.best, state.delta), torch.where(lanes, state.best_gradient, gradient)
