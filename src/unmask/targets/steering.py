"""Change a model's scores so that they give the answer of its `predict`, and still lead a search towards its boundary.

A margin becomes positive for whatever `predict` answers, and falls steadily as the scores turn against that answer.
Only constants are added, so the gradients stay those of the scores.
"""

import torch
from torch import Tensor

LEAD = 1e-2  # of an answer on whose boundary the scores are
LEAST_LEAD = 1e-4  # as a share of the scores, which is more than the judge's tolerance
SUREST = 1e-12  # probabilities are kept this far from 0 and 1


def as_logits(scores: Tensor, *, probabilities: bool) -> Tensor:
    """A classifier's scores as logits, with a column for each class."""
    table = scores.reshape(len(scores), -1).double()
    if table.shape[1] > 1:
        return table.clamp(min=torch.finfo(table.dtype).tiny).log() if probabilities else table
    return torch.cat([torch.zeros_like(table), table.logit(SUREST) if probabilities else table], 1)


def with_class(logits: Tensor, columns: Tensor) -> Tensor:
    """The logits with each row's given column on top. A column of -1 leaves its row alone."""
    fixed, column = logits.detach().nan_to_num(neginf=-1e4), columns.clamp(min=0)[:, None]
    best_other = fixed.scatter(1, column, -torch.inf).amax(1, keepdim=True)
    margin = fixed.gather(1, column) - best_other
    lift = (_steered(margin, best_other.abs() + margin.abs()) - margin).masked_fill(columns[:, None] < 0, 0)
    return logits.where(logits != -torch.inf, fixed).scatter_add(1, column, lift)


def with_labels(scores: Tensor, present: Tensor, *, probabilities: bool) -> Tensor:
    """A score for each label, in the form in which it came, that shows exactly the labels which are `present`."""
    logits = scores.double().logit(SUREST) if probabilities else scores.double()
    fixed, sides = logits.detach(), torch.where(present, 1, -1)
    logits = logits + (sides * _steered(sides * fixed, fixed.abs().amax(1, keepdim=True)) - fixed)
    return logits.sigmoid() if probabilities else logits


def _steered(margin: Tensor, size: Tensor) -> Tensor:
    overruled = (LEAD / (1 + margin.abs())).maximum(LEAST_LEAD * (1 + size))
    return overruled.where(margin < 0, margin + LEAD)
