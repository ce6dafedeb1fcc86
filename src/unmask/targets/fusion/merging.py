"""Turn recorded operations into kernels. One whose input nothing else reads joins the kernel before it, if it can."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unmask.targets.fusion.convolution import Convolution, Grid
from unmask.targets.fusion.kernels import Affine, ByAutograd, Dense, Kernel, Reshape, Sum
from unmask.targets.fusion.recording import Operation, Value

Source = Callable[[Value], Kernel | None]  # the kernel that gives a value, if it may be changed


def kernels_of(operations: list[Operation]) -> list[Kernel]:
    """In running order. That of the ReLUs is kept, since their soft slopes go by it."""
    readers = Counter(value for operation in operations for value in operation.inputs)
    kernels: dict[Value, Kernel] = {}

    def source(value: Value) -> Kernel | None:
        kernel = kernels.get(value)
        return kernel if kernel is not None and readers[value] == 1 and not kernel.rectifies else None

    for operation in operations:
        kernel = _kernel(operation, source) or ByAutograd(operation.inputs, operation.result, operation)
        for value in set(operation.inputs) - set(kernel.inputs):
            del kernels[value]
        kernels[operation.result] = kernel
    return list(kernels.values())


def _kernel(operation: Operation, source: Source) -> Kernel | None:
    """None unless the operation has the usual form: a value first, and constants after it, or else a sum of two."""
    if operation.name not in _BY_NAME or not operation.args or operation.args[0] is not operation.inputs[0]:
        return None
    if len(operation.inputs) > 1:
        return _sum(operation, source) if operation.name == "add" and not operation.kwargs else None
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (operation.args, operation.kwargs))
    return _BY_NAME[operation.name](operation.result, source, *args, **kwargs)


def _sum(operation: Operation, source: Source) -> Kernel | None:
    first, second = operation.inputs
    if len(operation.args) != 2 or first.shape != second.shape:
        return None
    for own, other in ((first, second), (second, first)):
        if isinstance(before := source(own), Convolution) and len(before.inputs) == 1:
            return replace(before, inputs=[*before.inputs, other], result=operation.result)
    return Sum([first, second], operation.result)


def _relu(result: Value, source: Source, x: Value, inplace: bool = False) -> Kernel:
    return replace(source(x) or Reshape([x], result), result=result, rectifies=True)


def _convolution(
    result: Value,
    source: Source,
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Kernel | None:
    if isinstance(padding, str) or len(x.shape) != 3:
        return None
    padding, stride, dilation = (torch.tensor(each).expand(2).tolist() for each in (padding, stride, dilation))
    return Convolution([x], result, weight, bias, Grid(padding, stride, dilation, groups))


def _linear(result: Value, source: Source, x: Value, weight: Tensor, bias: Tensor | None = None) -> Kernel | None:
    if len(x.shape) != 1 or weight.ndim != 2:
        return None
    is_flat_image = isinstance(before := source(x), Reshape) and len(before.inputs[0].shape) == 3
    return Dense(before.inputs if before and is_flat_image else [x], result, weight.contiguous(), bias)


def _batch_norm(
    result: Value,
    source: Source,
    x: Value,
    mean: Tensor,
    variance: Tensor,
    *others: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0,
    eps: float = 0,
) -> Kernel | None:
    if others or training:
        return None
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    by_channel = -1, *[1] * (len(x.shape) - 1)
    return _affine(result, source, x, scale.view(by_channel), shift.view(by_channel))


def _affine(result: Value, source: Source, x: Value, scale: Any, shift: Any) -> Kernel | None:
    scale, shift = (torch.as_tensor(each, dtype=torch.float32) for each in (scale, shift))
    if x.shape != result.shape:
        return None
    before = source(x)
    if isinstance(before, Affine):
        return Affine(before.inputs, result, before.scale * scale, before.shift * scale + shift)
    is_by_channel = all(math.prod(each.shape[-2:]) == 1 for each in (scale, shift))
    if isinstance(before, Convolution) and len(before.inputs) == 1 and is_by_channel:
        scale, shift = (each.flatten().expand(x.shape[0]) for each in (scale, shift))
        bias = shift.contiguous() if before.bias is None else before.bias * scale + shift
        return replace(before, result=result, weight=before.weight * scale[:, None, None, None], bias=bias)
    return Affine([x], result, scale, shift)


def _with_constant(scale_and_shift: Callable[[Any], tuple[Any, Any]]) -> Callable[..., Kernel | None]:
    def kernel(result: Value, source: Source, x: Value, *constants: Any, **settings: Any) -> Kernel | None:
        return None if settings or len(constants) != 1 else _affine(result, source, x, *scale_and_shift(*constants))

    return kernel


_BY_NAME: dict[str, Callable[..., Kernel | None]] = {
    "conv2d": _convolution,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "relu": _relu,
    "reshape": lambda result, source, x: Reshape([x], result),
    "add": _with_constant(lambda constant: (1, constant)),
    "sub": _with_constant(lambda constant: (1, -constant)),
    "mul": _with_constant(lambda constant: (constant, 0)),
    "div": _with_constant(lambda constant: (1 / constant, 0)),
}
