"""Recognise a tensor as another one, laid out or scaled differently."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.targets.devices import in_float64

LEAST_CORRELATION = 0.3

Layout = Callable[[Tensor], Tensor]


class LinearMap(NamedTuple):
    layout: Layout
    slope: float
    correlation: float


def fit_affine_map(source: Tensor, result: Tensor) -> Layout | None:
    """A layout with a scale and a shift for each channel, as in a normalisation, that turns `source` into `result`."""
    if (linear := fit_linear_map(source, result)) is None:
        return None
    offered, axes = linear.layout(source).reshape(result.shape), (0, *range(2 if result.ndim > 2 else 1, result.ndim))
    (spread, mean), (own_spread, own_mean) = (torch.std_mean(side, axes, keepdim=True) for side in (result, offered))
    scale = math.copysign(1, linear.slope) * spread / own_spread.clamp(min=1e-12)
    # A stage that only cleans or blurs its input leaves the units as they are.
    if (scale - 1).abs().max() < 0.3 and ((mean - own_mean).abs() < 0.3 * own_spread).all():
        scale, mean = torch.ones_like(scale), own_mean
    return lambda x: (linear.layout(x).reshape(len(x), *result.shape[1:]) - own_mean.to(x)) * scale.to(x) + mean.to(x)


def fit_linear_map(source: Tensor | None, result: Tensor | None) -> LinearMap | None:
    """The layout and slope that best turn the rows of `source` into those of `result`, or None if none comes close."""
    if source is None or result is None or len(source) != len(result):
        return None
    source, wanted = source.nan_to_num(0, 0, 0), _centred(result.nan_to_num(0, 0, 0))
    best, best_correlation = None, -math.inf
    for layout in _layouts(source.shape[1:], result.shape[1:]):
        offered = _centred(layout(source))
        product, square = float(offered @ wanted), float(offered @ offered)
        correlation = abs(product) / max(math.sqrt(square * float(wanted @ wanted)), 1e-300)
        if square > 0 and correlation > best_correlation + 1e-6:
            best, best_correlation = LinearMap(layout, product / square, correlation), correlation
    return best if best_correlation >= LEAST_CORRELATION else None


def _centred(values: Tensor) -> Tensor:
    flat = in_float64(values.reshape(-1))
    return flat - flat.mean()


def _layouts(source: tuple[int, ...], result: tuple[int, ...]) -> Iterator[Layout]:
    given, wanted = math.prod(source), math.prod(result)
    if given == wanted:
        sizes = [size for size in source if size > 1] or [1]
        axes = range(1, len(sizes) + 1) if len(sizes) <= 3 else range(0)
        for order in itertools.permutations(axes):
            for count in range(len(axes) + 1):
                yield from (partial(_transposed, sizes, order, flips) for flips in itertools.combinations(axes, count))
    elif wanted % given == 0:  # each value became several, as in a thermometer code
        for leading in {1, source[0] if source else 1, given}:
            yield partial(_repeated, leading, wanted // given)
    if len(source) == len(result) == 3 and source != result:
        for channels_last in (False, True):
            channels, *plane = (result[2], *result[:2]) if channels_last else result
            if channels in (1, source[0]) or source[0] == 1:
                yield partial(_resized, channels, plane, channels_last)


def _transposed(sizes: list[int], order: tuple[int, ...], flips: tuple[int, ...], x: Tensor) -> Tensor:
    return x.reshape(len(x), *sizes).flip(flips).permute(0, *order) if order else x


def _repeated(leading: int, times: int, x: Tensor) -> Tensor:
    return x.reshape(len(x), leading, 1, -1).expand(-1, -1, times, -1)


def _resized(channels: int, plane: list[int], channels_last: bool, x: Tensor) -> Tensor:
    x = x if x.shape[1] == channels else x.mean(1, keepdim=True)
    resized: Tensor = F.interpolate(x.float(), plane, mode="bilinear", antialias=True).expand(-1, channels, -1, -1)
    return resized.permute(0, 2, 3, 1) if channels_last else resized
