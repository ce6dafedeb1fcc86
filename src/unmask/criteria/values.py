"""Criteria for models that give values instead of classes, which are compared with each row's own true values.

Such a criterion only says by how much each way of being wrong is passed: its `excesses`, which are above 0 where the
output is wrong. `Bound` joins it to the true values of an audit's rows, and makes a classifier of the two. That has a
first class "right" with a score of 0, and a class for each excess. A row's label is then its place among the true
values. So every search, repair and prover works on it as it is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from unmask.criteria.base import Criterion

if TYPE_CHECKING:
    from torch import Tensor

TIE = 1e-30  # added to an excess for which exactly 0 is wrong


class Part(NamedTuple):
    """A way of being wrong whose rate is reported on its own."""

    rows: Tensor  # to which it applies
    narrower: ValueCriterion | None = None  # under which nothing else counts, if that needs a search of its own


@dataclass(frozen=True)
class ValueCriterion(Criterion, ABC):
    """A new one sets `name` and `flags`, and writes the abstract methods. `truths` have a row for each output row."""

    has_classes = False
    methods: ClassVar[tuple[str, ...]] = ("predict",)  # of an estimator, in the order of preference
    signs_only: ClassVar[bool] = False  # it goes by the signs of logits, so probabilities do as well
    linear: ClassVar[bool] = True  # its excesses are linear in the outputs, so provers can bound them

    @abstractmethod
    def check_truths(self, y: Any) -> None:
        """Raise `InputError` unless `y`, a NumPy matrix of finite floats, suits this criterion."""

    @abstractmethod
    def excesses(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """How far each row is past each way of being wrong."""

    @abstractmethod
    def faults(self, outputs: Sequence[str]) -> list[str]:
        """What each way of being wrong is called, given the names of the outputs."""

    @abstractmethod
    def truth_name(self, truth: Tensor, outputs: Sequence[str]) -> str:
        """A row's true values, for rows.csv."""

    def outputs_for(self, truths: Tensor) -> int:
        """How many outputs the model must give."""
        return truths.shape[1]

    def parts(self, truths: Tensor, outputs: Sequence[str]) -> dict[str, Part]:
        return {}

    def typical_gap(self, scores: Tensor) -> float:
        sizes = scores.abs()[scores.isfinite() & (scores != 0)]
        return float(sizes.median()) if len(sizes) else 1.0

    def labels_only(self, scores: Tensor) -> Tensor:
        return scores  # without the true values there is no answer to reduce them to


@dataclass(frozen=True, eq=False)
class Bound(Criterion):
    """A `ValueCriterion` with the true values of an audit's rows."""

    has_classes = False

    criterion: ValueCriterion
    truths: Tensor  # in float64
    from_probabilities: bool  # the scores are the logarithms of probabilities

    def under(self, narrower: ValueCriterion) -> Bound:
        return replace(self, criterion=narrower)

    def as_classes(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = scores[:, -self._width :].double()  # a lone output comes after a column of its own making
        # In the scores' own precision, so that a probability of exactly one half is a tie.
        outputs = outputs - scores.new_tensor(0.5).log() if self.from_probabilities else outputs
        excesses = self.criterion.excesses(outputs, self.truths[labels.to(self.truths.device)].to(scores.device))
        padded = excesses.new_zeros(len(excesses), 1 + excesses.shape[1])
        padded[:, 1:] = excesses
        return padded.to(scores.dtype), labels.new_zeros(labels.shape)

    def is_wrong(self, answers: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
        return answers != 0

    def labels_only(self, scores: Tensor) -> Tensor:
        return scores

    def typical_gap(self, scores: Tensor) -> float:
        return self.criterion.typical_gap(scores)

    def answer_names(self, classes: Sequence[Any]) -> list[str]:
        return ["right", *self.criterion.faults(self._names(classes))]

    def label_name(self, label: int, classes: Sequence[Any]) -> str:
        return self.criterion.truth_name(self.truths[label], self._names(classes))

    def parts(self, classes: Sequence[Any]) -> dict[str, Part]:
        return self.criterion.parts(self.truths, self._names(classes))

    def why_not_linear(self) -> str | None:
        if not self.criterion.linear:
            return f"the margin of the criterion {self.criterion.name} is not linear in the model's outputs"
        return "the model gives probabilities, and the provers need its logits" if self.from_probabilities else None

    def linear_margins(self, label: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The excesses are linear, so their values at 0 and their slopes give them whole."""
        import torch

        truth = self.truths[int(label)][None].to(label.device)
        zero = truth.new_zeros(classes)

        def margins(outputs: Tensor) -> Tensor:
            return -self.criterion.excesses(outputs[None, -self._width :], truth)[0]

        return torch.autograd.functional.jacobian(margins, zero), margins(zero)

    @property
    def _width(self) -> int:
        return self.criterion.outputs_for(self.truths)

    def _names(self, classes: Sequence[Any]) -> list[str]:
        return [*map(str, classes if self._width > 1 else [0])]
