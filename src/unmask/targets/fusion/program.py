"""A list of kernels as one differentiable function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unmask.targets.fusion.kernels import Call, Kernel, PullBack
from unmask.targets.model import LARGE_INPUT, applied
from unmask.targets.slopes import Parts, Softening


class Program:
    def __init__(self, kernels: list[Kernel]) -> None:
        self.kernels, self.shape = kernels, kernels[-1].result.shape  # of a row of the result
        self.reads = [[value.number for value in kernel.inputs] for kernel in kernels]
        last_readers = {number: index for index, numbers in enumerate(self.reads) for number in numbers}
        self.frees = [[n for n in set(read) if last_readers[n] == index] for index, read in enumerate(self.reads)]

    def __call__(self, x: Tensor, precision: torch.dtype, softening: Softening | None) -> Tensor:
        """`precision` is that of the backward pass."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.forward(x.detach())[0]
        return applied(_Differentiated, x, self, precision, softening)

    def forward(
        self, x: Tensor, precision: torch.dtype | None = None, softening: Softening | None = None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the result, and with a `precision` what carries its gradient back. That may be called often."""
        rows, pull_backs = x.shape[0], list[PullBack]()
        call = Call(precision, _no_slopes if softening is None else partial(softening.relu_slopes, rows=rows))
        filled = _usual_rows(rows) if x.numel() < rows * LARGE_INPUT else rows
        values = {0: _padded(x, filled)}
        for kernel, reads, frees in zip(self.kernels, self.reads, self.frees, strict=True):
            result, pull_back = kernel.run(call, *[values[number] for number in reads])
            values[kernel.result.number] = result
            pull_backs.append(pull_back)
            for number in frees:
                del values[number]

        def pulled_back(gradient: Tensor) -> Tensor:
            return self._backward(_padded(gradient.to(precision), filled), pull_backs)[:rows].float()

        return result[:rows], pulled_back

    def _backward(self, gradient: Tensor, pull_backs: list[PullBack]) -> Tensor:
        gradients = {self.kernels[-1].result.number: gradient}
        for kernel, reads, pull_back in reversed([*zip(self.kernels, self.reads, pull_backs, strict=True)]):
            if kernel.result.number in gradients:
                for number, passed in zip(reads, pull_back(gradients.pop(kernel.result.number)), strict=True):
                    gradients[number] = gradients[number] + passed if number in gradients else passed
        return gradients[0]


def _no_slopes(shape: tuple[int, ...]) -> Parts | None:
    return None


def _usual_rows(rows: int) -> int:
    """The next of a few sizes of batch. oneDNN writes new code for each size, which costs as much as ten calls."""
    power = 1 << (rows - 1).bit_length()
    step = max(min(4, power), power // 8)
    return -(-rows // step) * step


def _padded(x: Tensor, rows: int) -> Tensor:
    missing = rows - x.shape[0]
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, program: Program, precision: torch.dtype, softening: Softening | None) -> Tensor:
        result, ctx.pull_back = program.forward(x.detach(), precision, softening)
        return result.clone()  # the model may write to it, and the backward pass reads it

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.pull_back(gradient), None, None, None
