"""Search a reduced network for an example, from the points at which its relaxations are least (Zhang et al. 2022)."""

import torch
from torch import Tensor

from unmask.attacks.ascent import cosine
from unmask.provers.networks.dual import Work
from unmask.provers.networks.reduced import Forms, ReducedNetwork

LAST_STEP = 0.02  # as a share of the first
MOMENTUM = 0.7  # without it, steps zigzag across the kinks on which the least margin lies


def descend(
    network: ReducedNetwork, forms: Forms, points: Tensor, steps: int, first_step: float, work: Work
) -> tuple[Tensor, Tensor]:
    """Lower each column's form from its own point. Returns the lowest true values, and the points that gave them."""
    work.spend((steps + 1) * network.cost(points.shape[1]))
    weights, constant = forms.weights.float().T.contiguous(), forms.constant.float()
    lowest, best, mean = torch.full_like(constant, torch.inf), points, torch.zeros_like(points)
    for step in range(steps + 1):
        variables, inputs = network.evaluate(points)
        values = constant + (weights * variables).sum(0)
        best, lowest = best.lerp(points, (values < lowest).to(points)), lowest.fmin(values)
        if step < steps:
            gradients = weights.clone()
            for layer, z in zip(reversed(network.layers), reversed(inputs), strict=True):
                layer.carry_back(gradients[layer.variables] * layer.kind.slope(z), gradients)
            mean.lerp_(gradients[: network.inputs], 1 - MOMENTUM)
            points = network.region.descended(points, mean, cosine(first_step, LAST_STEP * first_step, step, steps))
    return lowest, best
