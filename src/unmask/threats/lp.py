"""The four Lp threats, each exact on the intersection of its ball with the bounds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.threats.arrays import Norm
from unmask.threats.searches import (
    BLURRED_STEPS,
    COUNTED_FEATURES,
    DENSE_STEPS,
    EVERY_FEATURE,
    FEW_FEATURES,
    SPARSE_STEPS,
    SQUARES,
)
from unmask.threats.solvers import TINY, greedy_share, largest, rescaled, row_sum, soft_threshold, water_level
from unmask.threats.space import Region, Space
from unmask.threats.units import Units


def unit(values: Tensor) -> Tensor:
    """Scales each row to Euclidean length 1. Zero rows stay zero."""
    scaled = rescaled(values)
    return scaled.div_(torch.linalg.vector_norm(scaled, dim=1, keepdim=True).clamp(min=1))


def _weights(gradient: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient's sizes and the gap, in units of the largest entry."""
    weight = gradient.abs()
    top = weight.amax(1, keepdim=True).clamp(min=TINY)
    return weight.div_(top), (gap.clamp(min=0) / top).clamp(max=1 / TINY)


@dataclass(frozen=True)
class Linf(Norm):
    """No feature changes by more than `eps`."""

    name, symbol, order = "linf", "L∞", math.inf
    searches = (*Norm.searches, SQUARES, EVERY_FEATURE, DENSE_STEPS)

    def in_words(self, units: Units) -> str:
        return f"No {units.part} changes by more than {units.amount(self.eps)}."

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(1)

    def project(self, delta: Tensor, region: Region) -> Tensor:
        return delta.clamp(*region.within_radius)

    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        return gradient.sign().mul_(region.radius)

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return region.clip(region.uniform(generator).mul_(region.radius))

    def extreme(self, region: Region, generator: torch.Generator) -> Tensor:
        return region.clip(region.uniform(generator).sign_().mul_(region.radius))

    def shortest_move(self, gradient: Tensor, gap: Tensor, region: Region) -> Tensor:
        weight, gap = _weights(gradient, gap)
        level = water_level(weight, region.room(gradient).mul_(weight), gap)
        return region.clip(gradient.sign().mul_(level))

    def _whole_levels(self, delta: Tensor, region: Region) -> Tensor:
        step = region.space.level_step
        reach = (region.radius * (1 + 1e-6) / step).floor() * step
        return delta.clamp(-reach, reach)


@dataclass(frozen=True)
class L2(Norm):
    """The change has Euclidean length at most `eps`."""

    name, symbol, order = "l2", "L2", 2
    searches = (*Norm.searches, SQUARES, FEW_FEATURES, DENSE_STEPS, BLURRED_STEPS)

    def in_words(self, units: Units) -> str:
        each = units.amount(self.eps / math.sqrt(units.features))
        return f"Spread evenly, the change moves each {units.part} by {each}. It may also be put on a few."

    def size(self, delta: Tensor) -> Tensor:
        sizes: Tensor = torch.linalg.vector_norm(delta, dim=1)
        return sizes

    def project(self, delta: Tensor, region: Region) -> Tensor:
        # The answer is clip(t·delta) for the largest t <= 1 that fits.
        squares = delta.square()
        level = water_level(squares, region.clip(delta).square_(), region.radius.square())
        return region.clip(delta * level.clamp(max=1).sqrt())

    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        return unit(region.unblocked(gradient, delta)).mul_(region.radius)

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return region.clip(unit(region.normal(generator)).mul_(region.radius))

    def extreme(self, region: Region, generator: torch.Generator) -> Tensor:
        return self.project(region.normal(generator).mul_(100 * region.radius), region)

    def shortest_move(self, gradient: Tensor, gap: Tensor, region: Region) -> Tensor:
        weight, gap = _weights(gradient, gap)
        level = water_level(weight.square(), region.room(gradient).mul_(weight), gap)
        return region.clip(weight.copysign_(gradient).mul_(level))


@dataclass(frozen=True)
class L1(Norm):
    """The changes of all features sum to at most `eps`."""

    name, symbol, order = "l1", "L1", 1
    searches = (*Norm.searches, SQUARES, FEW_FEATURES, SPARSE_STEPS, BLURRED_STEPS)

    def in_words(self, units: Units) -> str:
        if units.span is None:
            return f"The changes to all {units.features:,} values add up to at most {self.eps:.3g}."
        ends = "from black to white" if units.image else "across the whole range"
        return f"In total, as much as turning {self.eps / units.span:.3g} of the {units.features:,} values {ends}."

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(1)

    def project(self, delta: Tensor, region: Region) -> Tensor:
        return soft_threshold(delta.abs(), region.room(delta), region.radius).copysign_(delta)

    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        # The best corner of ball ∩ box: the steepest features, each as far as it can go.
        room = region.room(gradient)
        return greedy_share(gradient.abs().mul_(room.sign()), room, region.radius).mul_(room).copysign_(gradient)

    def sparse_direction(self, gradient: Tensor, count: Tensor, region: Region) -> Tensor:
        signs = largest(gradient.abs(), count).mul_(gradient.sign())
        return signs * (region.radius / row_sum(signs.abs()).clamp(min=1))

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        return self.project(region.normal(generator).mul_(region.space.width), region)

    def uniform(self, region: Region, generator: torch.Generator) -> Tensor:
        noise = region.uniform(generator)
        lengths = noise.abs().clamp_(min=TINY).log_().neg_()
        return region.clip((lengths * (region.radius / (1 + row_sum(lengths)))).copysign_(noise))

    def shortest_move(self, gradient: Tensor, gap: Tensor, region: Region) -> Tensor:
        weight, gap = _weights(gradient, gap)
        room = region.room(gradient)
        return (greedy_share(weight * (room > 0), weight * room, gap) * room * (weight > 0)).copysign_(gradient)

    def jitter(self, region: Region) -> Tensor:
        return 0.2 * region.radius.clamp(max=region.space.span)

    def per_feature(self, space: Space) -> float:
        return self.eps / math.sqrt(space.features)  # L1 attacks are sparse


@dataclass(frozen=True)
class L0(Norm):
    """At most `eps` features change, each by any amount. A colour pixel is three features."""

    name, symbol, order = "l0", "L0", 0
    searches = (*Norm.searches, SQUARES, FEW_FEATURES, COUNTED_FEATURES)
    unit = "changed features"

    def in_words(self, units: Units) -> str:
        return f"At most {math.floor(self.eps)} of the {units.features:,} values change, each by any amount."

    def size(self, delta: Tensor) -> Tensor:
        return delta.sign().abs_().sum(1)

    def project(self, delta: Tensor, region: Region) -> Tensor:
        clipped = region.clip(delta)
        return clipped * largest(clipped * (2 * delta - clipped), region.radius.floor())

    def direction(self, gradient: Tensor, delta: Tensor, region: Region) -> Tensor:
        return rescaled(region.unblocked(gradient, delta) * region.space.width).mul_(2 * region.space.width)

    def sample(self, region: Region, generator: torch.Generator) -> Tensor:
        noise = region.uniform(generator)
        corner = region.corner(noise)
        return corner * largest(noise.abs() * (corner != 0), region.radius.floor())

    def shortest_move(self, gradient: Tensor, gap: Tensor, region: Region) -> Tensor:
        weight, gap = _weights(gradient, gap)
        room = region.room(gradient)
        bounded = (region.space.upper - region.space.lower).isfinite()
        gain = weight * room
        share = greedy_share(gain, gain, gap) * (gain > 0)
        # A feature costs the same however far it goes, so it goes to its bound if it has one.
        return (torch.where(bounded, share.ceil(), 2 * share) * room).copysign_(gradient)

    def jitter(self, region: Region) -> Tensor:
        return 0.2 * region.space.width

    def per_feature(self, space: Space) -> float:
        return space.span * math.sqrt(self.eps / space.features)

    def _whole_levels(self, delta: Tensor, region: Region) -> Tensor:
        return delta
