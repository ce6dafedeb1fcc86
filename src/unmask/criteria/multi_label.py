"""The criterion of a model that tags each input with any number of labels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unmask.criteria.base import Flag
from unmask.criteria.values import TIE, Guess, Part, Sample, ValueCriterion, commonest_answer
from unmask.errors import InputError, whole_number
from unmask.text import quoted

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class MultiLabel(ValueCriterion):
    """`y` is a matrix of 0 and 1, and a row is right while every logit has its label's sign.

    `labels` lists the columns that matter, by default all. The report also gives the rate for each of them.
    """

    name, signs_only = "multi-label", True
    methods = ("decision_function", "predict_proba", "predict")
    flags = {
        "multi_label": Flag(None, "The labels are a matrix of 0 and 1, with a column for each output.", "switch"),
        "only_labels": Flag("labels", "With --multi-label, the columns that matter, such as 0,3.", "classes"),
    }

    labels: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.labels is None:
            return
        if not isinstance(self.labels, Iterable) or isinstance(self.labels, str) or not (given := list(self.labels)):
            raise InputError(f"labels is {quoted(self.labels)}: list the columns that matter, such as [0, 3]")
        object.__setattr__(self, "labels", sorted({whole_number("a label's column", own, 0) for own in given}))

    def describe(self) -> str:
        which = "any label" if self.labels is None else f"any of the labels {', '.join(map(str, self.labels))}"
        return f"an answer is wrong when {which} is added or dropped"

    def check_truths(self, y: Any) -> None:
        if (odd := y[(y != 0) & (y != 1)]).size:
            raise InputError(f"y holds {odd[0]:g}: for several labels, give a matrix of 0 and 1 with a column for each")
        if self.labels is not None and self.labels[-1] >= y.shape[1]:
            raise InputError(f"there is no label {self.labels[-1]}: y has the columns 0 to {y.shape[1] - 1}")

    def excesses(self, outputs: Tensor, truths: Tensor) -> Tensor:
        return ((1 - 2 * truths) * outputs + TIE * truths)[:, self._columns(truths.shape[1])]

    def faults(self, outputs: Sequence[str]) -> list[str]:
        return [f"label {outputs[at]} turned" for at in self._columns(len(outputs))]

    def truth_name(self, truth: Tensor, outputs: Sequence[str]) -> str:
        return self._present(truth[self._columns(len(outputs))], outputs)

    def guess(self, truths: Tensor, right: Tensor, sample: Sample, outputs: Sequence[str]) -> Guess:
        answers = truths[:, self._columns(len(outputs))]
        return commonest_answer(answers, right, lambda answer: self._present(answer, outputs))

    def parts(self, truths: Tensor, outputs: Sequence[str]) -> dict[str, Part]:
        every, columns = truths[:, 0] >= 0, self._columns(len(outputs))
        return {f"label {outputs[at]}": Part(every, MultiLabel([at]) if len(columns) > 1 else None) for at in columns}

    def _present(self, answer: Tensor, outputs: Sequence[str]) -> str:
        """The labels in an answer, which has an entry for each column that matters."""
        present = [outputs[at] for at, is_set in zip(self._columns(len(outputs)), answer, strict=True) if is_set]
        return f"label{'s' * (len(present) > 1)} {', '.join(present)}" if present else "no label"

    def _columns(self, count: int) -> list[int]:
        return list(range(count) if self.labels is None else self.labels)
