"""Stages that change what a caller is told. They act on probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unmask.defenses.stage import OutputStage, called


@dataclass(frozen=True)
class Rounding(OutputStage):
    """Round each probability."""

    name = "rounding"

    decimals: int = 2

    def check(self) -> None:
        self.require("decimals", 0, 15, whole=True)

    def apply(self, probabilities: Tensor) -> Tensor:
        return probabilities.round(decimals=self.decimals)


@dataclass(frozen=True)
class TopK(OutputStage):
    """Every other class gets 0."""

    name = "top-k"

    k: int = 5

    def check(self) -> None:
        self.require("k", 1, whole=True)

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

    sigma: float

    def check(self) -> None:
        self.require("sigma", 0)

    def apply(self, probabilities: Tensor) -> Tensor:
        return (probabilities + self.sigma * torch.randn_like(probabilities)).clamp(min=0)


@dataclass(frozen=True)
class Postprocessor(OutputStage):
    """Your own function from probabilities to probabilities."""

    name = "postprocessor"

    function: Callable[[Tensor], Any]

    def apply(self, probabilities: Tensor) -> Tensor:
        return called(self.function, probabilities)
