"""The criterion of a model that gives numbers, such as a price or a steering angle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from unmask.criteria.base import Flag
from unmask.criteria.values import Guess, Sample, ValueCriterion
from unmask.errors import InputError, as_float, unknown
from unmask.text import quoted

if TYPE_CHECKING:
    from torch import Tensor

SIGNS = {"both": (1, -1), "higher": (1,), "lower": (-1,)}
SHOWN = 6  # of a row's true values
CLOSER = 0.9  # outputs follow the true values if their error is under this share of the best constant's
SLACK = 0.05  # of the rows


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

    def obstacle(self, classes: int, no_probabilities: bool) -> str | None:
        if len(self._each) in (1, classes):
            return None
        return f"there are {len(self._each)} tolerances, but not as many outputs: give one, or one for each output"

    def check_truths(self, y: Any) -> None:
        if len(self._each) not in (1, y.shape[1]):
            raise InputError(f"there are {len(self._each)} tolerances for {y.shape[1]} outputs: give one, or one each")

    def decision_scores(self, scores: Tensor) -> Tensor:
        """Each output in a unit near its tolerance, so that the probes of a model see all outputs alike."""
        return scores / scores.new_tensor(self._units)

    def excesses(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """In tolerances."""
        signs, tolerances = outputs.new_tensor(SIGNS[self.direction])[:, None], outputs.new_tensor(self._each)
        errors = outputs * outputs.new_tensor(self._units) - truths
        return ((signs * errors[:, None] - tolerances) / tolerances).flatten(1)

    def guess(self, truths: Tensor, right: Tensor, sample: Sample, outputs: Sequence[str]) -> Guess | None:
        """The best constant. Errors to either side count here, since a vast constant is never too low."""
        import torch

        tolerances = truths.new_tensor(self._each)
        wanted = sample.truths / tolerances
        given = (sample.outputs * truths.new_tensor(self._units) / tolerances).nan_to_num(1e30, 1e30, -1e30)
        if (wanted == wanted[0]).all():  # then the best of all models is a constant too
            return None
        constants = torch.cat([wanted + 1, wanted, given])
        within = (torch.cdist(constants, wanted, p=math.inf) <= 1 + 1e-9).double()
        hits, model_hits = within[within.sum(1).argmax()], (given - wanted).abs().amax(1) <= 1

        # Under a wide tolerance a constant is right as often as a good model, but it is further off.
        is_closer = (given - wanted).abs().sum() < CLOSER * (wanted - wanted.median(0).values).abs().sum()
        keeps_up = self.direction != "both" or model_hits.double().mean() >= hits.mean() - SLACK
        return None if is_closer and keeps_up else Guess("the best constant", hits, model_hits)

    def faults(self, outputs: Sequence[str]) -> list[str]:
        sides = ["too high" if sign > 0 else "too low" for sign in SIGNS[self.direction]]
        return [f"output {name} " * (len(outputs) > 1) + side for side in sides for name in outputs]

    def truth_name(self, truth: Tensor, outputs: Sequence[str]) -> str:
        return "y = " + ", ".join(f"{own:.7g}" for own in truth[:SHOWN].tolist()) + ", ..." * (len(truth) > SHOWN)

    def typical_gap(self, scores: Tensor) -> float:
        """Rounding grows with the outputs, which may be far larger than the tolerance."""
        sizes = scores.abs().nan_to_num(0, 0, 0).median(0).values
        in_tolerances = sizes * sizes.new_tensor(self._units) / sizes.new_tensor(self._each)
        return max(1.0, float(in_tolerances.max()) / 8)

    @property
    def _units(self) -> list[float]:
        """Powers of two, which round nothing: an output that is off by exactly its tolerance stays right."""
        return [2.0 ** min(100, max(-100, round(math.log2(tolerance)))) for tolerance in self._each]

    @property
    def _each(self) -> list[float]:
        return list(self.tolerance) if isinstance(self.tolerance, Sequence) else [self.tolerance]
