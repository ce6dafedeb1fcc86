"""Put the answers of a batch together as a model's output, in the same form for every batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unmask.data.npz import Array
from unmask.errors import ServiceError
from unmask.models.endpoints.endpoint_file import Reply
from unmask.targets.outputs import Screened, screened_labels
from unmask.targets.rankings import Ranking


@dataclass
class Outputs:
    """The first answers settle the form: an array of scores if they score every class, and else one of labels."""

    reply: Reply
    width: int = 0  # the number of scores in a row, once a reply has shown it
    labelled: bool = False  # a reply has shown labels, with or without scores

    def is_usable(self, answer: Any) -> bool:
        """Whether a saved answer can replace a request. A malformed one may have come from a transient failure."""
        if isinstance(answer, list) and self.width not in (0, len(answer)):
            return False
        scores = answer["scores"] if isinstance(answer, dict) else answer
        return not isinstance(scores, list) or not np.isnan(scores).any()

    def check_widths(self, answers: list[Any]) -> None:
        """Refuse rows of scores of unequal length before they are saved, so that no later run replays them."""
        widths = {len(answer) for answer in answers if isinstance(answer, list)} | ({self.width} - {0})
        if len(widths) > 1:
            raise ServiceError(
                f"the endpoint gave {' and '.join(map(str, sorted(widths)))} scores for a row: if that was no passing "
                "fault, make reply.scores lead to one number for each class"
            )
        self.width = max(widths, default=0)

    def of(self, answers: list[Any], rejected: Array) -> Any:
        """`answers` are as `prediction` gives them, or None for a row that was rejected."""
        partial = not all(answer is None or self._scores_every_class(answer) for answer in answers)
        self.labelled |= self.reply.label is not None or (partial and not self.width)
        if not self.labelled:
            scores = self._scores(answers)
            return Screened(scores, rejected) if self.reply.rejects else scores
        screened = screened_labels([*map(self._label, answers)], self.reply.reject_label, rejected)
        return screened if self.reply.rejects else screened.output

    def _scores_every_class(self, answer: Any) -> bool:
        if isinstance(answer, dict) and answer["label"] is None:
            return {*map(str, answer["names"])} == {*map(str, self.reply.classes or ())}
        return isinstance(answer, list)

    def _label(self, answer: Any) -> Any:
        if isinstance(answer, list):
            raise ServiceError("the endpoint gave labels for some rows and scores for others: mend [reply]")
        if not isinstance(answer, dict):
            return answer
        if answer["label"] is None and not self.is_usable(answer):
            raise ServiceError("a top-k list has a score that is no number, so it gives no label: check the service")
        return Ranking.of(**answer, order_known=self.reply.classes is not None)

    def _scores(self, answers: list[Any]) -> Array:
        rows = [None if answer is None else self._in_class_order(answer) for answer in answers]
        self.check_widths(rows)
        self.width = width = self.width or len(self.reply.classes or ())
        if not width:
            raise ServiceError("the endpoint rejects the first rows without scores: list reply.classes")
        return np.array([[1 / max(2, width)] * width if row is None else row for row in rows], np.float32)

    def _in_class_order(self, answer: Any) -> list[float]:
        """A class that is left out scores 0, or less if others do."""
        if isinstance(answer, list):
            return answer
        classes = [*map(str, self.reply.classes or ())]
        if not isinstance(answer, dict) or not answer["names"] or {*map(str, answer["names"])} - {*classes}:
            raise ServiceError("the endpoint gave scores for some rows and other labels for others: mend [reply]")
        scores = dict(zip(map(str, answer["names"]), answer["scores"], strict=True))
        return [scores.get(name, min(0, 2 * min(scores.values()))) for name in classes]
