"""What a fused program is made of. A kernel returns its result, and how to carry a gradient back to its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from unmask.targets.fusion.recording import Operation, Value
from unmask.targets.slopes import Parts, passed_back, slope_inputs

PullBack = Callable[[Tensor], Sequence[Tensor]]
NO_ACTIVATION, RELU = ("none", (), ""), ("relu", (), "")  # in the words of oneDNN
FEW_WEIGHTS = 1 << 14  # a product with fewer is over before oneDNN has begun
onednn: Any = torch.ops.mkldnn


class Call(NamedTuple):
    """What one call asks of the kernels."""

    precision: torch.dtype | None  # of its backward pass, if it has one
    slopes: Callable[[tuple[int, ...]], Parts | None]  # of the next ReLU, whose rows have this shape


@dataclass(eq=False)
class Kernel(ABC):
    inputs: list[Value]
    result: Value
    rectifies: bool = field(default=False, kw_only=True)  # it ends in a ReLU

    @abstractmethod
    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        """The result, after a ReLU if `relu`. The gradient that is carried back has already passed that."""

    def run(self, call: Call, *inputs: Tensor) -> tuple[Tensor, PullBack]:
        if not self.rectifies or call.precision is None:
            return self.apply(call, *inputs, relu=self.rectifies)
        parts = call.slopes(self.result.shape)
        result, pull_back = self.apply(call, *inputs, relu=parts is None)
        if parts is None:
            kept = result
        else:
            result, kept = result.relu(), slope_inputs(result, parts)
        kept = kept.to(call.precision)
        return result, lambda gradient: pull_back(passed_back(gradient, kept, parts))


def _rectified(values: Tensor, relu: bool) -> Tensor:
    return values.relu() if relu else values


class Reshape(Kernel):
    """Also a ReLU that follows no kernel of its own."""

    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        result = inputs[0].reshape(-1, *self.result.shape)
        return _rectified(result, relu), self._pulled_back

    def _pulled_back(self, gradient: Tensor) -> list[Tensor]:
        return [gradient.reshape(-1, *self.inputs[0].shape)]


class Sum(Kernel):
    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        result = inputs[0] + inputs[1]
        return result.relu_() if relu else result, lambda gradient: [gradient, gradient]


@dataclass(eq=False)
class Affine(Kernel):
    """A normalisation, or any other constant factor and offset."""

    scale: Tensor
    shift: Tensor

    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        result = torch.addcmul(self.shift, inputs[0], self.scale)
        return result.relu_() if relu else result, lambda gradient: [gradient * self.scale.to(gradient.dtype)]


@dataclass(eq=False)
class Dense(Kernel):
    """A linear layer. It reads an image with its channels last, as they lie in memory."""

    weight: Tensor
    bias: Tensor | None

    def __post_init__(self) -> None:
        shape = self.inputs[0].shape
        self.image = (*shape[1:], shape[0]) if len(shape) == 3 else None
        weight = self.weight if self.image is None else self.weight.view(-1, *shape).permute(0, 2, 3, 1).flatten(1)
        self.forwards, self.backwards = _Product(weight, self.bias), _Product(weight.T, None)

    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        rows = inputs[0] if self.image is None else inputs[0].permute(0, 2, 3, 1).flatten(1)
        return self.forwards(rows, relu=relu), self._pulled_back

    def _pulled_back(self, gradient: Tensor) -> list[Tensor]:
        rows = self.backwards(gradient.float()).to(gradient.dtype)
        return [rows if self.image is None else rows.view(-1, *self.image).permute(0, 3, 1, 2)]


class _Product:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias, self.is_small = bias, weight.numel() < FEW_WEIGHTS
        self.weight = weight.T.contiguous() if self.is_small else onednn._reorder_linear_weight(weight.contiguous())

    def __call__(self, rows: Tensor, *, relu: bool = False) -> Tensor:
        if self.is_small:
            return _rectified(rows @ self.weight if self.bias is None else self.bias.addmm(rows, self.weight), relu)
        result: Tensor = onednn._linear_pointwise.default(
            rows, self.weight, self.bias, *RELU if relu else NO_ACTIVATION
        )
        return result


@dataclass(eq=False)
class ByAutograd(Kernel):
    """Any other operation."""

    operation: Operation

    def __post_init__(self) -> None:
        self.leaves, self.tree = tree_flatten((self.operation.args, self.operation.kwargs))

    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        assert self.operation.function is not None
        leaves = [each.detach().requires_grad_(call.precision is not None) for each in inputs]
        with torch.enable_grad():
            given = iter([leaf.clone() for leaf in leaves] if self.operation.in_place else leaves)
            args, kwargs = self.tree.unflatten([next(given) if isinstance(x, Value) else x for x in self.leaves])
            result = self.operation.function(*args, **kwargs)
        return _rectified(result.detach(), relu), partial(_by_autograd, result, leaves)


def _by_autograd(result: Tensor, leaves: list[Tensor], gradient: Tensor) -> list[Tensor]:
    passed = torch.autograd.grad(result, leaves, gradient.float(), retain_graph=True, materialize_grads=True)
    return [each.to(gradient.dtype) for each in passed]
