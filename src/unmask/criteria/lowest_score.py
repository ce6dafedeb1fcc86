"""The criterion of a network whose outputs are costs or distances, as in ACAS Xu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from unmask.criteria.base import Criterion, Flag

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LowestScore(Criterion):
    """The answer is the class with the lowest score."""

    name = "lowest-score"
    flags = {"lowest_score": Flag(None, "The class with the lowest score is the answer, as among costs.", "switch")}

    def describe(self) -> str:
        return "the class with the lowest score is the answer"

    def obstacle(self, classes: int, no_probabilities: bool) -> str | None:
        return (
            "the lowest score cannot decide for a model that gives only labels: leave it out"
            if no_probabilities
            else None
        )

    def decision_scores(self, scores: Tensor) -> Tensor:
        return -scores

    def ordering(self) -> Criterion:
        return self

    def linear_margins(self, label: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        weights, offsets = super().linear_margins(label, classes)
        return -weights, offsets
