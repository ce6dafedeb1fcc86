"""Repairs for single operations whose own slope is useless."""

import ast
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unmask.attacks.softening import soft_stairs, soft_step
from unmask.gradients import operations as ops
from unmask.gradients import patches
from unmask.gradients.base import Repair, RepairedPass
from unmask.gradients.operations import Call, TracedCall
from unmask.gradients.surrogates import soft_choice, straight_through

FAKE_QUANTISERS = {"fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"}
SIGNS = {"sign", "sgn", "heaviside"}
CHOICES = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
BINNINGS = {"bucketize", "searchsorted"}
SQUASHES = {"sigmoid", "tanh", "erf", "atan", "softsign", "hardsigmoid", "hardtanh", "clamp", "softmax"}
SINGULAR = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "pow", "div", "reciprocal", "exp", "acos", "asin"}
SINGULAR |= {"atan2", "atanh", "norm", "vector_norm", "std", "cdist", "xlogy", "logit", "angle", "svd", "eigh", "mul"}
FLOAT_STEPS = ops.ROUNDINGS | FAKE_QUANTISERS | SIGNS | ops.SAWTEETH | {"floor_divide"}
WHOLE_STEPS = {*ops.COMPARISONS, *CHOICES, *BINNINGS, *ops.CASTS}  # these give integers or booleans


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

    def for_operation(self, call: Call, mode: RepairedPass) -> Any:
        if call.name in FLOAT_STEPS:
            return with_slope_of(lambda _: _without_step(call), call)
        result = call.run()
        whole = [tensor for tensor in ops.tensors_in(result) if ops.is_whole(tensor)]
        if whole and torch.is_grad_enabled() and (soft := _relaxation(call)):
            mode.relaxations.attach(whole[0], *soft)
        return result

    def rewritten(self, line: str) -> str | None:
        """Adds to a rounding a term that is exactly 0 and has a slope of 1."""

        def passed_through(node: ast.expr, text: patches.Text) -> str | None:
            if (name := patches.called(node)) not in ops.ROUNDINGS:
                return None
            assert isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            is_function = text(node.func.value) == "torch" and len(node.args) == 1
            if not is_function and (node.args or text(node.func.value) == "torch"):
                return None
            value, options = node.args[0] if is_function else node.func.value, [*map(ast.unparse, node.keywords)]
            rounded = f"(unrounded := {text(value)}).{name}({', '.join(options)})"
            return f"({rounded} + (unrounded - unrounded.detach()))"

        return patches.replaced(line, passed_through) if "unrounded" not in line else None


class Saturation(Repair):
    kind, fault = "vanishing", "a function driven so far into saturation that it is flat"
    remedy, operations = "widen its slope", SQUASHES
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

    def for_operation(self, call: Call, mode: RepairedPass) -> Any:
        return with_slope_of(lambda value: _widened(call, value), call)


class Ripple(Repair):
    kind, fault = "shattered", "a ripple, whose slope swamps the trend"
    remedy, operations = "leave its slope out", ("sin", "cos", "tan")

    @classmethod
    def matches(cls, traced: TracedCall) -> bool:
        angles = traced.floats
        return super().matches(traced) and angles is not None and bool(angles.max() - angles.min() > 4 * math.pi)

    def for_operation(self, call: Call, mode: RepairedPass) -> Any:
        return with_slope_of(lambda _: 0 * call.args[0], call)


class Singularity(Repair):
    kind, fault = "exploding", "a derivative that is NaN or infinite"
    remedy, operations = "set those entries to 0", SINGULAR
    only_if_not_finite = True

    def for_operation(self, call: Call, mode: RepairedPass) -> Any:
        return call.run() if call.in_place else call.run_on(_with_finite_gradient)


def with_slope_of(stand_in: Callable[[Tensor], Tensor], call: Call) -> Any:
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
    if call.name in SIGNS:
        return soft_step(x) * (1 if call.name == "heaviside" else 2)
    if call.name in ops.ROUNDINGS and call.argument(1, "decimals") is None:
        return soft_stairs(x - 0.5 if call.name == "round" else x)
    return x.clone()


def _relaxation(call: Call) -> tuple[Tensor, Tensor | None] | None:
    """A float stand-in for an integer or boolean result; for an index, also the weights of its choices."""
    x: Tensor = call.args[0]
    if call.name in ops.COMPARISONS:
        return soft_step(ops.COMPARISONS[call.name] * (x - call.argument(1, "other"))), None
    if call.name in BINNINGS:
        other = call.argument(1, "boundaries", "input")
        edges, values = (other, x) if call.name == "bucketize" else (x, other)
        return values * (edges.shape[-1] / (edges.max() - edges.min()).clamp(min=1e-30).detach()), None
    if call.name in CHOICES:
        axis = call.argument(1, "dim")
        if not isinstance(axis, int):
            return None
        weights = soft_choice(CHOICES[call.name] * x, axis).movedim(axis, -1)
        return weights @ torch.arange(weights.shape[-1]).to(weights), weights
    return soft_stairs(x), None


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
