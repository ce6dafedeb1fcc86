"""The interface that searches query, and the meter behind it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unmask.errors import OutOfQueries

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

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """One metered call on at most `batch_size` rows."""

    @property
    def random(self) -> bool:
        return self.noise > 0

    def scores(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return _joined([self.forward(x[part]).detach() for part in self._batches(x)])

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, the objective's values and its gradient, which is zero where the graph is cut."""
        results = [self._gradient(x[part], objective, part) for part in self._batches(x)]
        scores, values, gradients = (_joined(list(column)) for column in zip(*results, strict=True))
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
            scores = self.forward(leaf)
            values = objective(scores, leaf, part)
            gradient = None
            if values.requires_grad:
                self.meter.backward += len(x)
                (gradient,) = torch.autograd.grad(values.sum(), leaf, allow_unused=True)
        return scores.detach(), values.detach(), torch.zeros_like(x) if gradient is None else gradient

    def _batches(self, x: Tensor) -> Iterator[slice]:
        count = -(-len(x) // self.batch_size)
        size = -(-len(x) // count)  # even batches: a last one of two rows costs nearly as much as a full one
        return (slice(start, start + size) for start in range(0, len(x), size))


class View(Target):
    """Another way to query a target, for searches only. It shares the target's meter."""

    def __init__(self, base: Target) -> None:
        self.base = base
        self.access, self.meter, self.batch_size = base.access, base.meter, base.batch_size
        self.precision, self.typical_gap = base.precision, base.typical_gap
        self.noise, self.reject_column, self.shield = base.noise, base.reject_column, base.shield

    def forward(self, x: Tensor) -> Tensor:
        return self.base.forward(x)

    def scores(self, x: Tensor) -> Tensor:
        return self.base.scores(x)

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self.base.gradient(x, objective)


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
