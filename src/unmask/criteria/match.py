"""The criterion of a model whose embeddings are compared, as in face matching."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from unmask.criteria.base import Flag
from unmask.criteria.values import TIE, Guess, Part, Sample, ValueCriterion, commonest_answer
from unmask.errors import InputError, as_float, unknown
from unmask.text import quoted

if TYPE_CHECKING:
    from torch import Tensor

KINDS_OF_REFERENCES = ("inputs", "embeddings")
NEARLY_ALL, FEWEST_PAIRS = 0.95, 4


@dataclass(frozen=True, eq=False)
class Match(ValueCriterion):
    """The model gives embeddings. A row matches its reference when their cosine is at least `threshold`.

    `y` is 1 where the two are the same person or thing, and else 0. `references` has one for each row or one for all,
    as embeddings or as inputs for the model to embed; or it names an .npy or .npz file of them. The report gives
    dodging (a true match is lost) and impersonation (a false one is gained) apart. Where an input and an embedding
    have the same shape, `references_are` says which of the two the references are.
    """

    name, linear = "match", False
    methods = ("transform", "predict")
    flags = {
        "references": Flag(
            "references", "The model gives embeddings, which match these from a cosine of --threshold on.", "path"
        ),
        "threshold": Flag("threshold", ""),
        "references_are": Flag("references_are", "inputs or embeddings, where both have the same shape.", "text"),
    }

    references: Any
    threshold: float
    references_are: Literal["inputs", "embeddings"] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.threshold, str | bool) or not -1 < as_float(self.threshold) < 1:
            raise InputError(f"the threshold is {quoted(self.threshold)}: give a cosine above -1 and below 1")
        object.__setattr__(self, "threshold", float(self.threshold))
        if self.references_are not in (None, *KINDS_OF_REFERENCES):
            raise unknown("kind of references", self.references_are, KINDS_OF_REFERENCES)

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> Self:
        return cls(None, **settings, references_are="embeddings")  # which are in the evidence

    def settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def describe(self) -> str:
        return f"an input matches its reference from a cosine of {self.threshold:g} on"

    def check_truths(self, y: Any) -> None:
        if y.shape[1] != 1 or ((y != 0) & (y != 1)).any():
            raise InputError("y must be 1 where a row and its reference are the same person or thing, and else 0")

    def outputs_for(self, truths: Tensor) -> int:
        return truths.shape[1] - 1  # a reference follows each y

    def decision_scores(self, scores: Tensor) -> Tensor:
        return _unit(scores)

    def excesses(self, outputs: Tensor, truths: Tensor) -> Tensor:
        same, cosine = truths[:, :1], (outputs * _unit(truths[:, 1:])).sum(1, keepdim=True)
        return (1 - 2 * same) * (cosine - self.threshold) + TIE * (1 - same)

    def faults(self, outputs: Sequence[str]) -> list[str]:
        return ["the opposite"]

    def truth_name(self, truth: Tensor, outputs: Sequence[str]) -> str:
        return "a match" if truth[0] else "no match"

    def guess(self, truths: Tensor, right: Tensor, sample: Sample, outputs: Sequence[str]) -> Guess:
        same = truths[:, :1]
        if same.all() and self._matches_anyone(sample):
            return Guess('always answering "a match", as the model does to other rows\' references', same[:, 0], right)
        return commonest_answer(same, right, lambda answer: self.truth_name(answer, outputs))

    def parts(self, truths: Tensor, outputs: Sequence[str]) -> dict[str, Part]:
        return {"dodging": Part(truths[:, 0] == 1), "impersonation": Part(truths[:, 0] == 0)}

    def typical_gap(self, scores: Tensor) -> float:
        return 0.1  # of cosines

    def _matches_anyone(self, sample: Sample) -> bool:
        """Whether rows match the other rows' references too. One reference for all rows cannot show that."""
        references, outputs = _unit(sample.truths[:, 1:]), sample.outputs
        if len(outputs) < FEWEST_PAIRS or ((references == references[0]).all() and (outputs != outputs[0]).any()):
            return False
        return float((outputs @ references.T >= self.threshold).double().mean()) >= NEARLY_ALL


def _unit(rows: Tensor) -> Tensor:
    # Squares of small values would underflow. A power of two rounds nothing, so stored references keep their hash.
    exponents = rows.detach().abs().amax(1, keepdim=True).frexp().exponent.clamp(-100, 100)
    scaled = rows * (-exponents.to(rows.dtype)).exp2()
    lengths: Tensor = scaled.norm(dim=1, keepdim=True)
    return scaled / lengths.clamp(min=1e-30)
