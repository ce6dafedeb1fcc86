"""Smooth stand-ins for operations whose own slope is useless. Only their gradients are ever used."""

import math
from typing import Any

import torch
from torch import Tensor

from unmask.gradients import operations as ops
from unmask.gradients.operations import Call
from unmask.gradients.suspects import Family
from unmask.targets.model import applied

FLOAT_STEPS = ops.ROUNDINGS | ops.FAKE_QUANTISERS | ops.SIGNS | ops.SAWTEETH | {"floor_divide"}
WHOLE_STEPS = {*ops.COMPARISONS, *ops.CHOICES, *ops.BINNINGS, *ops.CASTS}


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def graft(value: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `stand_in`."""
    with torch.inference_mode(False), torch.enable_grad():
        return applied(_Graft, value.detach(), stand_in.to(value.device, value.dtype).expand_as(value))


def step_family(call: Call, before: Tensor | None, result: Tensor) -> Family | None:
    """Whether an operation, seen with real values, is worth an experiment. `before` is its first argument."""
    first = call.argument(0)
    if not isinstance(first, Tensor):
        return None
    if call.name in FLOAT_STEPS and result.is_floating_point():
        return "step"
    if call.name in WHOLE_STEPS and ops.is_whole(result) and any(t.is_floating_point() for t in call.inputs()):
        return "step"
    if call.name in ops.SINGULAR:
        return "singular"
    if before is None or not before.is_floating_point() or before.numel() < 2:
        return None
    if call.name in ops.RIPPLES:
        return "ripple" if before.max() - before.min() > 4 * math.pi else None
    return "squash" if _flat_share(call.name, before, result.detach()) > 0.5 else None


def _flat_share(name: str, before: Tensor, after: Tensor) -> float:
    if name in ("clamp", "hardtanh"):  # a ReLU6 is flat for much of its input too, and none the worse
        return float(torch.minimum((before < after).float().mean(), (before > after).float().mean()) * 10)
    if name == "softmax":
        return float((after > 1 - 1e-6).sum() / after.sum())
    return float((before.abs() > (20 if name in ("atan", "softsign") else 6)).float().mean())


def _softened(values: Tensor) -> Tensor:
    """Rescaled so that a typical entry lies on the slope of a sigmoid."""
    typical = values.detach().abs().nan_to_num(0, 0, 0).mean().clamp(min=1e-30)
    return values * (2 / typical)


def for_float_step(call: Call) -> Tensor:
    x: Tensor = call.args[0]
    if call.name == "floor_divide":
        quotient: Tensor = x / call.argument(1, "other")
        return quotient
    if call.name in ops.SAWTEETH:  # x minus a staircase that follows x
        return 0 * x
    if call.name in ops.SIGNS:
        return _softened(x).sigmoid() * (1 if call.name == "heaviside" else 2)
    return x.clone()


def for_squash(call: Call, value: Tensor) -> Tensor:
    x: Tensor = call.args[0]
    if call.name == "softmax":
        axis = call.argument(1, "dim")
        return soft_choice(x, -1 if axis is None else axis)
    low, high = value.detach().aminmax()
    middle = (low + high) / 2 if call.name in ("clamp", "hardtanh") else 0
    return (high - low) * _softened(x - middle).sigmoid()


def soft_choice(scores: Tensor, axis: int) -> Tensor:
    """Weights that favour the best entry along `axis`, at a temperature that lets the runners-up count."""
    best = scores.detach().topk(min(3, scores.shape[axis]), dim=axis).values
    spread = (best.amax(axis) - best.amin(axis)).nan_to_num(0, 0, 0).mean().clamp(min=1e-30)
    return (scores * (2 / spread)).softmax(axis)


def for_whole_step(call: Call) -> tuple[Tensor, Tensor | None] | None:
    """A float stand-in for an integer or boolean result; for an index, also the weights of its choices."""
    x: Tensor = call.args[0]
    if call.name in ops.COMPARISONS:
        return _softened(ops.COMPARISONS[call.name] * (x - call.argument(1, "other"))).sigmoid(), None
    if call.name in ops.BINNINGS:
        edges, values = (
            (call.argument(1, "boundaries"), x) if call.name == "bucketize" else (x, call.argument(1, "input"))
        )
        return values * (edges.shape[-1] / (edges.max() - edges.min()).clamp(min=1e-30).detach()), None
    if call.name in ops.CHOICES:
        axis = call.argument(1, "dim")
        if not isinstance(axis, int):
            return None
        weights = soft_choice(ops.CHOICES[call.name] * x, axis).movedim(axis, -1)
        return weights @ torch.arange(weights.shape[-1]).to(weights), weights
    return x.clone(), None
