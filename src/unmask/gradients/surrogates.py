"""Smooth stand-ins for operations whose own slope is useless. Only their gradients are ever used."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unmask.targets.model import applied


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, x: Tensor, backward: Callable[..., Tensor] | None) -> Tensor:
        ctx.given = None if backward is None else partial(backward, x.detach())
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        with torch.enable_grad():  # the user's function may use autograd itself
            return None, gradient if ctx.given is None else ctx.given(gradient), None


def with_backward(value: Tensor, x: Tensor, backward: Callable[..., Tensor] | None) -> Tensor:
    """Exactly `value`, whose gradient goes to `x` as `backward(x, gradient)`, or unchanged for None."""
    return applied(_WithBackward, value, x, backward)


def straight_through(value: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `stand_in`."""
    with torch.inference_mode(False), torch.enable_grad():
        return with_backward(value.detach(), stand_in.to(value.device, value.dtype).expand_as(value), None)


def soft_choice(scores: Tensor, axis: int) -> Tensor:
    """Weights that favour the best entry along `axis`, at a temperature that lets the runners-up count."""
    best = scores.detach().topk(min(3, scores.shape[axis]), dim=axis).values
    spread = (best.amax(axis) - best.amin(axis)).nan_to_num(0, 0, 0).mean().clamp(min=1e-30)
    return (scores * (2 / spread)).softmax(axis)
