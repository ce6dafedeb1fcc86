"""Repairs for single operations whose own slope is useless."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unmask.gradients import operations as ops
from unmask.gradients.base import Repair
from unmask.gradients.mode import RepairMode
from unmask.gradients.operations import Call, TracedCall
from unmask.gradients.surrogates import for_whole_step, soft_choice, soft_step, straight_through

FLOAT_STEPS = ops.ROUNDINGS | ops.FAKE_QUANTISERS | ops.SIGNS | ops.SAWTEETH | {"floor_divide"}
WHOLE_STEPS = {*ops.COMPARISONS, *ops.CHOICES, *ops.BINNINGS, *ops.CASTS}  # these give integers or booleans


class Step(Repair):
    kind, fault = "shattered", "a step, whose slope says nothing about where it jumps"
    remedy, operations = "pass through the step", FLOAT_STEPS | WHOLE_STEPS

    @classmethod
    def matches(cls, traced: TracedCall) -> bool:
        if not super().matches(traced):
            return False
        if traced.call.name in FLOAT_STEPS:
            return traced.result.is_floating_point()
        return ops.is_whole(traced.result) and any(tensor.is_floating_point() for tensor in traced.call.inputs())

    def for_operation(self, call: Call, mode: RepairMode) -> Any:
        if call.name in FLOAT_STEPS:
            return _with_slope_of(lambda _: _without_step(call), call)
        result = call.run()
        whole = [tensor for tensor in ops.tensors_in(result) if ops.is_whole(tensor)]
        if whole and torch.is_grad_enabled() and (soft := for_whole_step(call)):
            mode.relaxations.attach(whole[0], *soft)
        return result


class Saturation(Repair):
    kind, fault = "vanishing", "a function driven so far into saturation that it is flat"
    remedy, operations = "widen its slope", ops.SQUASHES
    rank = 1  # exact scores from before the function beat a wider slope

    @classmethod
    def matches(cls, traced: TracedCall) -> bool:
        name, before, after = traced.call.name, traced.floats, traced.result
        if name not in cls.operations or before is None:
            return False
        if name in ("clamp", "hardtanh"):  # a ReLU6 is flat for much of its input too, and none the worse
            flat = torch.minimum((before < after).float().mean(), (before > after).float().mean()) * 10
        elif name == "softmax":
            flat = (after > 1 - 1e-6).sum() / after.detach().sum()
        else:
            flat = (before.abs() > (20 if name in ("atan", "softsign") else 6)).float().mean()
        return float(flat) > 0.5

    def for_operation(self, call: Call, mode: RepairMode) -> Any:
        return _with_slope_of(lambda value: _widened(call, value), call)


class Ripple(Repair):
    kind, fault = "shattered", "a ripple, whose slope swamps the trend"
    remedy, operations = "leave its slope out", ops.RIPPLES

    @classmethod
    def matches(cls, traced: TracedCall) -> bool:
        angles = traced.floats
        return super().matches(traced) and angles is not None and bool(angles.max() - angles.min() > 4 * math.pi)

    def for_operation(self, call: Call, mode: RepairMode) -> Any:
        return _with_slope_of(lambda _: 0 * call.args[0], call)


class Singularity(Repair):
    kind, fault = "exploding", "a derivative that is NaN or infinite"
    remedy, operations = "set those entries to 0", ops.SINGULAR
    only_if_not_finite = True

    def for_operation(self, call: Call, mode: RepairMode) -> Any:
        return call.run() if call.in_place else call.run_on(_with_finite_gradient)


def _with_slope_of(stand_in: Callable[[Tensor], Tensor], call: Call) -> Any:
    """The call's value, with the gradient of what `stand_in` returns when it is given that value."""
    value = call.run_on(lambda tensor: tensor.detach().clone())
    repaired = straight_through(value, stand_in(value))
    return call.args[0].copy_(repaired) if call.in_place else repaired


def _without_step(call: Call) -> Any:
    x = call.args[0]
    if call.name == "floor_divide":
        return x / call.argument(1, "other")
    if call.name in ops.SAWTEETH:  # x minus a staircase that follows x
        return 0 * x
    if call.name in ops.SIGNS:
        return soft_step(x) * (1 if call.name == "heaviside" else 2)
    return x.clone()


def _widened(call: Call, value: Tensor) -> Tensor:
    if call.name == "softmax":
        axis = call.argument(1, "dim")
        return soft_choice(call.args[0], -1 if axis is None else axis)
    low, high = value.detach().aminmax()
    middle = (low + high) / 2 if call.name in ("clamp", "hardtanh") else 0
    return (high - low) * soft_step(call.args[0] - middle)


def _with_finite_gradient(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0, 0, 0))
    return alias
