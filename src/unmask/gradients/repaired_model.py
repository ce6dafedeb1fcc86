"""A module with the model's own answers, whose backward pass to the input goes through a repaired view."""

from typing import Any

import torch
from torch import Tensor, nn

from unmask.record import Finding
from unmask.targets.base import Target
from unmask.targets.model import ModelTarget, applied
from unmask.targets.state import audit_mode

LARGE_LEAD = 20


class RepairedModel(nn.Module):
    """What `repair` returns. If the model returns a tuple or a dict, this returns the entry with the scores."""

    def __init__(self, target: ModelTarget, view: Target, findings: list[Finding]) -> None:
        super().__init__()
        self.model, self.findings = target.model, findings
        self._target, self._view = target, view
        self.training = getattr(target.model, "training", False)

    def forward(self, x: Tensor) -> Tensor:
        target = self._target
        if self._view is target or not (x.requires_grad and torch.is_grad_enabled()):
            return torch.as_tensor(target.reader.pick(target.call(x)))
        answer = torch.as_tensor(target.reader.pick(target.call(x.detach().clone())))
        return applied(_RepairedBackward, answer, x, self)

    def _input_gradient(self, x: Tensor, answer: Tensor, weights: Tensor) -> Tensor:
        """The gradient of `sum(weights * answer)` by the view, whose scores are logits or their like."""
        reader, view = self._target.reader, self._view
        weights, answer = (part.reshape(len(x), -1).float().nan_to_num(0) for part in (weights, answer))
        probabilities = reader.form == "probabilities"
        factor, label = _cross_entropy_in(answer, weights)
        weights = weights * answer if probabilities and not view.stands_in else weights
        if weights.shape[1] == 1:  # the only score is the second class's
            weights = torch.cat([torch.zeros_like(weights), weights], 1)

        def objective(scores: Tensor, _: Tensor, part: slice) -> Tensor:
            if not view.stands_in:
                return (scores.nan_to_num(0, 0, 0) * weights[part]).sum(1)
            # The scores that stand in may be huge, so they are softened, and the loss's own fading is left out.
            gap = view.criterion.leads(scores.detach()).clamp(min=1)[:, None]
            others = (scores.detach() / (gap / LARGE_LEAD).clamp(min=1)).scatter(1, label[part], -torch.inf)
            anew = factor[part] * others.softmax(1).scatter(1, label[part], -1)
            given = weights[part] * ((scores / gap).softmax(1) if probabilities else scores.nan_to_num(0, 0, 0))
            return torch.where(factor[part] != 0, anew * scores.nan_to_num(0, 0, 0), given).sum(1)

        with audit_mode(self.model, x.device, keep_mode=True):
            return view.gradient(x.flatten(1), objective)[2].reshape(x.shape)


class _RepairedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, answer: Tensor, x: Tensor, model: RepairedModel) -> Tensor:
        ctx.model, ctx.saved = model, (x.detach().clone(), answer.detach())
        return answer.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, Tensor, None]:
        return weights, ctx.model._input_gradient(*ctx.saved, weights), None


def _cross_entropy_in(answer: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The factor and the class for which `weights` are the gradient of cross-entropy at `answer`. Else the factor is 0.

    Those weights head for the answer's runner-up, which a defence is free to choose, or are lost to rounding. So this
    loss is taken afresh on the scores that stand in.
    """
    chances = answer.double().softmax(1)
    ratios = (weights / chances).masked_fill(chances < 1e-30, torch.nan)
    label = (ratios - ratios.nanmedian(1, keepdim=True).values).abs().nan_to_num(0).argmax(1, keepdim=True)
    others = ratios.scatter(1, label, torch.nan)
    factor = others.nanmedian(1, keepdim=True).values.nan_to_num(0)
    fits = ((others - factor).abs().nan_to_num(0) <= 1e-2 * factor.abs()).all(1, keepdim=True)
    return (factor * (fits & (others.isfinite().sum(1, keepdim=True) > 1))).float(), label
