"""Stages that change what a caller is told. They act on probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from unmask.defenses.stage import Between, OutputStage, called


@dataclass(frozen=True)
class Rounding(OutputStage):
    """Round each probability."""

    name = "rounding"

    decimals: Annotated[int, Between(0, 15)] = 2

    def apply(self, probabilities: Tensor) -> Tensor:
        return probabilities.round(decimals=self.decimals)


@dataclass(frozen=True)
class TopK(OutputStage):
    """Keep the `k` highest probabilities. Every other class gets 0."""

    name = "top-k"

    k: Annotated[int, Between(1)] = 5

    def apply(self, probabilities: Tensor) -> Tensor:
        best = probabilities.topk(min(self.k, probabilities.shape[1]), dim=1)
        return torch.zeros_like(probabilities).scatter(1, best.indices, best.values)


@dataclass(frozen=True)
class LabelOnly(OutputStage):
    """The best class gets 1, and the others 0."""

    name = "label-only"

    def apply(self, probabilities: Tensor) -> Tensor:
        best = torch.zeros_like(probabilities).scatter(1, probabilities.argmax(1, keepdim=True), 1)
        return best + 0 * probabilities  # a NaN stays one


@dataclass(frozen=True)
class ScoreNoise(OutputStage):
    """Add Gaussian noise to the probabilities."""

    name = "score-noise"

    sigma: Annotated[float, Between(0)]

    def apply(self, probabilities: Tensor) -> Tensor:
        return (probabilities + self.sigma * torch.randn_like(probabilities)).clamp(min=0)


@dataclass(frozen=True)
class Postprocessor(OutputStage):
    """Your own function from probabilities to probabilities."""

    name = "postprocessor"

    function: Callable[[Tensor], Any]

    def apply(self, probabilities: Tensor) -> Tensor:
        return called(self.function, probabilities)
