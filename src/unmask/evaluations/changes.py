"""One thing changed in an attack, from outside: by what the model shows it, and not by editing its code."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar
from unittest.mock import patch

import torch
from torch import Tensor

from unmask.evaluations.lines import Loop
from unmask.evaluations.trail import Trail
from unmask.targets.base import Target

DRAWS = 16
LONGER, LEAST_STEPS = 5, 50
DAMPING = 0.25


class Change:
    """No change. Each method is one point at which the recorder lets a subclass in."""

    words: ClassVar[str] = ""  # to follow "with"
    view: Target | None = None  # answers in place of the module that the attack calls

    def during(self) -> AbstractContextManager[object]:
        return nullcontext()

    def points(self, trail: Trail, rows: Tensor, points: Tensor) -> Tensor:
        """What the model is asked about in place of these points, which is also what counts as returned."""
        return points

    def weights(self, weights: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """The slope of the loss in each score."""
        return weights


class Negated(Change):
    words = "the sign of its steps turned"

    def weights(self, weights: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        return -weights


@dataclass
class TrueMargin(Change):
    words = "the true label's margin as its loss"

    heading: float  # below 0 where the attack lowers its loss

    def weights(self, weights: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        rivals = scores.scatter(1, labels[:, None], -torch.inf).argmax(1, keepdim=True)
        rising = torch.zeros_like(weights).scatter(1, rivals, 1.0).scatter(1, labels[:, None], -1.0)
        return -rising if self.heading < 0 else rising


@dataclass
class Redirected(Change):
    words = "the audited model in place of the other"

    view: Target


@dataclass
class ManyDraws(Change):
    words = f"each answer averaged over {DRAWS} draws"

    view: Target


class Projected(Change):
    words = "each point projected into the budget and the bounds"

    def points(self, trail: Trail, rows: Tensor, points: Tensor) -> Tensor:
        return trail.projected(points, rows)


@dataclass
class Magnified(Change):
    words = "its changes scaled up to the budget"

    factor: float

    def points(self, trail: Trail, rows: Tensor, points: Tensor) -> Tensor:
        return trail.projected(trail.ledger.x[rows].lerp(points, self.factor), rows)


@dataclass
class Lengthened(Change):
    """Multiplies each step, for an attack whose random start already lies far out."""

    words = "longer steps"

    factor: float
    theirs: dict[int, Tensor] = field(default_factory=dict)  # the attack's last point, by row
    shown: dict[int, Tensor] = field(default_factory=dict)

    def points(self, trail: Trail, rows: Tensor, points: Tensor) -> Tensor:
        pairs = list(zip(rows.tolist(), points, strict=True))
        theirs, shown = (torch.stack([last.get(*pair) for pair in pairs]) for last in (self.theirs, self.shown))
        moved = trail.projected(self._moved(shown, theirs, points), rows)
        self.theirs |= dict(zip(rows.tolist(), points.clone(), strict=True))
        self.shown |= dict(zip(rows.tolist(), moved, strict=True))
        return moved

    def _moved(self, shown: Tensor, theirs: Tensor, points: Tensor) -> Tensor:
        return shown + self.factor * (points - theirs)


@dataclass
class Shortened(Lengthened):
    """Goes only part of the way to each new point, as Frank and Wolfe's method does."""

    words = "shorter steps"

    factor: float = DAMPING

    def _moved(self, shown: Tensor, theirs: Tensor, points: Tensor) -> Tensor:
        return torch.where((points == theirs).all(1, keepdim=True), shown, shown.lerp(points, self.factor))


@dataclass
class MoreSteps(Change):
    """Gives the loop's file a `range` of its own, which is longer at that one line."""

    words = f"at least {LONGER} times the steps"

    loop: Loop

    @contextmanager
    def during(self) -> Iterator[None]:
        def longer(*limits: int) -> range:
            asked, caller = range(*limits), sys._getframe(1)
            if (caller.f_code.co_filename, caller.f_lineno) != (self.loop.place.file, self.loop.place.line):
                return asked
            return range(asked.start, asked.start + asked.step * max(LONGER * len(asked), LEAST_STEPS), asked.step)

        with patch.dict(self.loop.namespace, range=longer):
            yield
