"""Gradients of a smoothed loss.

A trained network's loss has dead units and local maxima that plain gradients never get past and random search
does. A smoothed loss has far fewer. There are three ways to smooth, and all fade over a run. Soft slopes act in the
backward pass of each ReLU. Jitter is noise within the budget, so every noisy point is also a candidate. Blur is noise
as strong as a large change of every feature at once: under L2, L1 and L0 that shows which few features deserve one.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.attacks.batch import SearchBatch
from unmask.attacks.losses import margin_loss
from unmask.attacks.softening import ReluMode, Widths, measure_widths, softened
from unmask.threats import Region
from unmask.threats.lp import unit

SOFT = 0.7  # slopes about as wide as the budget moves a layer
SOFTER = (6.0, 3.0, 10.0)  # where the budget can go to a few features, it moves some units far more than the mean
JITTER, BLURS = 1.5, (0.22, 0.3, 0.12)
MOMENTUM, BLURRED_MOMENTUM = 0.5, 0.8
QUIET_END = 0.2  # the share of steps that run without smoothing
MEASURED_LANES = 8


class Smoothing:
    """Jitter and soft slopes for one run, and the running mean of the gradients that they give."""

    def __init__(self, batch: SearchBatch, region: Region, steps: int, *, jitter: float, soften: float) -> None:
        self.threat, self.steps, self.jitter, self.soften = batch.threat, steps, jitter, soften
        self.widths = _widths(batch, region) if soften else {}
        if jitter:
            self.noise, self.state = _noise(batch, steps), batch.track(mean=region.blank())

    def around(self, delta: Tensor, step: int, region: Region) -> Tensor:
        if (strength := self.jitter * self._left(step)) <= 0:
            return delta
        return self.threat.project(delta.addcmul(self.noise(step), self.threat.jitter(region), value=strength), region)

    def slopes(self, step: int) -> ReluMode | None:
        strength = self.soften * self._left(step)
        return softened(self.widths, strength) if self.widths and strength > 0 else None

    def averaged(self, gradient: Tensor) -> Tensor:
        mean: Tensor = self.state.mean.mul_(MOMENTUM).add_(unit(gradient)) if self.jitter else gradient
        return mean

    def _left(self, step: int) -> float:
        return 1 - step / ((1 - QUIET_END) * self.steps)


def blurred_ascent(batch: SearchBatch, region: Region, blur: float, steps: int) -> Tensor:
    """Ascends the blurred loss from the row. The noisy points lie far outside the budget, so none is a candidate."""
    delta, mean, noise = torch.zeros_like(region.x), torch.zeros_like(region.x), _noise(batch, steps)
    with batch.outside_budget():
        for step in range(steps):
            noisy = delta.addcmul(noise(step), region.space.width, value=blur * (1 - 0.5 * step / steps))
            mean.mul_(BLURRED_MOMENTUM).add_(unit(batch.gradient(region.clip(noisy), margin_loss)[1]))
            direction = batch.threat.direction(mean, delta, region)
            delta = batch.threat.project(delta.add(direction, alpha=cosine(0.5, 0.1, step, steps)), region)
    return delta


def _noise(batch: SearchBatch, steps: int) -> Callable[[int], Tensor]:
    """Returns standard normal noise for each step. One draw, read at shifting offsets, serves them all."""
    width = batch.region.variables
    pool = batch.region.x.new_empty(len(batch) * width + 61 * steps).normal_(generator=batch.generator)
    return lambda step: pool[61 * step :][: len(batch) * width].view(-1, width)


def _widths(batch: SearchBatch, region: Region) -> Widths:
    """Returns the widths of soft slopes. They are measured once for each size of budget, on a few lanes."""
    size = round(2 * math.log2(max(1e-30, float(region.radius.median()))))
    if size not in batch.widths:
        threat, oracle = batch.threat, batch.oracle
        lanes = torch.arange(min(len(region), MEASURED_LANES, oracle.batch_size), device=region.x.device)
        few, start = region[lanes], threat.extreme(region[lanes], batch.generator) / 2
        margin, labels = oracle.criterion.margin, batch.labels[lanes]
        query = partial(oracle.gradient, objective=lambda scores, _, part: -margin(scores, labels[part]))
        point, pull_back = threat.linearised(start, few)
        gradient = pull_back(query(point)[2]).nan_to_num(0, 0, 0)
        moved = threat.render(threat.project(start + threat.direction(gradient, start, few), few), few)
        batch.widths[size] = {}
        with suppress(Exception):  # a model that cannot take soft slopes goes without
            with softened(widths := measure_widths(oracle, few.x, moved), 1):
                scores = query(moved)[0]
            # A defence that follows its own gradient while it predicts would answer differently.
            if oracle.random or torch.allclose(scores, query(moved)[0], 1e-2, 1e-2 * oracle.typical_gap):
                batch.widths[size] = widths
    return batch.widths[size]
