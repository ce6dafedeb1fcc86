"""The criterion: which answer a row of scores gives, whether that is wrong, and by what margin.

Scores have one column for each class. `labels` holds each row's right column, and `goals` the only column that counts
as a success, if the attack is targeted. Everything that reads scores does so through these methods. A model without
classes is put into that form by `as_classes`, as values.py explains.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, final

if TYPE_CHECKING:
    from torch import Tensor


def unusable(scores: Tensor) -> Tensor:
    """The rows with a NaN score or no finite best one. A score of -inf just rules a class out."""
    return (0 * scores.amax(1)).isnan()


class Flag(NamedTuple):
    """A flag, and a key of the config, that sets a criterion up."""

    field: str | None  # None for a switch
    help: str
    written: str = "number"  # a key of `cli.values.SPELLINGS`


@dataclass(frozen=True)
class Criterion:
    """The default criterion, under which the answer is the class with the top score.

    Another is a frozen dataclass that sets `name` and `flags`, and overrides `describe`, which is all that a reader
    learns of its settings. What else it overrides depends on what decides:

    - The scores alone: `decision_scores` and, for ties, `answer`.
    - The scores and the label: `as_classes`, `answer_to` and `chance`.
    - More than the top class: those three, and as in top_k.py also `reads_ranks`, `labels_only` and `leads`.
    - Values instead of classes: it derives from `ValueCriterion`.

    Losses see only what `as_classes` returns, so the margins are not for overriding. What the criterion cannot be
    combined with follows from the class variables and from `obstacle`.
    """

    name: ClassVar[str] = "top-class"
    flags: ClassVar[Mapping[str, Flag]] = {}  # the first one chooses this criterion
    # No one class is the answer. That rules out labels alone, a model's own `predict`, detectors and target classes.
    reads_ranks: ClassVar[bool] = False
    has_classes: ClassVar[bool] = True
    averages: ClassVar[bool] = True  # the mean of the scores of several draws has a meaning

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**settings)

    def settings(self) -> dict[str, Any]:
        """What a report records."""
        return asdict(self)

    def describe(self) -> str:
        return "the class with the top score is the answer"

    def obstacle(self, classes: int, no_probabilities: bool) -> str | None:
        """Why the criterion cannot judge a model with this many classes, and perhaps no calibrated probabilities."""
        return None

    @property
    def reads_probabilities(self) -> bool:
        """Whether it is a threshold on one, in place of a model's own `predict`."""
        return False

    @property
    def goes_by_order(self) -> bool:
        """Whether only the order of the outputs counts, so that a last stage which keeps it may be left out."""
        return self.has_classes

    @property
    def goes_by_top(self) -> bool:
        """Whether that holds also for a softmax, whose smaller outputs can all round to 0."""
        return self.has_classes

    @property
    def has_plain_margins(self) -> bool:
        """Whether a margin is the difference of two columns of the scores as they are."""
        return type(self).as_classes is Criterion.as_classes

    @property
    def ranks_rivals(self) -> bool:
        """Whether the clean scores say which wrong answers are nearest."""
        return self.has_classes

    def chance(self, classes: int) -> float:
        """The share of rows that random scores get right."""
        return 1 / classes

    def decision_scores(self, scores: Tensor) -> Tensor:
        """The model's logits or log-probabilities, changed so that the margins below are 0 at the decision."""
        return scores

    def ordering(self) -> Criterion:
        """The criterion that says only which end of the scores wins. Its `decision_scores` undoes itself."""
        return Criterion()

    def as_classes(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Scores in which the label leads exactly if the row is right, and the labels. Classes keep their columns."""
        return scores, labels

    def answer_names(self, classes: Sequence[Any]) -> list[str]:
        return [*map(str, classes)]

    def label_name(self, label: int, classes: Sequence[Any]) -> str:
        return str(classes[label])

    def answer_to(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The column that counts as each row's answer. For a row that is right, it must be the label's."""
        return self.answer(self.as_classes(scores, labels)[0])

    def answer(self, scores: Tensor) -> Tensor:
        """The column that each row of scores chooses."""
        return scores.argmax(1)

    def competing_scores(self, scores: Tensor, labels: Tensor, goals: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The score that the attacker must push down, and the score that must pass it."""
        scores, labels = self.as_classes(scores, labels)
        column = (labels if goals is None else goals)[:, None]
        own = scores.gather(1, column)[:, 0]
        best_other = scores.scatter(1, column, -math.inf).max(1).values  # max, not amax: ties must not split gradients
        return (own, best_other) if goals is None else (best_other, own)

    def margin(self, scores: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
        """How far each row is from being fooled. It is below 0 where the attacker has won."""
        ahead, behind = self.competing_scores(scores, labels, goals)
        return ahead - behind

    def linear_margins(self, label: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Weights on the model's logits, and offsets, of functions whose least is a row's margin. Provers bound these.

        With a further axis, it is the least over the first of the largest along that. They must give it exactly.
        A criterion that does not state its own gets no proofs for networks.
        """
        columns = label.new_ones(classes).double().diag()
        weights = columns[label] - columns[columns[label] == 0]
        return weights, weights.new_zeros(len(weights))

    def why_not_linear(self) -> str | None:
        known = type(self) is Criterion or "linear_margins" in vars(type(self))
        return None if known else f"the margin of the criterion {self.name} is not known to be linear"

    def is_wrong(self, answers: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
        return answers != labels if goals is None else answers == goals

    @final
    def fooled(self, scores: Tensor, labels: Tensor, goals: Tensor | None = None) -> Tensor:
        """Whether each row's answer is wrong. It must agree with the judge, so it is not for overriding."""
        return self.is_wrong(self.answer_to(scores, labels), labels, goals) & ~unusable(scores)

    @final
    def is_wrong_on_top(self, columns: Tensor, labels: Tensor, width: int) -> Tensor:
        """Whether each row would be wrong if the given one of `width` columns were the only one with a score."""
        return self.fooled(columns.new_zeros(len(columns), width).scatter_(1, columns[:, None], 1).double(), labels)

    def past_rejection(self, scores: Tensor, labels: Tensor, rejection: int) -> Tensor:
        """Scores for an attacker to whom a rejection is a failure: past the boundary, it counts for the right class.

        Before the boundary it is ignored, so that a search can cross a band of rejections. That is selective PGD.
        """
        column, rejecting = labels[:, None], scores[:, rejection, None]
        classes = scores.index_fill(1, labels.new_tensor([rejection]), -math.inf)
        own, best_other = classes.gather(1, column), classes.scatter(1, column, -math.inf).amax(1, keepdim=True)
        return classes.scatter(1, column, own.where(own > best_other, rejecting.where(rejecting > best_other, own)))

    def labels_only(self, scores: Tensor) -> Tensor:
        """One-hot scores that show the answer and no more. An unusable row stays unusable."""
        chosen = scores.new_zeros(scores.shape).scatter_(1, self.answer(scores)[:, None], 1)
        return chosen + 0 * scores.amax(1, keepdim=True)

    def deciding(self, scores: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers that decide each row's answer, given its `usual` scores, and the scores that set their size.

        The probes of a model watch these for chance and for the batch. Here it is the margin between the two best.
        """
        pair = scores.gather(-1, usual.topk(2, dim=1).indices.expand(*scores.shape[:-1], 2))
        return pair[..., :1] - pair[..., 1:], pair[..., :1]

    def lifted(self, scores: Tensor, columns: Tensor, lead: float) -> Tensor:
        """The scores with each row's given column ahead by `lead`, where it was behind. A column of -1 is none."""
        column = columns.clamp(min=0)[:, None]
        behind = (scores.amax(1, keepdim=True) - scores.gather(1, column)).detach().nan_to_num(0, 0, 0)
        lift = (behind + lead) * ((columns >= 0)[:, None] & (behind > 0))
        return scores + scores.new_zeros(scores.shape).scatter_(1, column, lift)

    def leads(self, scores: Tensor) -> Tensor:
        """By how much each row's answer is ahead of the next one."""
        best = scores.topk(2, dim=1).values
        return best[:, 0] - best[:, 1]

    def typical_gap(self, scores: Tensor) -> float:
        """The median lead, which sets the scale of margins."""
        leads = (every := self.leads(scores))[every.isfinite()]
        return float(leads.median()) if len(leads) else 0.0
