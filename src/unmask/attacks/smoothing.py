"""Gradients of a smoothed loss.

A trained network's loss has dead units and local maxima that plain gradients never get past and random search
does. A smoothed loss has far fewer. There are three ways to smooth, and all fade over a run. Soft slopes act in the
backward pass of hard units. Jitter is noise within the budget, so every noisy point is also a candidate. Blur is noise
as strong as a large change of every feature at once: under L2, L1 and L0 that shows which few features deserve one.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import torch
from torch import Tensor

from unmask.attacks.ascent import Sharp, annealed, ascend
from unmask.attacks.batch import SearchBatch
from unmask.attacks.calls import Steps
from unmask.attacks.losses import margin_loss
from unmask.attacks.softening import RELU, STAIRS, Slopes, Softened, measure_widths
from unmask.core.shard import Widths
from unmask.targets.slopes import in_forward_passes
from unmask.threats import Region
from unmask.threats.lp import unit

SOFT = 0.7  # slopes about as wide as the budget moves a layer
SOFTER = (6.0, 3.0, 10.0)  # where the budget can go to a few features, it moves some units far more than the mean
JITTER, BLURS = 1.5, (0.22, 0.3, 0.14)
MOMENTUM, BLURRED_MOMENTUM = 0.5, 0.8
QUIET_END = 0.2  # the share of steps that run without smoothing
MEASURED_LANES = 8


class Smoothing(Sharp):
    """Jitter and soft slopes for one run, and the running mean of the gradients that they give."""

    def __init__(
        self, batch: SearchBatch, region: Region, steps: int, *, jitter: float, soften: float, momentum: float = 0
    ) -> None:
        self.threat = batch.threat
        self.steps = steps
        self.jitter = jitter
        self.soften = soften
        self.momentum = momentum or (MOMENTUM if jitter else 0)
        self.widths = _widths(batch, region) if soften else {}
        if jitter:
            self.noise = _noise(batch, steps)
        if self.momentum:
            self.state = batch.track(mean=region.blank())

    def with_even_stairs(self) -> Self:
        """Leaves each rounding its slope of 1."""
        self.widths = {layer: widths for layer, widths in self.widths.items() if layer.unit != STAIRS}
        return self

    def around(self, delta: Tensor, step: int, region: Region) -> Tensor:
        strength = self.jitter * self._left(step)
        if strength <= 0:
            return delta
        return self.threat.project(delta.addcmul(self.noise(step), self.threat.jitter(region), value=strength), region)

    def slopes(self, step: int) -> Slopes | None:
        strength = max(0, self.soften * self._left(step))
        has_soft_units = any(strength > 0 or layer.unit != RELU for layer in self.widths)
        return Slopes(self.widths, strength) if has_soft_units else None

    def averaged(self, gradient: Tensor) -> Tensor:
        if not self.momentum:
            return gradient
        mean: Tensor = self.state.mean.mul_(self.momentum).add_(unit(gradient))
        return mean

    def _left(self, step: int) -> float:
        return 1 - step / ((1 - QUIET_END) * self.steps)


class Blur(Sharp):
    """Noise of a share of the input's range on every feature, which falls to half over the run."""

    def __init__(self, batch: SearchBatch, share: float, steps: int) -> None:
        self.share = share
        self.steps = steps
        self.noise = _noise(batch, steps)
        self.mean = torch.zeros_like(batch.region.x)

    def around(self, delta: Tensor, step: int, region: Region) -> Tensor:
        strength = self.share * (1 - 0.5 * step / self.steps)
        return region.clip(delta.addcmul(self.noise(step), region.space.width, value=strength))

    def averaged(self, gradient: Tensor) -> Tensor:
        return self.mean.mul_(BLURRED_MOMENTUM).add_(unit(gradient))


def blurred_ascent(batch: SearchBatch, radius: Tensor, share: float, steps: int) -> Steps[Tensor]:
    """Ascends the blurred loss from the row. The noisy points lie far outside the budget, so none is a candidate."""
    blur = Blur(batch, share, steps)
    rule = annealed(0.5, 0.1, smoothing=blur)
    start = torch.zeros_like(batch.region.x)
    with batch.outside_budget(radius):
        state = yield from ascend(batch, margin_loss, rule, start, steps, smoothing=blur, look_at_end=False)
    delta: Tensor = state.delta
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
            widths = measure_widths(oracle, few.x, moved)
            with in_forward_passes(Softened([(len(moved), Slopes(widths, 1))])):
                scores = query(moved)[0]
            # A defence that follows its own gradient while it predicts would answer differently.
            if oracle.random or torch.allclose(scores, query(moved)[0], 1e-2, 1e-2 * oracle.typical_gap):
                batch.widths[size] = widths
    return batch.widths[size]
