"""Gradients for quantised modules, whose integer kernels have no backward pass."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic
from torch.nn import functional as F

from unmask.targets.traits import sound

_QUANTISED = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")


def is_quantised(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return module._c._has_method("forward") and "quantized::" in str(module.graph)
    home = type(module).__module__
    return home.startswith(_QUANTISED) and ".reference." not in home and "Packed" not in type(module).__name__


def why_no_gradients(model: Any) -> str | None:
    """Why a quantised model has no gradients, or None. Only dynamic linear layers are given a backward pass."""
    for part in model.modules() if isinstance(model, nn.Module) else ():
        if is_quantised(part) and type(part) is not dynamic.Linear:
            return f"its quantised {type(part).__name__} has no backward pass"
    return None


def add_float_gradients(module: nn.Module, stack: ExitStack) -> None:
    """Give a dynamic linear layer the gradient of a float layer with the same weights, until the stack closes."""
    if type(module) is dynamic.Linear:
        stack.enter_context(module.register_forward_hook(_differentiable))


def _differentiable(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return _with_slope(output, arguments[0], layer) if arguments[0].requires_grad else output


@sound
def _with_slope(output: Tensor, x: Tensor, layer: Any) -> Tensor:
    return output.detach() + F.linear(x - x.detach(), layer.weight().dequantize())
