"""The stages that the releases share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 16  # of the denoiser. The last two releases publish 64, which two cores cannot train


class IdentityBackward(torch.autograd.Function):
    """BPDA with the identity. Where the stage makes several images of one, their gradients are summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stage: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.shape = x.shape
        return stage(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.sum_to_size(ctx.shape), None


def calmest_variant(x: Tensor, eps: float) -> Tensor:
    """Of ten copies with growing noise, the one whose pixels vary least."""
    strengths = torch.linspace(0, eps, 10).view(-1, 1, 1, 1, 1)
    variants = (x + strengths * (2 * torch.rand(10, *x.shape) - 1)).clamp(0, 1)
    return variants[variants.flatten(2).std(2).argmin(0), torch.arange(len(x))]


def decimals_for(eps: float) -> int:
    return min(1, max(0, -math.floor(math.log10(1.25 * eps)) - 1))


def rounded(x: Tensor, decimals: int) -> Tensor:
    """Rounding whose slope is -0.001."""
    scaled = x * 10**decimals
    rest = 1.001 * scaled - scaled.floor()
    return (scaled - rest + (rest >= 0.5)) / 10**decimals


def min_max(x: Tensor) -> Tensor:
    low, high = x.amin((-2, -1), keepdim=True), x.amax((-2, -1), keepdim=True)
    return (x - low) / (high - low).clamp(min=1e-18)


def keep_ratio(energies: Tensor, weight: Tensor, guard: float, levels: int) -> Tensor:
    return torch.exp(-weight * energies.mean(-1) / (energies.std(-1) + guard)) / levels


def denoiser(inputs: int, outputs: int, depth: int, *, sigmoid: bool) -> nn.Module:
    middle = [
        layer
        for _ in range(depth - 2)
        for layer in (nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.BatchNorm2d(WIDTH), nn.ReLU())
    ]
    last = [nn.Conv2d(WIDTH, outputs, 3, 1, 1), nn.Sigmoid() if sigmoid else nn.Identity()]
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, 3, 1, 1), nn.ReLU(), *middle, *last)


def classifier(channels: int, side: int) -> nn.Sequential:
    """LeNet for grey digits, and a small stand-in for ResNet-18 otherwise. All but the last layer give the features."""
    if side == 28:
        body = [
            nn.Conv2d(1, 6, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        return nn.Sequential(
            *body, nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        )
    body = [
        layer
        for before, after in ((channels, 24), (24, 48), (48, 64))
        for layer in (nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
    ]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(1024, 96), nn.ReLU(), nn.Linear(96, 10))


def rmse(first: Tensor, second: Tensor) -> Tensor:
    return ((first - second).square().mean() + 1e-12).sqrt()
