"""Lower bounds on linear forms of a reduced network, from the Lagrangian dual with a multiplier for each neuron.

With no steps this is CROWN (Zhang et al. 2018), and with steps α-CROWN and β-CROWN. The search for multipliers runs in
float32 with a gradient that is written out. `certified` then works out in float64 what those multipliers prove.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.provers.networks.reduced import Forms, Layer, ReducedNetwork
from unmask.provers.networks.relaxations import Line, Relaxation
from unmask.targets.clock import running_clock

MOMENTUM, MEMORY = 0.3, 0.99  # Adam's
LAST_STEP = 0.1  # as a share of the first


class OutOfWork(Exception):
    """A row's budget of work is spent."""


@dataclass
class Work:
    """The multiplications that a row may still take."""

    left: float

    def spend(self, work: float) -> None:
        running_clock().check()
        if work > self.left:
            raise OutOfWork
        self.left -= work


class Solution(NamedTuple):
    """The best bound that was found for each column."""

    bound: Tensor  # in float32, so it proves nothing
    parameters: Tensor
    multipliers: Tensor
    coefficients: Tensor  # on the neurons' outputs
    points: Tensor  # the mean of the steps' least points, which tends to the relaxation's solution


@dataclass
class Dual:
    """One bound in each column: on its own form, with its own intervals for the neurons or with common ones."""

    network: ReducedNetwork
    forms: Forms
    lower: Tensor
    upper: Tensor

    def __post_init__(self) -> None:
        self.relaxations = self.network.relaxations(self.lower, self.upper)
        self.weights, self.constant = self.forms.weights.float().T.contiguous(), self.forms.constant.float()

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """The layers' tensors as one, with a row for each neuron and a column for each bound."""
        none = self.weights[:0]
        layers = zip(parts, self.relaxations, strict=True)
        return torch.cat([none, *(part.expand(len(own.lower), none.shape[1]) for part, own in layers)])

    def start(self) -> Tensor:
        return self.joined([own.start() for own in self.relaxations])

    def optimised(self, parameters: Tensor, steps: int, first_step: float, work: Work) -> Solution:
        """Raise the bounds by projected Adam. `first_step` is a share of a large step, and the steps shrink from it."""
        network, steps = self.network, steps if self.network.layers else 0
        work.spend((steps + 2) * network.cost(len(self.constant)))
        bound, coefficients, lines, points = self._backward(parameters)
        best, best_parameters, mean_points = bound, parameters, points.clone()
        if steps:
            limits = (own.limits(coefficients[layer.variables]) for own, layer in self._layers())
            least, most, size = (self.joined(parts) for parts in zip(*limits, strict=True))
            mean, square = torch.zeros_like(parameters), torch.full_like(parameters, 1e-30)
            for step in range(1, steps + 1):
                gradient = self._gradient(lines, points)
                mean.lerp_(gradient, 1 - MOMENTUM)
                square.mul_(MEMORY).addcmul_(gradient, gradient, value=1 - MEMORY)
                rate = (
                    first_step * LAST_STEP ** ((step - 1) / steps) * math.sqrt(1 - MEMORY**step) / (1 - MOMENTUM**step)
                )
                parameters = torch.addcmul(parameters, square.rsqrt().mul_(mean), size, value=rate).clamp_(least, most)
                bound, coefficients, lines, points = self._backward(parameters)
                best_parameters, best = best_parameters.lerp(parameters, (bound > best).to(bound)), best.fmax(bound)
                mean_points.lerp_(points, 2 / (step + 2))
            _, coefficients, lines, _ = self._backward(best_parameters)
        multipliers = self.joined([line.multiplier for line in lines])
        return Solution(best, best_parameters, multipliers, coefficients[network.inputs :], mean_points)

    def _layers(self) -> list[tuple[Relaxation, Layer]]:
        return list(zip(self.relaxations, self.network.layers, strict=True))

    def _backward(self, parameters: Tensor) -> tuple[Tensor, Tensor, list[Line], Tensor]:
        """The bounds, the coefficients on all variables, each layer's line, and the points that reach the bounds."""
        coefficients, bound, lines = self.weights.clone(), self.constant, list[Line]()
        for relaxation, layer in reversed(self._layers()):
            line = relaxation.line(coefficients[layer.variables], parameters[layer.neurons])
            layer.carry_back(line.multiplier, coefficients)
            bound = bound + torch.addcmul(line.cost, line.multiplier, layer.bias).sum(0)
            lines.insert(0, line)
        lowest, points = self.network.region.lowest(coefficients[: self.network.inputs])
        return bound + lowest, coefficients, lines, points

    def _gradient(self, lines: list[Line], points: Tensor) -> Tensor:
        """The gradient of the bounds, which comes from a pass along the lines from their least points."""
        variables, gradients = torch.empty_like(self.weights), []
        variables[: len(points)] = points
        for line, layer in zip(lines, self.network.layers, strict=True):
            variables[layer.variables], gradient = line.follow(layer.inputs(variables))
            gradients.append(gradient)
        return torch.cat(gradients)


def certified(network: ReducedNetwork, forms: Forms, lower: Tensor, upper: Tensor, multipliers: Tensor) -> Tensor:
    """A lower bound on each form, wherever every neuron's input is within that column's interval.

    Adding m·(the neuron's form − z) changes nothing but for rounding, whatever m is. The sum then falls apart into
    one term for the point and one for each neuron, and each term is at least its own minimum.
    """
    multipliers, lower, upper = multipliers.double(), lower.double(), upper.double()
    coefficients, bound = forms.weights.T.clone(memory_format=torch.contiguous_format), forms.constant - forms.error
    for layer in reversed(network.layers):
        own = multipliers[layer.neurons]
        layer.carry_back(own, coefficients)
        least = layer.kind.least(coefficients[layer.variables], own, lower[layer.neurons], upper[layer.neurons])
        bound = bound + layer.constant @ own - layer.error @ own.abs() + least.sum(0)
    bound = bound + network.region.lowest(coefficients[: network.inputs])[0]
    return bound.where(bound.isfinite(), -torch.inf)
