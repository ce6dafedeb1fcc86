"""Give each ReLU a soft slope in the backward pass, while the forward pass stays exact.

A unit that is just off passes no gradient, though the budget could switch it on. A sigmoid slope, as wide as the
budget moves that layer, lets its gradient through. This does in one pass what noisy gradients do in several. Lee and
Chandrakasan (2020) first used soft slopes against switching units; the measured widths are ours.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unmask.targets.base import Target
from unmask.targets.model import applied

_IN_PLACE = {torch.relu_, Tensor.relu_, torch.ops.aten.relu_.default}
_RELUS = {F.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default, *_IN_PLACE}

Shape = tuple[int, ...]
Widths = dict[Shape, list[float]]  # for the layers of each shape, in the order in which they run


class ReluMode(TorchFunctionMode):
    """Within this context `relu` takes the place of every ReLU. Where it returns None, the ReLU runs as it is."""

    def __init__(self, relu: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self.relu = relu

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RELUS and args and (out := self.relu(args[0])) is not None:
            return args[0].copy_(out) if func in _IN_PLACE or kwargs.get("inplace") else out
        return func(*args, **kwargs)


def measure_widths(oracle: Target, x: Tensor, moved: Tensor) -> Widths:
    """Returns the root mean square change of each ReLU's input between two batches."""
    widths = defaultdict(list)
    for old, new in zip(_relu_inputs(oracle, x), _relu_inputs(oracle, moved), strict=False):
        if old.shape == new.shape:
            widths[tuple(old.shape[1:])].append(float((new - old).square().mean().sqrt().nan_to_num(0, 0)))
    return dict(widths)


def _relu_inputs(oracle: Target, x: Tensor) -> list[Tensor]:
    seen: list[Tensor] = []
    # The model runs as searches run it: without gradients it may not run in torch at all.
    with ReluMode(lambda inputs: seen.append(inputs.detach().to(torch.float32, copy=True))), torch.enable_grad():
        oracle.forward(oracle.batching.sized(x))
    return seen


def softened(widths: Widths, strength: float) -> ReluMode:
    """Returns a context within which the slopes are `strength` times as wide as measured."""
    seen = Counter[Shape]()

    def relu(x: Tensor) -> Tensor | None:
        shape = tuple(x.shape[1:])
        if not x.requires_grad or shape not in widths:
            return None
        # One query may call the model many times, so the layers come round again.
        width = widths[shape][seen[shape] % len(widths[shape])]
        seen[shape] += 1
        return applied(_SoftSlope, x, 1 / (strength * width)) if width > 1e-20 else None

    return ReluMode(relu)


class _SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steepness: float) -> Tensor:
        # Slopes far out would be denormal numbers, which are very slow.
        ctx.save_for_backward((x * steepness).clamp_(min=-12).sigmoid_())
        return x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
