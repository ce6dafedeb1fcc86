"""Full batches: searches that use one view of the model share each call of it.

A search is a step function, written as a generator. It yields a `Question` with a point for each of its lanes, and is
sent the `Answer`. It never calls the model for those, so `SharedCalls` can put the questions of many searches, at any
budgets, into one batch.
"""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from unmask.attacks.softening import Slopes, Softened
from unmask.core.failures import is_for_the_user
from unmask.targets.base import Objective, Target
from unmask.targets.objectives import joined
from unmask.targets.slopes import in_forward_passes


class Question(NamedTuple):
    view: Target
    points: Tensor
    objective: Objective | None = None  # whose gradient is wanted
    slopes: Slopes | None = None
    reserve: int = 0  # queries that must be left for the judge to see what this search has found
    objectives: Sequence[Objective] = ()  # in place of one. Such a question gets a call of its own


class Answer(NamedTuple):
    scores: Tensor
    values: Tensor  # of the objective; this and the gradient are empty if there was none
    gradient: Tensor
    forward: int  # its share of the passes that the call took
    backward: int


Result = TypeVar("Result")
Key = TypeVar("Key")
Steps = Generator[Question, Answer, Result]


class Ended(NamedTuple, Generic[Key]):
    key: Key
    result: Any  # what its steps returned
    error: Exception | None = None  # that they raised instead


@dataclass
class SharedCalls(Generic[Key]):
    """Runs searches side by side. Leaving its context ends those that still run, which hands their finds over."""

    waiting: dict[Key, tuple[Steps[Any], Question]] = field(default_factory=dict)
    ended: list[Ended[Key]] = field(default_factory=list)

    def __enter__(self) -> "SharedCalls[Key]":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for steps, _question in self.waiting.values():
                stack.callback(steps.close)

    @property
    def lanes(self) -> int:
        return sum(len(question.points) for _, question in self.waiting.values())

    def start(self, key: Key, steps: Steps[Any]) -> None:
        self._resume(key, steps, None)

    def until_one_ends(self) -> list[Ended[Key]]:
        """Steps all searches until one or more have ended. Returns none only if none was running."""
        while self.waiting and not self.ended:
            for keys in list(self._calls()):
                for key, answer in zip(keys, self._ask(keys), strict=True):
                    self._resume(key, self.waiting[key][0], answer)
        ended, self.ended = self.ended, []
        return ended

    def _resume(self, key: Key, steps: Steps[Any], answer: Answer | None) -> None:
        try:
            self.waiting[key] = steps, next(steps) if answer is None else steps.send(answer)
            return
        except StopIteration as end:
            self.ended.append(Ended(key, end.value))
        except Exception as error:
            self.ended.append(Ended(key, None, error))
        self.waiting.pop(key, None)

    def _calls(self) -> Iterator[list[Key]]:
        """The searches that share each call: those that ask the same of one view, as far as a batch holds them."""
        alike = defaultdict(list)
        for key, (_, question) in self.waiting.items():
            alike[question.view, question.objective is None, id(question) if question.objectives else 0].append(key)
        for (view, *_), keys in alike.items():
            call, lanes = list[Key](), 0
            for key in keys:
                count = len(self.waiting[key][1].points)
                if call and lanes + count > view.batch_size:
                    yield call
                    call, lanes = [], 0
                call.append(key)
                lanes += count
            yield call

    def _ask(self, keys: list[Key]) -> list[Answer]:
        questions = [self.waiting[key][1] for key in keys]
        meter = questions[0].view.meter
        reserve = sum(question.reserve for _, question in self.waiting.values() if question.view.meter is meter)
        forward, backward = meter.forward, meter.backward
        with meter.reserving(reserve):
            columns = _call(questions)
        forward, backward = meter.forward - forward, meter.backward - backward
        if len(questions) == 1:
            return [Answer(*columns, forward, backward)]
        edges = _edges(questions)
        return [
            Answer(
                columns[0][start:stop],
                columns[1][start:stop],
                columns[2][start:stop],
                forward=forward * stop // edges[-1] - forward * start // edges[-1],
                backward=backward * stop // edges[-1] - backward * start // edges[-1],
            )
            for start, stop in itertools.pairwise(edges)
        ]


def run_alone(steps: Steps[Result]) -> Result:
    """Runs one search to its end, in calls of its own."""
    return run_together([steps])[0]


def run_together(searches: Iterable[Steps[Result]]) -> list[Result]:
    """Runs searches to their ends, in shared calls. Their results are in their order."""
    results = dict[int, Result]()
    with SharedCalls[int]() as calls:
        for key, steps in enumerate(searches):
            calls.start(key, steps)
        while ended := calls.until_one_ends():
            for key, result, error in ended:
                if error is not None:
                    raise error
                results[key] = result
    return [results[key] for key in sorted(results)]


def _edges(questions: list[Question]) -> list[int]:
    return [0, *itertools.accumulate(len(question.points) for question in questions)]


def _call(questions: list[Question]) -> tuple[Tensor, Tensor, Tensor]:
    first = questions[0]
    points = first.points if len(questions) == 1 else torch.cat([question.points for question in questions])
    if first.objectives:
        return first.view.gradients(points, first.objectives)
    if first.objective is None:
        return first.view.scores(points), points[:0], points[:0]
    objective = first.objective
    if len(questions) > 1:
        objectives = [question.objective for question in questions if question.objective is not None]
        objective = joined(objectives, [len(question.points) for question in questions])
    if any(question.slopes for question in questions):
        try:
            with in_forward_passes(Softened([(len(question.points), question.slopes) for question in questions])):
                return first.view.gradient(points, objective)
        except Exception as error:  # if the model itself is at fault, it raises again below
            if is_for_the_user(error):
                raise
    return first.view.gradient(points, objective)
