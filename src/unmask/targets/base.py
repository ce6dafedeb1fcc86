"""The target: what the model answers, at what access, and at what cost. Searches and the judge query nothing else."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from unmask.criteria.base import Criterion
from unmask.errors import InputError, OutOfQueries, RequestRefused, ServiceError
from unmask.repeatable import gradient_of
from unmask.targets.batching import Batching
from unmask.targets.call_log import Answer, CallLog
from unmask.targets.clock import Clock, running_clock
from unmask.targets.objectives import ClosedForm
from unmask.targets.objectives import Objective as Objective
from unmask.targets.slopes import running_softening
from unmask.targets.stopwatch import in_model

Access = Literal["labels", "scores", "gradients"]
ACCESS_LEVELS: tuple[Access, ...] = get_args(Access)

TIGHT_CAP = 10_000  # queries; the diagnosis of a masked model can take as many


def grants(access: Access, needed: Access) -> bool:
    return ACCESS_LEVELS.index(access) >= ACCESS_LEVELS.index(needed)


@dataclass
class Meter:
    """Counts the rows that are sent through the model, and enforces a cap on them."""

    limit: int | None = None
    forward: int = 0
    backward: int = 0
    reserved: int = 0  # queries that must be left for the judge or a later stage
    log: CallLog | None = None
    most_rows: int | None = None  # the largest batch to send, once a larger one has failed
    largest: int = 0  # the largest batch that has been answered
    watcher: Callable[[int], None] | None = None  # is told of all passes, to show progress
    clock: Clock = field(default_factory=running_clock)

    @contextmanager
    def watched(self, watcher: Callable[[int], None]) -> Iterator[None]:
        before, self.watcher = self.watcher, watcher
        try:
            yield
        finally:
            self.watcher = before

    @contextmanager
    def from_zero(self, limit: int | None, log: CallLog | None) -> Iterator[None]:
        """Count one shard's queries from zero, under its own cap and log, and restore the meter afterwards."""
        before = self.limit, self.forward, self.backward, self.log
        self.limit, self.forward, self.backward, self.log = limit, 0, 0, log
        try:
            yield
        finally:
            self.limit, self.forward, self.backward, self.log = before

    def logged(self, question: Tensor, ask: Callable[[], Answer], *, random: bool = False) -> Answer:
        return ask() if self.log is None else self.log.answer(question, ask, self, random=random)

    def spare(self, queries: int) -> int:
        """How many of these queries can be kept back: at most a quarter of those that are left."""
        return 0 if self.limit is None else min(queries, max(0, self.limit - self.reserved - self.forward) // 4)

    @contextmanager
    def reserving(self, queries: int) -> Iterator[None]:
        """Keep these queries back for a while."""
        before = self.reserved
        self.reserved += queries
        try:
            yield
        finally:
            self.reserved = before

    def ceiling(self, share: float = 1) -> float:
        """The value of `forward` at which this share of the remaining queries will be spent."""
        return math.inf if self.limit is None else self.forward + share * (self.limit - self.forward)

    def charge(self, forward: int, backward: int = 0) -> None:
        if self.limit is not None and forward > 0 and self.forward + forward > self.limit - self.reserved:
            raise OutOfQueries
        if forward > 0:
            self.clock.check()
        if self.watcher is not None:
            self.watcher(forward + backward)
        self.forward, self.backward = self.forward + forward, self.backward + backward

    def halve(self, rows: int) -> int:
        """Note that a batch of this many rows was too large. Returns the largest size to use from now on."""
        self.most_rows = rows // 2
        return self.most_rows


@dataclass(eq=False, kw_only=True)
class Target(ABC):
    """Gives scores for flat rows, with one column for each class. Labels come back as one-hot scores."""

    meter: Meter
    batch_size: int
    access: Access = "labels"
    criterion: Criterion = field(default_factory=Criterion)
    precision: float = torch.finfo(torch.float32).eps  # the machine epsilon of the model's arithmetic
    typical_gap: float = 0.0  # the median gap between the two best scores on clean rows
    noise: float = 0.0  # a margin's standard deviation between calls; above 0 only for a random target
    reject_column: int | None = None  # the column that is highest where the target rejects its input
    harmless_column: int | None = None  # that column again, if a rejected example is a failed attack
    batching: Batching = field(default_factory=Batching)
    draws: int = 1  # how many draws of a random target each answer is averaged over
    stands_in: bool = False  # its scores are not the model's own, but others that guide an attack better
    large: bool = False  # a pass is so dear that tests stop as soon as their evidence is clear
    calls: int = 1  # model calls for each batch: 2 where an estimator is asked for its scores and its answer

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

    def scores_like(self, other: "Target") -> bool:
        """Whether its scores are the other's, to within rounding."""
        return self is other

    def answer(self, x: Tensor) -> Tensor:
        """The output column that the model chooses for each row."""
        return self.criterion.answer(self.scores(x))

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, the objective's values and its gradient, which is zero where the graph is cut."""
        scores, values, gradients = self._in_batches(x, lambda part: self._gradient(x[part], objective, part))
        return scores, values, gradients

    def gradients(self, x: Tensor, objectives: Sequence[Objective]) -> tuple[Tensor, Tensor, Tensor]:
        """The same for several objectives, which lie along the second axis of the values and the gradients."""
        scores, values, gradients = zip(*(self.gradient(x, objective) for objective in objectives), strict=True)
        return scores[0], torch.stack(values, 1), torch.stack(gradients, 1)

    def gradients_of_one_pass(self, x: Tensor, objectives: Sequence[Objective]) -> tuple[Tensor, Tensor, Tensor]:
        """`gradients`, for a target whose graph can be walked several times."""

        def ask(part: slice) -> Answer:
            scores, values, gradients = self._gradients(x[part], objectives, part)
            return scores, torch.stack(values, 1), torch.stack(gradients, 1)

        scores, values, gradients = self._in_batches(x, ask)
        return scores, values, gradients

    def attacker_scores(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The scores as an attacker must read them, allowing for rejections that are failures."""
        if self.harmless_column is None or self.harmless_column >= scores.shape[1]:
            return scores
        return self.criterion.past_rejection(scores, labels, self.harmless_column)

    def tolerance(self, score: Tensor) -> Tensor:
        """How far a margin near `score` can move with batch size or hardware."""
        last_digits = min(8 * self.precision, 1e-3) * score.abs().nan_to_num(posinf=0)
        return last_digits + min(256 * self.precision, 1e-3) * self.typical_gap

    def _gradient(self, x: Tensor, objective: Objective, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        scores, (values,), (gradient,) = self._gradients(x, [objective], part)
        return scores, values, gradient

    def _gradients(
        self, x: Tensor, objectives: Sequence[Objective], part: slice
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        leaf, values, gradients = x.detach().requires_grad_(), [], []
        with torch.enable_grad():
            with running_softening() or nullcontext():
                scores = self.batching.answers(self.forward, leaf)
            for count, objective in enumerate(objectives, 1):
                if isinstance(objective, ClosedForm):
                    own, weights = objective.differentiated(scores.detach(), part)
                    end = scores
                else:
                    own, weights = objective(scores, leaf, part), None
                    end = own.sum()
                gradient = None
                if end.requires_grad:
                    self.meter.charge(0, self.rows_sent(len(x)))
                    with in_model():
                        gradient = gradient_of(end, leaf, weights, again=count < len(objectives))
                values.append(own.detach())
                gradients.append(torch.zeros_like(x) if gradient is None else gradient)
        return scores.detach(), values, gradients

    def _in_batches(self, x: Tensor, ask: Callable[[slice], Answer]) -> Answer:
        meter, answers, start = self.meter, list[Answer](), 0
        while start < len(x):
            left = len(x) - start
            most = min(self.batching.queries_at_once(self.batch_size), meter.most_rows or self.batch_size)
            size = -(-left // -(-left // most))  # even: a last batch of two rows costs nearly as much as a full one
            part, forward, backward = slice(start, start + size), meter.forward, meter.backward
            try:
                answers.append(meter.logged(x[part], partial(ask, part), random=self.random))
                start += size
                meter.largest = max(meter.largest, size)
            except Exception as error:
                if size == 1 or not (out_of_memory(error) or (size > meter.largest > 0 and _may_be_limit(error))):
                    raise
                meter.halve(size)
                if out_of_memory(error):  # such a call never reached its end, so it is not counted
                    meter.charge(forward - meter.forward, backward - meter.backward)
        return tuple(column[0] if len(column) == 1 else torch.cat(column) for column in zip(*answers, strict=True))


class View(Target):
    """Another way to query a target, for searches only. It shares the target's meter, and all but `changes`."""

    def __init__(self, base: Target, **changes: Any) -> None:
        super().__init__(**{own.name: getattr(base, own.name) for own in fields(Target)} | changes)
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        return self.base.forward(x)

    def scores(self, x: Tensor) -> Tensor:
        return self.base.scores(x)

    def gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        return self.base.gradient(x, objective)


def _may_be_limit(error: Exception) -> bool:
    """Whether an error on a batch that is larger than any before may say only that it is too large."""
    return isinstance(error, RequestRefused) or not isinstance(error, InputError | ServiceError)


def out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)
