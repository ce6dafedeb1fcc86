"""A trick must never end an audit. This view answers without its trick whenever that raises an error."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.core.failures import Failure, is_for_the_user
from unmask.core.log import Log
from unmask.gradients.views import Gradient
from unmask.targets.base import Objective, Target, View

LEAST_ROWS = 4  # code that was written for batches often fails on a single row alone

Answer = TypeVar("Answer")


class Guarded(View):
    """`base` is the view with the trick. If `plain`, the model as it is, fails as well, the error is the model's."""

    def __init__(self, base: Target, plain: Target, log: Log, trick: str, *, is_needed: bool) -> None:
        super().__init__(base)
        self.plain = plain
        self.log = log
        self.trick = trick
        self.is_needed = is_needed  # searches are weaker without it
        self.pads = False

    def scores(self, x: Tensor) -> Tensor:
        return self._first_that_works(
            len(x),
            as_it_is=lambda: self.base.scores(x),
            padded=lambda: self.base.scores(_padded(x))[: len(x)],
            without=lambda: self.plain.scores(x),
        )

    def scores_like(self, other: Target) -> bool:
        return self is other or self.base.scores_like(other)

    def gradient(self, x: Tensor, objective: Objective) -> Gradient:
        return self._first_that_works(
            len(x),
            as_it_is=lambda: self.base.gradient(x, objective),
            padded=lambda: self._padded_gradient(x, objective),
            without=lambda: self._plain_gradient(x, objective),
        )

    def gradients(self, x: Tensor, objectives: Sequence[Objective]) -> Gradient:
        try:
            return self.base.gradients(x, objectives)
        except Exception as error:  # as where a graph can be walked only once
            if is_for_the_user(error):
                raise
        return super().gradients(x, objectives)

    def _first_that_works(
        self, rows: int, as_it_is: Callable[[], Answer], padded: Callable[[], Answer], without: Callable[[], Answer]
    ) -> Answer:
        is_small = rows < LEAST_ROWS
        try:
            return padded() if is_small and self.pads else as_it_is()
        except Exception as error:
            if is_for_the_user(error):
                raise
            kind = type(error).__name__
        if is_small and not self.pads:
            self.pads = True
            answer = self._first_that_works(rows, as_it_is, padded, without)
            self.log.failures.add(Failure(f"{self.trick} on a batch of under {LEAST_ROWS} rows", kind, weakens=False))
            return answer
        answer = without()
        self.log.failures.add(Failure(self.trick, kind, weakens=self.is_needed))
        return answer

    def _padded_gradient(self, x: Tensor, objective: Objective) -> Gradient:
        def of_real_rows(scores: Tensor, inputs: Tensor, part: slice) -> Tensor:
            first = part.start or 0
            real = max(0, min(len(scores), len(x) - first))
            values = objective(scores[:real], inputs[:real], slice(first, first + real))
            return F.pad(values, (0, len(scores) - real))

        scores, values, gradient = self.base.gradient(_padded(x), of_real_rows)
        return scores[: len(x)], values[: len(x)], gradient[: len(x)]

    def _plain_gradient(self, x: Tensor, objective: Objective) -> Gradient:
        try:
            return self.plain.gradient(x, objective)
        except Exception as error:  # a model that needed a repair may have no backward pass at all
            if is_for_the_user(error):
                raise
        scores = self.plain.scores(x)
        return scores, objective(scores, x, slice(0, len(x))), torch.zeros_like(x)


def _padded(x: Tensor) -> Tensor:
    return x[torch.arange(LEAST_ROWS, device=x.device) % len(x)]
