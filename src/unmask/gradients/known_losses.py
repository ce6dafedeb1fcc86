"""Recognise an attack's loss from its gradient at the model's answer, so that it can be taken on other scores.

That gradient heads for the answer's runner-up, which a defence is free to choose, or it is lost to rounding. On scores
that stand in for the answer, the same loss heads for the class that is really nearest.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LARGE_LEAD = 20  # scores with a larger one are softened to this
MOST_TERMS = 4  # the classes in a margin or a DLR loss


class Loss(NamedTuple):
    """For each row, `factor` times the lead of `rival` over `label`. All are columns."""

    factor: Tensor  # 0 where the loss is not known
    label: Tensor
    rival: Tensor  # -1 where all other classes pull, the nearest most

    def weights_at(self, scores: Tensor, leads: Tensor, part: slice) -> Tensor:
        label, rival = self.label[part], self.rival[part]
        nearest = (scores / (leads / LARGE_LEAD).clamp(min=1)).scatter(1, label, -torch.inf).softmax(1)
        chosen = torch.zeros_like(scores).scatter(1, rival.clamp(min=0), 1)
        return self.factor[part] * torch.where(rival < 0, nearest, chosen).scatter(1, label, -1)


def recognised(answer: Tensor, weights: Tensor) -> Loss | None:
    """The loss whose gradient at `answer` is `weights`. With two classes there is only one direction to go in."""
    if answer.shape[1] < 3:
        return None
    entropy, margin = _cross_entropy(answer, weights), _margin(answer, weights)
    return Loss(*(torch.where(entropy.factor != 0, one, other) for one, other in zip(entropy, margin, strict=True)))


def _cross_entropy(answer: Tensor, weights: Tensor) -> Loss:
    """Its weights are in proportion to the probabilities, for every class but the label."""
    chances = answer.double().softmax(1)
    ratios = (weights / chances).masked_fill(chances < 1e-30, torch.nan)
    label = (ratios - ratios.nanmedian(1, keepdim=True).values).abs().nan_to_num(0).argmax(1, keepdim=True)
    others = ratios.scatter(1, label, torch.nan)
    factor = others.nanmedian(1, keepdim=True).values.nan_to_num(0)
    fits = ((others - factor).abs().nan_to_num(0) <= 1e-2 * factor.abs()).all(1, keepdim=True)
    return Loss(
        (factor * (fits & (others.isfinite().sum(1, keepdim=True) > 1))).float(), label, -torch.ones_like(label)
    )


def _margin(answer: Tensor, weights: Tensor) -> Loss:
    """A margin or DLR has a few weights that add up to 0. The largest, but for the answer's own, is the rival's."""
    top, terms = answer.argmax(1, keepdim=True), (weights != 0).sum(1, keepdim=True)
    others = weights.scatter(1, top, 0)
    # Where two are as large, as between tied votes, the loss is taken to be one that an attack raises.
    rival = (others.abs() * (1 + 1e-3 * others.sign())).argmax(1, keepdim=True)
    fits = (terms <= MOST_TERMS) & (weights.sum(1, keepdim=True).abs() <= 1e-3 * weights.abs().sum(1, keepdim=True))
    is_runner_up = answer.gather(1, rival) == answer.scatter(1, top, -torch.inf).amax(1, keepdim=True)
    return Loss(others.gather(1, rival) * fits, top, rival.masked_fill(is_runner_up & (terms < MOST_TERMS), -1))
