"""The criterion of a model whose embeddings are compared, as in face matching."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from unmask.criteria.base import Flag
from unmask.criteria.values import TIE, Part, ValueCriterion
from unmask.errors import InputError, as_float
from unmask.text import quoted

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Match(ValueCriterion):
    """The model gives embeddings. A row matches its reference when their cosine is at least `threshold`.

    `y` is 1 where the two are the same person or thing, and else 0. `references` has one for each row or one for all,
    as embeddings or as inputs for the model to embed; or it names an .npy or .npz file of them. The report gives
    dodging (a true match is lost) and impersonation (a false one is gained) apart.
    """

    name, linear = "match", False
    methods = ("transform", "predict")
    flags = {
        "references": Flag(
            "references", "The model gives embeddings, which match these from a cosine of --threshold on.", "path"
        ),
        "threshold": Flag("threshold", ""),
    }

    references: Any
    threshold: float

    def __post_init__(self) -> None:
        if isinstance(self.threshold, str | bool) or not -1 < as_float(self.threshold) < 1:
            raise InputError(f"the threshold is {quoted(self.threshold)}: give a cosine above -1 and below 1")
        object.__setattr__(self, "threshold", float(self.threshold))

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> Self:
        return cls(None, **settings)  # the references are in the evidence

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

    def parts(self, truths: Tensor, outputs: Sequence[str]) -> dict[str, Part]:
        return {"dodging": Part(truths[:, 0] == 1), "impersonation": Part(truths[:, 0] == 0)}

    def typical_gap(self, scores: Tensor) -> float:
        return 0.1  # of cosines


def _unit(rows: Tensor) -> Tensor:
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    return rows / lengths.clamp(min=1e-30)
