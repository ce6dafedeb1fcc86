"""The interface that searches query, and the meter behind it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from unmask.errors import OutOfQueries
from unmask.targets.batching import Batching
from unmask.targets.replay import Answer, CallLog

Access = Literal["labels", "scores", "gradients"]
ACCESS_LEVELS: tuple[Access, ...] = ("labels", "scores", "gradients")

# Scores, the inputs that gave them, and where those lie in the batch -> one value a row, to be maximised.
Objective = Callable[[Tensor, Tensor, slice], Tensor]


def grants(access: Access, needed: Access) -> bool:
    return ACCESS_LEVELS.index(access) >= ACCESS_LEVELS.index(needed)


@dataclass
class Meter:
    """Rows sent through the model."""

    limit: int | None = None
    forward: int = 0
    backward: int = 0
    reserve: int = 0  # queries that searches must leave for the judge
    held_back: int = 0  # queries for a later stage
    log: CallLog | None = None
    most_rows: int | None = None  # in a batch, once memory has run out

    @contextmanager
    def from_zero(self, limit: int | None, log: CallLog | None) -> Iterator[None]:
        """For one shard, whatever came before it."""
        before = self.limit, self.forward, self.backward, self.log
        self.limit, self.forward, self.backward, self.log = limit, 0, 0, log
        try:
            yield
        finally:
            self.limit, self.forward, self.backward, self.log = before

    def logged(self, question: Tensor, ask: Callable[[], Answer], *, random: bool = False) -> Answer:
        return ask() if self.log is None else self.log.answer(question, ask, self, random=random)

    @contextmanager
    def holding_back(self, queries: int) -> Iterator[None]:
        self.held_back = min(queries, ((self.limit or 0) - self.forward) // 4)
        try:
            yield
        finally:
            self.held_back = 0

    def ceiling(self, share: float) -> float:
        """The reading at which this share of what is left will be spent."""
        return math.inf if self.limit is None else self.forward + share * (self.limit - self.forward)

    def charge(self, rows: int) -> None:
        if self.limit is not None and self.forward + rows > self.limit - self.reserve - self.held_back:
            raise OutOfQueries
        self.forward += rows


class Target(ABC):
    """Scores for flat rows, one column a class. Labels come back as one-hot scores."""

    access: Access
    meter: Meter
    batch_size: int
    precision: float = torch.finfo(torch.float32).eps  # of the model's arithmetic
    typical_gap: float = 0.0  # between the two best scores on clean rows
    noise: float = 0.0  # of a margin, between calls; above 0 only for a random target
    reject_column: int | None = None  # highest where the target rejects its input
    shield: int | None = None  # that column again, if a rejected example is a failed attack
    batching: Batching = Batching()
    calls: int = 1  # of the model for each batch: 2 where an estimator is asked for its scores and its answer

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """One metered call on at most `batch_size` rows."""

    @property
    def random(self) -> bool:
        return self.noise > 0

    @property
    def query_cost(self) -> int:
        """The rows that the meter counts for one query among many."""
        return self.calls * self.batching.rows_per_query

    def rows_sent(self, queries: int) -> int:
        """The rows that the meter counts for this many queries at once."""
        return self.calls * self.batching.rows_sent(queries)

    def scores(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self._in_batches(x, lambda part: (self.batching.answers(self.forward, x[part]).detach(),))[0]

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, the objective's values and its gradient, which is zero where the graph is cut."""
        scores, values, gradients = self._in_batches(x, lambda part: self._gradient(x[part], objective, part))
        return scores, values, gradients

    def facing(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Scores as an attacker must read them: past the boundary, a rejection does the right class's work.

        Before the boundary it is ignored, so that a search can cross a band of rejections. That is selective PGD.
        """
        if self.shield is None or self.shield >= scores.shape[1]:
            return scores
        column, rejection = labels[:, None], scores[:, self.shield, None]
        classes = scores.index_fill(1, labels.new_tensor([self.shield]), -torch.inf)
        own, best_other = classes.gather(1, column), classes.scatter(1, column, -torch.inf).amax(1, keepdim=True)
        raised = torch.where(rejection > best_other, rejection, own)
        return classes.scatter(1, column, torch.where(own > best_other, own, raised))

    def tolerance(self, score: Tensor) -> Tensor:
        """How far a margin near `score` can move with batch size or hardware."""
        last_digits = min(8 * self.precision, 1e-3) * score.abs().nan_to_num(posinf=0)
        return last_digits + min(256 * self.precision, 1e-3) * self.typical_gap

    def _gradient(self, x: Tensor, objective: Objective, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        leaf = x.detach().requires_grad_()
        with torch.enable_grad():
            scores = self.batching.answers(self.forward, leaf)
            values = objective(scores, leaf, part)
            gradient = None
            if values.requires_grad:
                self.meter.backward += self.rows_sent(len(x))
                (gradient,) = torch.autograd.grad(values.sum(), leaf, allow_unused=True)
        return scores.detach(), values.detach(), torch.zeros_like(x) if gradient is None else gradient

    def _in_batches(self, x: Tensor, ask: Callable[[slice], Answer]) -> Answer:
        meter, answers, start = self.meter, list[Answer](), 0
        while start < len(x):
            left = len(x) - start
            most = min(self.batching.queries_at_once(self.batch_size), meter.most_rows or self.batch_size)
            size = -(
                -left // -(-left // most)
            )  # even batches: a last one of two rows costs nearly as much as a full one
            part, before = slice(start, start + size), (meter.forward, meter.backward)
            try:
                answers.append(meter.logged(x[part], partial(ask, part), random=self.random))
                start += size
            except Exception as error:
                if size == 1 or not out_of_memory(error):
                    raise
                meter.most_rows, (meter.forward, meter.backward) = size // 2, before
        return tuple(_joined(list(column)) for column in zip(*answers, strict=True))


class View(Target):
    """Another way to query a target, for searches only. It shares the target's meter."""

    def __init__(self, base: Target) -> None:
        self.base = base
        self.access, self.meter, self.batch_size = base.access, base.meter, base.batch_size
        self.precision, self.typical_gap = base.precision, base.typical_gap
        self.noise, self.reject_column, self.shield = base.noise, base.reject_column, base.shield
        self.batching, self.calls = base.batching, base.calls

    def forward(self, x: Tensor) -> Tensor:
        return self.base.forward(x)

    def scores(self, x: Tensor) -> Tensor:
        return self.base.scores(x)

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self.base.gradient(x, objective)


def out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "allocate memory")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def unusable(scores: Tensor) -> Tensor:
    """Rows with a NaN score or no finite best one. A score of -inf just rules a class out."""
    return (0 * scores.amax(1)).isnan()


def typical_gap(scores: Tensor) -> float:
    best = scores.topk(2, dim=1).values
    gaps = best[:, 0] - best[:, 1]
    gaps = gaps[gaps.isfinite()]
    return float(gaps.median()) if len(gaps) else 0.0


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
