"""Losses, all maximised. DLR is from Croce and Hein, "Reliable evaluation of adversarial robustness" (2020)."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.attacks.batch import Aim, ClosedLoss, Loss
from unmask.errors import InputError, unknown

SOFTNESS = 0.08  # of the spread of the five best scores

# (scores, labels) or (scores, labels, x_adv, x) -> one value a row
UserLoss = Callable[..., Tensor]


def _margin(scores: Tensor, aim: Aim) -> Tensor:
    """Returns how far the rival, or else the best wrong class, leads. Its gradient does not saturate."""
    if aim.rivals is None:
        return -aim.criterion.margin(scores, aim.labels, aim.goals)
    return (scores.gather(1, aim.rivals[:, None]) - scores.gather(1, aim.labels[:, None]))[:, 0]


def _soft_margin(scores: Tensor, aim: Aim) -> Tensor:
    """Returns a margin in which several wrong classes pull at once, as in cross-entropy, at any scale of scores."""
    if aim.rivals is not None or aim.goals is not None:
        return _margin(scores, aim)
    temperature = _temperature(scores.detach())
    wrong = scores.scatter(1, aim.labels[:, None], -torch.inf)
    soft_best = temperature * (wrong / temperature).logsumexp(1, keepdim=True)
    return (soft_best - scores.gather(1, aim.labels[:, None]))[:, 0]


def _temperature(scores: Tensor) -> Tensor:
    best = scores.topk(min(5, scores.shape[1]), dim=1).values
    return (best[:, :1] - best[:, -1:]).mul_(SOFTNESS).nan_to_num_(posinf=1).clamp_(min=1e-12)


def _margin_differentiated(
    scores: Tensor, labels: Tensor, goals: Tensor | None, rivals: Tensor | None
) -> tuple[Tensor, Tensor]:
    towards_goal = goals if rivals is None else None
    own = (labels if towards_goal is None else towards_goal)[:, None]
    if rivals is None:
        best_other, other = scores.scatter(1, own, -torch.inf).max(1, keepdim=True)
    else:
        best_other = scores.gather(1, other := rivals[:, None])
    lead = (best_other - scores.gather(1, own)).view(-1)
    slopes = torch.zeros_like(scores).scatter_(1, other, 1).scatter_(1, own, -1)
    return (lead, slopes) if towards_goal is None else (-lead, -slopes)


def _soft_margin_differentiated(
    scores: Tensor, labels: Tensor, goals: Tensor | None, rivals: Tensor | None
) -> tuple[Tensor, Tensor]:
    if rivals is not None or goals is not None:
        return _margin_differentiated(scores, labels, goals, rivals)
    own, temperature = labels[:, None], _temperature(scores)
    wrong = scores.scatter(1, own, -torch.inf)
    pulls = (wrong / temperature).softmax(1)
    soft_best = torch.addcmul(wrong.amax(1, keepdim=True), temperature, pulls.amax(1, keepdim=True).log_(), value=-1)
    return (soft_best - scores.gather(1, own)).view(-1), pulls.scatter_(1, own, -1)


margin_loss = ClosedLoss(_margin, _margin_differentiated)
soft_margin = ClosedLoss(_soft_margin, _soft_margin_differentiated)


def cross_entropy(scores: Tensor, aim: Aim) -> Tensor:
    if aim.goals is None:
        return F.cross_entropy(scores, aim.labels, reduction="none")
    return -F.cross_entropy(scores, aim.goals, reduction="none")


def dlr(scores: Tensor, aim: Aim) -> Tensor:
    """Returns the margin divided by the spread of the best scores, or the plain margin if classes are too few."""
    needed = 3 if aim.rivals is None else 4
    if scores.shape[1] < needed:
        return margin_loss(scores, aim)
    best = scores.topk(needed, dim=1).values
    spread = (best[:, 0] - best[:, 2:].mean(1)).nan_to_num(posinf=1)
    return margin_loss(scores, aim) / (spread + 1e-12)


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "dlr": dlr, "targeted": dlr, "margin": margin_loss, "soft": soft_margin}


def required_parameters(function: Callable[..., Tensor]) -> int:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)


def resolve(loss: str | UserLoss, shape: tuple[int, ...]) -> Loss:
    if not callable(loss):
        if loss not in LOSSES:
            raise unknown("loss", loss, LOSSES)
        return LOSSES[loss]
    wants_inputs = required_parameters(loss) == 4

    def user_loss(scores: Tensor, aim: Aim) -> Tensor:
        inputs = [x.reshape(-1, *shape) for x in (aim.x_adv, aim.x)] if wants_inputs else []
        values = torch.as_tensor(loss(scores, aim.labels, *inputs))
        if values.shape != aim.labels.shape:
            raise InputError(f"the loss returned shape {tuple(values.shape)}: return one value for each row")
        return values

    return user_loss
