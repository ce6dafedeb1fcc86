"""What the timed benchmarks share: stock PGD, and a clock for the time spent inside a model."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, nn


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed(model: nn.Module):
    """Yields the `seconds` of the block, and the `share` of them spent in the model's forward and backward passes."""
    clock, differentiate = SimpleNamespace(inside=0.0, entered=0.0, depth=0), torch.autograd.grad

    def enter(*_):
        clock.depth += 1  # torch calls `grad` again from within itself under a function mode
        if clock.depth == 1:
            clock.entered = now()

    def leave(*_):
        clock.depth -= 1
        if not clock.depth:
            clock.inside += now() - clock.entered

    def grad(*arguments, **options):
        enter()
        try:
            return differentiate(*arguments, **options)
        finally:
            leave()

    with (
        model.register_forward_pre_hook(enter),
        model.register_forward_hook(leave, always_call=True),
        mock.patch("torch.autograd.grad", grad),
    ):
        began = now()
        yield clock
        clock.seconds = now() - began
    clock.share = clock.inside / clock.seconds


def stock_pgd(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    point = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(point := point.detach().requires_grad_()), y)
        point = (point + eps / 4 * torch.autograd.grad(loss, point)[0].sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()
