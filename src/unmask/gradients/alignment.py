"""Find the linear map that a stage is closest to: its output is often its input, laid out or scaled differently."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional as F

RESEMBLANCE = 0.3  # the least correlation of a stage's output with its input

Layout = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Alignment:
    layout: Layout
    shape: tuple[int, ...]
    slope: float
    correlation: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.slope * self.layout(x).reshape(len(x), *self.shape)


def align(source: Tensor | None, result: Tensor | None) -> Alignment | None:
    """The best map from `source` to `result`, or None if they do not resemble each other. Both are batches of rows."""
    if source is None or result is None or len(source) != len(result):
        return None
    source, shape = source.nan_to_num(0, 0, 0), tuple(result.shape[1:])
    wanted = _centred(result.nan_to_num(0, 0, 0))
    best = None
    for layout in _layouts(tuple(source.shape[1:]), shape):
        offered = _centred(layout(source))
        product, square = float(offered @ wanted), float(offered @ offered)
        correlation = abs(product) / max(math.sqrt(square * float(wanted @ wanted)), 1e-300)
        if square > 0 and (best is None or correlation > best.correlation + 1e-6):
            best = Alignment(layout, shape, product / square, correlation)
    return best if best and best.correlation >= RESEMBLANCE else None


def _centred(values: Tensor) -> Tensor:
    flat = values.reshape(-1).double()
    return flat - flat.mean()


def _layouts(source: tuple[int, ...], result: tuple[int, ...]) -> Iterator[Layout]:
    given, wanted = math.prod(source), math.prod(result)
    if given == wanted:
        sizes = [size for size in source if size > 1] or [1]
        axes = range(1, len(sizes) + 1) if len(sizes) <= 3 else range(0)
        for order in itertools.permutations(axes):
            for count in range(len(axes) + 1):
                yield from (partial(_turned, sizes, order, flips) for flips in itertools.combinations(axes, count))
    elif wanted % given == 0:  # each value became several, as in a thermometer code
        for leading in {1, source[0] if source else 1, given}:
            yield partial(_repeated, leading, wanted // given)
    if len(source) == len(result) == 3 and source != result:
        for channels_last in (False, True):
            channels, *plane = (result[2], *result[:2]) if channels_last else result
            if channels in (1, source[0]) or source[0] == 1:
                yield partial(_resized, channels, plane, channels_last)


def _turned(sizes: list[int], order: tuple[int, ...], flips: tuple[int, ...], x: Tensor) -> Tensor:
    return x.reshape(len(x), *sizes).flip(flips).permute(0, *order) if order else x


def _repeated(leading: int, times: int, x: Tensor) -> Tensor:
    return x.reshape(len(x), leading, 1, -1).expand(-1, -1, times, -1)


def _resized(channels: int, plane: list[int], channels_last: bool, x: Tensor) -> Tensor:
    x = x if x.shape[1] == channels else x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
    resized: Tensor = F.interpolate(x.float(), plane, mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1) if channels_last else resized
