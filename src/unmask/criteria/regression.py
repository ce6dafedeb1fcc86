"""The criterion of a model that gives numbers, such as a price or a steering angle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from unmask.criteria.base import Flag
from unmask.criteria.values import ValueCriterion
from unmask.errors import InputError, as_float, unknown
from unmask.text import quoted

if TYPE_CHECKING:
    from torch import Tensor

SIGNS = {"both": (1, -1), "higher": (1,), "lower": (-1,)}
SHOWN = 6  # of a row's true values


@dataclass(frozen=True)
class Regression(ValueCriterion):
    """A row is right while every output is within `tolerance` of `y`, which is one number or one for each output.

    With a `direction` of "lower" or "higher", only an error to that side counts, as for an attacker who wants a
    lower price.
    """

    name = "regression"
    flags = {
        "tolerance": Flag(
            "tolerance", "The model gives numbers, which are right within this of the labels.", "numbers"
        ),
        "direction": Flag("direction", "With --tolerance, count only outputs that are lower, or higher.", "text"),
    }

    tolerance: float | Sequence[float]
    direction: Literal["both", "lower", "higher"] = "both"

    def __post_init__(self) -> None:
        given: Any = self.tolerance.tolist() if hasattr(self.tolerance, "tolist") else self.tolerance
        each = [as_float(own) for own in (given if isinstance(given, list | tuple) else [given])]
        if isinstance(given, str | bool) or not each or not all(0 < own < math.inf for own in each):
            raise InputError(f"the tolerance is {quoted(given)}: give a finite number above 0, or one for each output")
        if not isinstance(self.direction, str) or self.direction not in SIGNS:
            raise unknown("direction", self.direction, SIGNS)
        object.__setattr__(self, "tolerance", each[0] if len(each) == 1 else each)

    def describe(self) -> str:
        side = {"both": "from", "lower": "below", "higher": "above"}[self.direction]
        amounts = ", ".join(f"{own:g}" for own in self._each[:SHOWN]) + ", ..." * (len(self._each) > SHOWN)
        return f"an output is wrong when it is more than {amounts} {side} the true value"

    def check_truths(self, y: Any) -> None:
        if len(self._each) not in (1, y.shape[1]):
            raise InputError(f"there are {len(self._each)} tolerances for {y.shape[1]} outputs: give one, or one each")

    def excesses(self, outputs: Tensor, truths: Tensor) -> Tensor:
        signs = outputs.new_tensor(SIGNS[self.direction])[:, None]
        return (signs * (outputs - truths)[:, None] - outputs.new_tensor(self._each)).flatten(1)

    def faults(self, outputs: Sequence[str]) -> list[str]:
        sides = ["too high" if sign > 0 else "too low" for sign in SIGNS[self.direction]]
        return [f"output {name} " * (len(outputs) > 1) + side for side in sides for name in outputs]

    def truth_name(self, truth: Tensor, outputs: Sequence[str]) -> str:
        return "y = " + ", ".join(f"{own:.7g}" for own in truth[:SHOWN].tolist()) + ", ..." * (len(truth) > SHOWN)

    def typical_gap(self, scores: Tensor) -> float:
        """Rounding grows with the outputs, which may be far larger than the tolerance."""
        return max(min(self._each), super().typical_gap(scores) / 8)

    @property
    def _each(self) -> list[float]:
        return list(self.tolerance) if isinstance(self.tolerance, Sequence) else [self.tolerance]
