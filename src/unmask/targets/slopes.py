"""The slopes that a search gives the model's ReLUs in the backward pass. attacks/softening.py says why."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

LOWEST = -12  # of a sigmoid's argument, since slopes further out would be denormal numbers, which are very slow

# For each stretch of a batch, its rows and its steepness, or None for a ReLU's own slope. The last takes all the rest.
Parts = list[tuple[int, float | None]]


class Softening(Protocol):
    """A mode that softens the hard units of whatever runs within it. Fused layers ask it in their place."""

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...

    def relu_slopes(self, shape: tuple[int, ...], rows: int) -> Parts | None:
        """For the next ReLU, whose rows have this shape."""


_RUNNING = ContextVar[Softening | None]("softening", default=None)
running_softening = _RUNNING.get


@contextmanager
def in_forward_passes(softening: Softening) -> Iterator[None]:
    """Has targets enter it around the forward pass of each gradient. It would slow down all other operations too."""
    token = _RUNNING.set(softening)
    try:
        yield
    finally:
        _RUNNING.reset(token)


def slope_inputs(x: Tensor, parts: Parts) -> Tensor:
    """A copy of a ReLU's input, from which `passed_back` takes the slopes."""
    if len(parts) == 1:
        return x.clamp(min=_lowest(parts[0][1]))
    kept = torch.empty_like(x)
    for (_, steepness), given, out in zip(parts, _split(x, parts), _split(kept, parts), strict=True):
        torch.clamp(given, min=_lowest(steepness), out=out)
    return kept


def passed_back(gradient: Tensor, kept: Tensor, parts: Parts | None) -> Tensor:
    """The gradient before a ReLU. Without `parts`, `kept` may also be the ReLU's result."""
    passed = torch.empty_like(kept)
    if parts is None or len(parts) == 1:
        _pass_back(parts[0][1] if parts else None, gradient, kept, passed)
        return passed
    for (_, steepness), *tensors in zip(parts, *(_split(x, parts) for x in (gradient, kept, passed)), strict=True):
        _pass_back(steepness, *tensors)
    return passed


def _pass_back(steepness: float | None, gradient: Tensor, kept: Tensor, out: Tensor) -> None:
    if steepness:  # the slope of a softplus is the sigmoid
        torch.ops.aten.softplus_backward.grad_input(gradient, kept, steepness, -LOWEST, grad_input=out)
    else:
        torch.ops.aten.threshold_backward.grad_input(gradient, kept, 0, grad_input=out)


def _lowest(steepness: float | None) -> float:
    return LOWEST / steepness if steepness else 0


def _split(x: Tensor, parts: Parts) -> tuple[Tensor, ...]:
    sizes = [rows for rows, _ in parts[:-1]]
    return x.split_with_sizes([*sizes, len(x) - sum(sizes)])
