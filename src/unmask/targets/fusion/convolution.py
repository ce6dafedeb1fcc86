"""A convolution as a kernel, and its gradient as another convolution.

The CPU's kernels work on sixteen channels at once, and a gradient for one or three leaves most of that idle. For an
image, the pixels of each block are therefore made channels of an ordinary convolution (Shi et al. 2016).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.targets.fusion.kernels import NO_ACTIVATION, RELU, Call, Kernel, PullBack, onednn

CHANNELS_AT_ONCE, FEW_CHANNELS = 16, 4
USUAL_ROWS = 32  # for which the weights are arranged


class Grid(NamedTuple):
    """Where a convolution puts its filters, in the order of oneDNN's arguments."""

    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int


@dataclass(eq=False)
class Convolution(Kernel):
    """A second input is added to the result, as the shortcut of a residual block is."""

    weight: Tensor
    bias: Tensor | None
    grid: Grid
    transposed: dict[torch.dtype, Callable[[Tensor], Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def arranged(self) -> Tensor:
        return _arranged(self.weight, self.grid, self.inputs[0].shape)

    def apply(self, call: Call, *inputs: Tensor, relu: bool) -> tuple[Tensor, PullBack]:
        convolve, settings = onednn._convolution_pointwise, (self.arranged, self.bias, *self.grid)
        if len(inputs) == 1:
            result = convolve.default(inputs[0], *settings, *RELU if relu else NO_ACTIVATION)
        else:
            result = convolve.binary(*inputs, *settings, "add", None, "relu" if relu else None, [], None)
        return result, self._pulled_back

    def _pulled_back(self, gradient: Tensor) -> list[Tensor]:
        if gradient.dtype not in self.transposed:
            self.transposed[gradient.dtype] = self._transposed(gradient.dtype)
        return [self.transposed[gradient.dtype](gradient), gradient][: len(self.inputs)]

    def _transposed(self, precision: torch.dtype) -> Callable[[Tensor], Tensor]:
        if self.grid.groups > 1 and precision != torch.float32:  # which is several times slower for those
            in_full = self._transposed(torch.float32)
            return lambda gradient: in_full(gradient.float()).to(precision)
        weight, grid, (channels, *_) = self.weight.to(precision), self.grid, self.inputs[0].shape
        stride = grid.stride[0]
        is_plain = grid.groups == 1 and grid.dilation == [1, 1] and grid.stride[1] == stride
        if is_plain and channels <= FEW_CHANNELS:
            return ByBlocks(weight, grid, self.inputs[0].shape, self.result.shape)
        if is_plain and stride > 1 and weight.shape[2:] == (1, 1) and grid.padding == [0, 0]:
            return _at_every(stride, weight, self.inputs[0].shape, self.result.shape)
        return _deconvolution(weight, grid, self.inputs[0].shape, self.result.shape)


def _arranged(weight: Tensor, grid: Grid, shape: tuple[int, ...]) -> Tensor:
    arranged: Tensor = onednn._reorder_convolution_weight(weight.contiguous(), *grid, [USUAL_ROWS, *shape])
    return arranged


def _deconvolution(
    weight: Tensor, grid: Grid, before: tuple[int, ...], after: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    axes = zip(before[1:], after[1:], weight.shape[2:], grid.padding, grid.stride, grid.dilation, strict=True)
    unread = [old + 2 * pad - (new - 1) * step - (side - 1) * gap - 1 for old, new, side, pad, step, gap in axes]
    settings = grid.padding, unread, *grid[1:]
    arranged = onednn._reorder_convolution_transpose_weight(weight.contiguous(), *settings, [USUAL_ROWS, *after])
    deconvolve = onednn._convolution_transpose_pointwise.default
    return lambda gradient: deconvolve(gradient, arranged, None, *settings, *NO_ACTIVATION)


def _at_every(
    stride: int, weight: Tensor, before: tuple[int, ...], after: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """For a shortcut, which reads single pixels and leaves all between them without a gradient."""
    grid = Grid([0, 0], [1, 1], [1, 1], 1)
    arranged = _arranged(weight.transpose(0, 1), grid, after)

    def spread(gradient: Tensor) -> Tensor:
        pixels = gradient.new_zeros(len(gradient), *before[1:], before[0]).permute(0, 3, 1, 2)
        read = onednn._convolution_pointwise.default(gradient, arranged, None, *grid, *NO_ACTIVATION)
        pixels[..., ::stride, ::stride] = read
        return pixels

    return spread


class ByBlocks:
    """The gradient of a convolution's input, with one filter for each of its channels and each place in a block."""

    def __init__(self, weight: Tensor, grid: Grid, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        self.channels, stride = before[0], grid.stride[0]
        steps = max(1, math.isqrt(CHANNELS_AT_ONCE // self.channels) // stride)
        self.block = steps * stride
        axes = zip(before[1:], after[1:], weight.shape[2:], grid.padding, strict=True)
        down, across = (_Axis.of(*axis, stride, steps) for axis in axes)
        self.window = ..., down.window, across.window
        self.grid = Grid([down.padding, across.padding], [steps, steps], [1, 1], 1)
        # By filter, channel, and on each axis the place in the block and the tap. A further zero is what -1 reads.
        taps = F.pad(weight, (0, 1, 0, 1))[:, :, down.taps][..., across.taps]
        self.arranged = _arranged(taps.permute(1, 2, 4, 0, 3, 5).flatten(0, 2), self.grid, after)

    def __call__(self, gradient: Tensor) -> Tensor:
        blocks: Tensor = onednn._convolution_pointwise.default(
            gradient, self.arranged, None, *self.grid, *NO_ACTIVATION
        )
        block, (rows, _, height, width) = self.block, blocks.shape
        pixels = blocks.view(rows, -1, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
        return pixels.reshape(rows, -1, height * block, width * block)[self.window]


class _Axis(NamedTuple):
    taps: Tensor  # for each place in a block and each gradient near it, the weight between the two, or -1
    padding: int  # of the gradient
    window: slice  # where the input lies among the blocks

    @classmethod
    def of(cls, before: int, after: int, side: int, padding: int, stride: int, steps: int) -> "_Axis":
        """A block is so many `steps` of the convolution long."""
        earlier = math.ceil(side / stride) - 1  # gradients before a block's own that reach into it
        taps = torch.arange(steps * stride)[:, None] - stride * (torch.arange(earlier + steps) - earlier)

        def first(wanted: int) -> int:
            return stride * (wanted - earlier) + padding

        def covers(wanted: int) -> bool:
            blocks = (after + 2 * wanted - earlier) // steps
            return 0 <= first(wanted) <= blocks * steps * stride - before

        least = next(filter(covers, itertools.count()))
        return cls(taps.masked_fill((taps < 0) | (taps >= side), -1), least, slice(first(least), first(least) + before))
